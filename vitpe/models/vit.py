"""The `ViT` module: a timm backbone, plus a position table that is resampled to each batch's grid."""

import copy
import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitpe.choices import TableInit
from vitpe.errors import UserError
from vitpe.models import attention
from vitpe.models.adapters import Adapter
from vitpe.models.backbone import adapter_for, create_backbone
from vitpe.models.spec import FORMAT, ModelSpec, Provenance
from vitpe.position.relative import Alibi, RelativeBias, RelativeScheme, Rope
from vitpe.position.tables import LearnedTable1D, LearnedTable2D, PositionTable, SinCosTable
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, format_size, patch_grid

# The limit for the relative schemes that hold a bias for every pair of patches.
MAX_BIASED_PATCHES = 8_192
# The entry of a state dict's metadata that describes the model.
METADATA_KEY = "vitpe"


class PatchPositions(NamedTuple):
    """The positions of the patches in one forward pass, as the blocks need them.

    Attributes:
        grid: The images' rows and columns of patches.
        keep_indices: With patch dropout, `[N, K]` indices of the patches that remain.
        rope: Each block's rotary embeddings, if the timm architecture has them built in.
    """

    grid: Size
    keep_indices: Tensor | None
    rope: Tensor | None


class ViT(nn.Module):
    """A Vision Transformer that takes normalised NCHW images at any multiple of its patch size.

    It returns logits, or features if it has no head. `vitpe.create_model` and `vitpe.load` make one.
    """

    def __init__(
        self,
        spec: ModelSpec,
        *,
        table_init: TableInit = "normal",
        table_scale: float | None = None,
        relative_scale: float = 1.0,
        **timm_args: Any,
    ) -> None:
        """Build the model that `spec` describes, with random weights.

        Args:
            spec: The architecture, size, position scheme, preprocessing and classes.
            table_init: How the position table is initialised.
            table_scale: The new table's standard deviation or amplitude.
            relative_scale: Multiplies the relative scheme's initial frequencies, slopes or biases.
            timm_args: Arguments for timm that are not stored in the spec, such as `weight_init="skip"`.
        """
        super().__init__()
        adapter_class = adapter_for(spec.name)
        self.channels = spec.preprocessing.channels
        timm_args |= {"in_chans": self.channels, **adapter_class.backbone_args}
        self.backbone: Any = create_backbone(spec.name, spec.args, spec.size, spec.outputs, **timm_args)
        self.adapter = adapter_class(self.backbone, has_position=spec.position != "none" or spec.relative != "none")
        if spec.concat_mean_patch:
            self.adapter.use_concat_head(spec.outputs)
        self.embed_dim = self.adapter.embed_dim
        self.num_prefix_rows = self.adapter.num_prefix_rows

        native_grid = patch_grid(spec.size, self.patch)
        table_grid = spec.grid or self.adapter.table_grid(native_grid)
        relative_grid = None
        if spec.relative != "none":
            relative_grid = spec.relative_grid or native_grid
        self.spec = replace(spec, grid=table_grid, relative_grid=relative_grid)
        self.position = _create_table(self.spec, self.adapter, table_init, table_scale)
        self.relative = _create_relative_scheme(self.spec, self.adapter, relative_scale)
        self.grid_at(spec.size)  # Refuses a size that the relative scheme cannot hold.

        self.provenance = Provenance()
        set_norm_eps(self.backbone, spec.norm_eps)
        self.register_state_dict_post_hook(_add_spec_to_metadata)

    # The forward pass.

    def forward(self, images: Tensor, keep_indices: Tensor | None = None, prune_last_block: bool = False) -> Tensor:
        """Return the logits, or the features of a model with no head.

        Args:
            images: `[N, C, H, W]`, normalised.
            keep_indices: For patch dropout, `[N, K]` raster-order indices of the only patches that each image keeps.
            prune_last_block: Compute only the tokens that the head reads there. The result differs by rounding.
        """
        return self.forward_head(self._encode(images, keep_indices, prune_last_block))

    def forward_features(self, images: Tensor) -> Tensor:
        """Return every token after the last block, prefix tokens first."""
        return self._encode(images, keep_indices=None, prune_last_block=False)

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        """Return the outputs for those tokens or, with `pre_logits`, the pooled features that the head reads."""
        return self.adapter.forward_head(tokens, pre_logits)

    def _encode(self, images: Tensor, keep_indices: Tensor | None, prune_last_block: bool) -> Tensor:
        tokens = self.embed(images, keep_indices)
        positions = self.patch_positions(images, keep_indices)
        for layer in range(len(self.adapter.blocks)):
            if self.adapter.grad_checkpointing and torch.is_grad_enabled():
                tokens = checkpoint(self.run_block, layer, tokens, positions, prune_last_block, use_reentrant=False)
            else:
                tokens = self.run_block(layer, tokens, positions, prune_last_block)
        return self.adapter.after_blocks(tokens)

    def embed(self, images: Tensor, keep_indices: Tensor | None = None) -> Tensor:
        """Return the first block's input: the prefix tokens and the patch embeddings, with the position table added."""
        if images.ndim != 4 or images.shape[1] != self.channels:
            raise UserError(f"The model takes images of shape [N, {self.channels}, H, W], not {list(images.shape)}.")
        grid = self.grid_at((images.shape[2], images.shape[3]))
        patches = self.adapter.embed_patches(images, grid)
        if self.position is not None and not self.num_prefix_rows:
            patches = patches + self.position(grid)
        prefix_tokens = [token.expand(patches.shape[0], -1, -1) for token in self.adapter.prefix_tokens().values()]
        tokens = torch.cat([*prefix_tokens, patches], dim=1)
        if self.position is not None and self.num_prefix_rows:
            tokens = tokens + self.position(grid)
        if keep_indices is not None:
            tokens = attention.gather_tokens(tokens, keep_indices, self.adapter.num_prefix_tokens, dim=1)
        return self.adapter.before_blocks(tokens)

    def patch_positions(self, images: Tensor, keep_indices: Tensor | None = None) -> PatchPositions:
        """Return the positions that `run_block` takes. Call this once for a pass: in training it may be random."""
        grid = self.grid_at((images.shape[2], images.shape[3]))
        return PatchPositions(grid, keep_indices, self.adapter.rope_embeddings(grid, keep_indices))

    def run_block(
        self, layer: int, tokens: Tensor, positions: PatchPositions, prune_last_block: bool = False
    ) -> Tensor:
        """Run one block, by timm's own `forward` unless a relative scheme or a faster path calls for another.

        Args:
            layer: The block's index.
            tokens: `[N, tokens, D]`.
            positions: The positions of this pass's patches.
            prune_last_block: Let the last block return the prefix tokens alone, if the head reads no others.
        """
        block = self.adapter.blocks[layer]
        if positions.rope is not None:
            return block(tokens, rope=positions.rope[layer])

        is_last = layer == len(self.adapter.blocks) - 1
        prefix_only = prune_last_block and is_last and self.adapter.head_reads_prefix_only
        if self.relative is None:
            if prefix_only and attention.can_run_prefix_only(block):
                return attention.run_prefix_only(block, tokens, self.adapter.num_prefix_tokens)
            if not attention.fused_attention_is_slow(tokens) or not attention.can_bypass_forward(block):
                return block(tokens)
        return attention.run_explicit_attention(
            block,
            tokens,
            scheme=self.relative,
            layer=layer,
            grid=positions.grid,
            keep_indices=positions.keep_indices,
            prefix_only=prefix_only,
        )

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return the softmax of logits, or their sigmoids for several labels or one logit. Features are unchanged."""
        if not self.classes:
            return outputs
        return outputs.sigmoid() if self.spec.uses_sigmoid else outputs.softmax(1)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass, to keep fewer activations."""
        self.adapter.grad_checkpointing = enable

    # The model's description.

    @property
    def spec(self) -> ModelSpec:
        """The description from which the model can be rebuilt. Setting it updates `pretrained_cfg` too."""
        return self._spec

    @spec.setter
    def spec(self, spec: ModelSpec) -> None:
        if spec.preprocessing.channels != self.channels:
            raise UserError(
                f"The model takes {self.channels} channels, not {spec.preprocessing.channels}, so its mean and std "
                f"need {self.channels} values. Only a fine-tune can change that."
            )
        self._spec = spec
        self.adapter.set_pretrained_cfg(
            {
                "architecture": spec.name.partition(".")[0],
                "input_size": (self.channels, *spec.size),
                "fixed_input_size": True,
                "num_classes": spec.outputs,
                **spec.preprocessing.timm_fields(),
            }
        )

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """The input size and preprocessing, as `timm.data.resolve_model_data_config` reads them."""
        return self.backbone.pretrained_cfg

    @property
    def size(self) -> Size:
        """The native size: the height and width at which it is trained, scored and exported unless told otherwise."""
        return self.spec.size

    @property
    def preprocessing(self) -> Preprocessing:
        """The preprocessing that it expects. Set this if you train it with transforms of your own."""
        return self.spec.preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing) -> None:
        self.spec = replace(self.spec, preprocessing=preprocessing)
        self.provenance = replace(self.provenance, knows_preprocessing=True)

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each output. Set this if you train it with loaders of your own."""
        return self.spec.classes

    @classes.setter
    def classes(self, names: Sequence[str]) -> None:
        if len(names) != len(self.classes):
            raise UserError(f"The model has {len(self.classes)} classes, so it cannot take {len(names)} names.")
        self.spec = replace(self.spec, classes=tuple(map(str, names)), descriptions={}, class_order=None)

    @property
    def num_classes(self) -> int:
        """The number of classes, or 0 for a model that returns features."""
        return len(self.classes)

    @property
    def patch(self) -> Size:
        """The height and width of a patch, in pixels."""
        return self.adapter.patch

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return next(self.parameters()).device

    @property
    def no_table_reason(self) -> str:
        """The reason that `position` is None, as a clause for a message."""
        return "its positions are rotary" if self.adapter.has_rotary else "it was trained with model.position none"

    def grid_at(self, size: Size) -> Size:
        """Return the rows and columns of patches in an image of `size`, or refuse a size that the model cannot take."""
        grid = patch_grid(size, self.patch)
        num_patches = grid[0] * grid[1]
        if self.spec.relative in ("alibi", "bias") and num_patches > MAX_BIASED_PATCHES:
            raise UserError(
                f"Size {format_size(size)} gives {num_patches:,} patches. '{self.spec.relative}' holds a number "
                f"for every pair of them, so its limit is {MAX_BIASED_PATCHES:,}. Use a smaller size."
            )
        return grid

    def supports_size(self, size: Size) -> bool:
        """Return whether the model can run on images of `size`."""
        try:
            self.grid_at(size)
        except UserError:
            return False
        return True

    def tokens_at(self, size: Size) -> int:
        """Return the number of tokens for an image of `size`, including the prefix tokens."""
        rows, columns = self.grid_at(size)
        return rows * columns + self.adapter.num_prefix_tokens

    def checksum(self) -> int:
        """Return a CRC of all that the outputs depend on: the weights, the size and the preprocessing."""
        crc = zlib.crc32(repr((self.size, self.preprocessing)).encode())
        for weight in self.state_dict().values():
            crc = zlib.crc32(weight.detach().float().cpu().contiguous().numpy().data, crc)
        return crc

    def shallow_copy(self) -> Self:
        """Return a copy that shares this model's parameters, and so costs no memory.

        Replace a parameter of the copy to change it. Changing one in place changes this model too.
        """
        return copy.deepcopy(self, memo={id(parameter): parameter for parameter in self.parameters()})


def forward_flops(model: ViT, size: Size) -> int:
    """Count the floating-point operations in the matrix products for one image. A multiply-add is two.

    A hybrid's convolutional stem and an attention pool are not counted.
    """
    adapter = model.adapter
    num_tokens = model.tokens_at(size)
    linear_weights = sum(layer.weight.numel() for layer in adapter.blocks.modules() if isinstance(layer, nn.Linear))
    embedding_macs = (num_tokens - adapter.num_prefix_tokens) * adapter.patch_weight_numel
    linear_macs = num_tokens * linear_weights
    attention_macs = 2 * num_tokens * num_tokens * model.embed_dim * len(adapter.blocks)
    head_macs = model.embed_dim * model.spec.outputs
    return 2 * (embedding_macs + linear_macs + attention_macs + head_macs)


def relative_cost(model: ViT, reference: ViT) -> float:
    """Return the FLOPs of `model` as a fraction of those of `reference`, each at its native size."""
    return forward_flops(model, model.size) / forward_flops(reference, reference.size)


def set_norm_eps(backbone: nn.Module, eps: float | None) -> None:
    """Set the epsilon of every layer norm. None leaves timm's."""
    if eps is None:
        return
    for module in backbone.modules():
        if isinstance(module, nn.LayerNorm):
            module.eps = eps


def _create_table(spec: ModelSpec, adapter: Adapter, init: TableInit, scale: float | None) -> PositionTable | None:
    """Create the position table that `spec.position` names."""
    if spec.position == "none":
        return None
    assert spec.grid is not None
    options: dict[str, Any] = {"prefix": adapter.num_prefix_rows, "method": spec.method, "scale": scale}
    table: PositionTable
    if spec.position == "learned_1d":
        table = LearnedTable1D(spec.grid, adapter.embed_dim, init=init, **options)
    elif spec.position == "learned_2d":
        table = LearnedTable2D(spec.grid, adapter.embed_dim, init=init, combine=spec.combine, **options)
    elif spec.position == "sincos":
        table = SinCosTable(spec.grid, adapter.embed_dim, **options)
    else:
        raise UserError(f"Unknown position scheme '{spec.position}'. A newer vitpe may know it.")
    table.keeps_aspect = adapter.keeps_aspect
    return table


def _create_relative_scheme(spec: ModelSpec, adapter: Adapter, scale: float) -> RelativeScheme | None:
    """Create the relative scheme that `spec.relative` names."""
    if adapter.has_timm_patch_drop and (spec.relative != "none" or adapter.has_rotary):
        raise UserError("model.args.patch_drop_rate loses the patches' positions. Use augment.patch_drop instead.")
    if spec.relative == "none":
        return None
    if not all(attention.is_standard_block(block) for block in adapter.blocks):
        raise UserError(f"model.relative needs timm's standard blocks, which {spec.name} does not have.")

    assert spec.relative_grid is not None
    attn = adapter.blocks[0].attn
    depth = len(adapter.blocks)
    options: dict[str, Any] = {
        "num_heads": attn.num_heads,
        "num_prefix_tokens": adapter.num_prefix_tokens,
        "offsets": spec.offsets,
        "scale": scale,
    }
    if spec.relative == "rope":
        return Rope(spec.relative_grid, depth=depth, head_dim=attn.head_dim, mixed=spec.rope == "mixed", **options)
    if spec.relative == "alibi":
        return Alibi(spec.relative_grid, **options)
    if spec.relative == "bias":
        return RelativeBias(spec.relative_grid, depth=depth, **options)
    raise UserError(f"Unknown relative scheme '{spec.relative}'. A newer vitpe may know it.")


def _add_spec_to_metadata(model: ViT, state_dict: object, prefix: str, metadata: dict[str, Any]) -> None:
    """Add the spec to a state dict's metadata, so that the checkpoint of any module around the model describes it."""
    description = {
        "format": FORMAT,
        "model": vars(model.spec),
        "knows_preprocessing": bool(model.provenance.knows_preprocessing),
    }
    metadata[METADATA_KEY] = json.dumps(description, default=vars)
