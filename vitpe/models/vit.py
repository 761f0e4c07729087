"""The `ViT` module: a timm backbone, plus a position embedding that is resampled to each batch's grid."""

import copy
import json
import math
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from timm.models._features import feature_take_indices
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitpe.choices import TableInit
from vitpe.errors import UserError, require_range
from vitpe.models import attention
from vitpe.models.adapters import Adapter, get_classifiers
from vitpe.models.backbone import adapter_for, create_backbone
from vitpe.models.spec import FORMAT, ModelSpec, Provenance
from vitpe.models.timm_args import read_depth_args, read_pool_args
from vitpe.position.relative import Alibi, RelativeBias, RelativeScheme, Rope
from vitpe.position.tables import LearnedTable1D, LearnedTable2D, PositionTable, SinCosTable
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, SizeLike, as_timm_arg, format_size, parse_size, patch_grid

# The limit for the relative schemes that hold a bias for every pair of patches.
MAX_BIASED_PATCHES = 8_192
# The entry of a state dict's metadata that describes the model.
METADATA_KEY = "vitpe"
# The limit on a resized patch projection and the matrix that resamples it, together: 2 GB of float32.
_MAX_PATCH_RESIZE_VALUES = 2**29
# How the names of the table's and the relative scheme's parameters begin.
_POSITION_NAMES = r"^position\.|^relative\."
# The layers that are shown under timm's names, and the method that changes each.
_READ_ONLY_LAYERS = {"patch_embed": "set_input_size", "blocks": "prune_intermediate_layers", "head": "reset_classifier"}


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

    It returns logits, or features if it has no head, and has timm's model interface. `vitpe.create_model`,
    `vitpe.load` and `vitpe.from_timm` make one.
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
            table_init: How the position embedding is initialised.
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
        tokens, _ = self._run_blocks(images, keep_indices, prune_last_block=prune_last_block)
        return self.forward_head(self.adapter.after_blocks(tokens))

    def forward_features(self, images: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        """Return every token after the last block, prefix tokens first."""
        tokens, _ = self._run_blocks(images, attn_mask=attn_mask, is_causal=is_causal)
        return self.adapter.after_blocks(tokens)

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        """Return the outputs for those tokens or, with `pre_logits`, the pooled features that the head reads."""
        return self.adapter.forward_head(tokens, pre_logits)

    def forward_intermediates(
        self,
        images: Tensor,
        indices: int | Sequence[int] | None = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        output_dict: bool = False,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        """Return the final tokens and a list of some blocks' feature maps, as timm's method of this name does.

        Args:
            images: `[N, C, H, W]`, normalised, at any multiple of the patch.
            indices: The indices of the blocks, or a number of last blocks. By default, all.
            return_prefix_tokens: Pair each map with its class and register tokens, if the model has any.
            norm: Apply the last norm to each map.
            stop_early: Run no block after the last of `indices`.
            output_fmt: "NCHW" for `[N, D, rows, columns]`, or "NLC" for `[N, patches, D]`.
            intermediates_only: Return only the list.
            output_dict: Return a dictionary of `image_intermediates`, `image_intermediates_prefix` and
                `image_features`.
            attn_mask: Which tokens each token attends to, as booleans or as a bias.
            is_causal: Let each token attend only to those before it.
        """
        if output_fmt not in ("NCHW", "NLC"):
            raise UserError(f"output_fmt is '{output_fmt}', but must be NCHW or NLC.")
        layers = self._block_indices(indices)
        depth = max(layers) + 1 if stop_early else None
        tokens, outputs = self._run_blocks(
            images, depth=depth, collect=layers, attn_mask=attn_mask, is_causal=is_causal
        )
        if norm:
            outputs = [self.adapter.after_blocks(output) for output in outputs]

        maps: list[Any] = [output[:, self.num_prefix_tokens :] for output in outputs]
        if output_fmt == "NCHW":
            grid = self.grid_at((images.shape[2], images.shape[3]))
            maps = [patches.unflatten(1, grid).permute(0, 3, 1, 2).contiguous() for patches in maps]
        prefixes = []
        if return_prefix_tokens and self.num_prefix_tokens:
            prefixes = [output[:, : self.num_prefix_tokens] for output in outputs]

        if output_dict:
            result: dict[str, Any] = {"image_intermediates": maps}
            if prefixes:
                result["image_intermediates_prefix"] = prefixes
            if not intermediates_only:
                result["image_features"] = self.adapter.after_blocks(tokens)
            return result
        if prefixes:
            maps = list(zip(maps, prefixes, strict=True))
        if intermediates_only:
            return maps
        return self.adapter.after_blocks(tokens), maps

    def get_intermediate_layers(
        self,
        images: Tensor,
        n: int | Sequence[int] = 1,
        reshape: bool = False,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        attn_mask: Tensor | None = None,
    ) -> list[Any]:
        """Return the list that `forward_intermediates` gives, for code that was written for DINO's interface."""
        return self.forward_intermediates(
            images,
            n,
            return_prefix_tokens=return_prefix_tokens,
            norm=norm,
            output_fmt="NCHW" if reshape else "NLC",
            intermediates_only=True,
            attn_mask=attn_mask,
        )

    def _block_indices(self, indices: int | Sequence[int] | None) -> list[int]:
        """Return the blocks that timm's `indices` argument names."""
        try:
            return feature_take_indices(len(self.blocks), indices)[0]
        except (AssertionError, ValueError) as error:
            raise UserError(f"indices is {indices}, but must choose among {len(self.blocks)} blocks.") from error

    def _run_blocks(
        self,
        images: Tensor,
        keep_indices: Tensor | None = None,
        *,
        depth: int | None = None,
        collect: Sequence[int] = (),
        **block_args: Any,
    ) -> tuple[Tensor, list[Tensor]]:
        """Embed the images and run the blocks, or the first `depth`. Return the last output, and those in `collect`."""
        tokens = self.embed(images, keep_indices)
        positions = self.patch_positions(images, keep_indices)
        collected = []
        for layer in range(depth or len(self.adapter.blocks)):
            if self.adapter.grad_checkpointing and torch.is_grad_enabled():
                tokens = checkpoint(self.run_block, layer, tokens, positions, use_reentrant=False, **block_args)
            else:
                tokens = self.run_block(layer, tokens, positions, **block_args)
            if layer in collect:
                collected.append(tokens)
        return tokens, collected

    def embed(self, images: Tensor, keep_indices: Tensor | None = None) -> Tensor:
        """Return the first block's input: the prefix and patch tokens, with the position embedding added."""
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
        self,
        layer: int,
        tokens: Tensor,
        positions: PatchPositions,
        prune_last_block: bool = False,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Run one block, by timm's own `forward` unless a relative scheme or a faster path calls for another.

        Args:
            layer: The block's index.
            tokens: `[N, tokens, D]`.
            positions: The positions of this pass's patches.
            prune_last_block: Let the last block return the prefix tokens alone, if the head reads no others.
            attn_mask: As for `forward_intermediates`, like `is_causal`.
        """
        block = self.adapter.blocks[layer]
        mask_args: dict[str, Any] = {}
        if attn_mask is not None or is_causal:
            mask_args = {"attn_mask": attn_mask, "is_causal": is_causal}
        if positions.rope is not None:
            return block(tokens, rope=positions.rope[layer], **mask_args)

        is_last = layer == len(self.adapter.blocks) - 1
        prefix_only = prune_last_block and is_last and self.adapter.head_reads_prefix_only and not mask_args
        if self.relative is None:
            if prefix_only and attention.can_run_prefix_only(block):
                return attention.run_prefix_only(block, tokens, self.adapter.num_prefix_tokens)
            if not attention.fused_attention_is_slow(tokens) or not attention.can_bypass_forward(block):
                return block(tokens, **mask_args)
        return attention.run_explicit_attention(
            block,
            tokens,
            scheme=self.relative,
            layer=layer,
            grid=positions.grid,
            keep_indices=positions.keep_indices,
            prefix_only=prefix_only,
            **mask_args,
        )

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return the softmax of logits, or their sigmoids for several labels or one logit. Features are unchanged."""
        if not self.classes:
            return outputs
        return outputs.sigmoid() if self.spec.uses_sigmoid else outputs.softmax(1)

    # The rest of timm's model interface.

    @property
    def patch_embed(self) -> Any:
        """The module that embeds the patches."""
        return self.adapter.patch_layer

    @property
    def blocks(self) -> Any:
        """The transformer blocks."""
        return self.adapter.blocks

    @property
    def head(self) -> nn.Module:
        """The classifier, or the first of a distilled DeiT's two."""
        return get_classifiers(self)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        # `nn.Module` would register the new layer beside the backbone's, and never run it.
        if name in _READ_ONLY_LAYERS:
            raise UserError(f"model.{name} cannot be replaced. Use model.{_READ_ONLY_LAYERS[name]}(...).")
        super().__setattr__(name, value)

    @property
    def in_chans(self) -> int:
        """The number of channels of an image."""
        return self.channels

    @property
    def num_features(self) -> int:
        """The width of a token."""
        return self.embed_dim

    @property
    def head_hidden_size(self) -> int:
        """The width of the pooled features that the head reads."""
        return self.adapter.head_input_dim

    @property
    def num_prefix_tokens(self) -> int:
        """The number of class, distillation and register tokens."""
        return self.adapter.num_prefix_tokens

    @property
    def global_pool(self) -> str:
        """How the head pools the tokens, such as "token" or "avg". With "" it does not."""
        return self.adapter.global_pool

    @property
    def feature_info(self) -> list[dict[str, Any]]:
        """The `module`, width (`num_chs`) and stride (`reduction`) of each block's feature map."""
        return [
            {"module": f"blocks.{layer}", "num_chs": self.embed_dim, "reduction": max(self.patch)}
            for layer in range(len(self.blocks))
        ]

    @property
    def default_cfg(self) -> dict[str, Any]:
        """timm's older name for `pretrained_cfg`."""
        return self.pretrained_cfg

    def get_classifier(self) -> Any:
        """Return the classifier, or a distilled DeiT's two."""
        return self.adapter.get_classifier()

    def no_weight_decay(self) -> set[str]:
        """Return the names of the parameters that timm's optimisers must not decay: the position and the tokens."""
        stock_names = {f"backbone.{name}" for name in self.adapter.no_weight_decay()}
        return {name for name, _ in self.named_parameters() if name in stock_names or re.match(_POSITION_NAMES, name)}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Return the patterns by which timm groups the parameters into layers. The position is part of the stem."""
        matcher = self.adapter.stock_group_matcher(coarse)
        return {
            "stem": f"{_POSITION_NAMES}|{_within_backbone(matcher['stem'])}",
            "blocks": [(_within_backbone(pattern), suffix) for pattern, suffix in matcher["blocks"]],
        }

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute each block in the backward pass, to keep fewer activations."""
        self.adapter.grad_checkpointing = enable

    def set_distilled_training(self, enable: bool = True) -> None:
        """Make a distilled DeiT return the logits of both its heads in training mode, and not their mean."""
        self.adapter.set_distilled_training(enable)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replace the head by a random one whose classes are unnamed. Make the optimiser after this.

        Args:
            num_classes: The number of outputs, or 0 for features.
            global_pool: Another pool, such as "avg", or "" for none.
        """
        require_range("num_classes", num_classes, 0)
        self.adapter.reset_classifier(num_classes, global_pool)
        spec = self.spec.with_new_head(tuple(f"LABEL_{index}" for index in range(num_classes)))
        if global_pool is not None:
            spec = replace(spec, args=spec.args | read_pool_args(self.backbone))
        self.spec = spec

    def prune_intermediate_layers(
        self, indices: int | Sequence[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the layers that some blocks' feature maps do not need, and return the indices of those blocks.

        Args:
            indices: As for `forward_intermediates`.
            prune_norm: Remove the last norm.
            prune_head: Remove the pool and the head, so that the model returns every token.
        """
        layers = self._block_indices(indices)
        self.adapter.prune(max(layers) + 1, prune_norm, prune_head)
        spec = self.spec.with_new_head(()) if prune_head else self.spec
        self.spec = replace(spec, args=spec.args | read_depth_args(self.backbone) | read_pool_args(self.backbone))
        if self.relative is not None:
            self.relative = _trim_relative_scheme(self.relative, self.spec, self.adapter)
        return layers

    def set_input_size(self, img_size: SizeLike | None = None, patch_size: SizeLike | None = None) -> None:
        """Change the native size, and resample the table by the model's convention. Make the optimiser after this.

        Args:
            img_size: The new native size. By default it stays.
            patch_size: A new patch size, to which the patch projection is resampled.
        """
        size = self.size if img_size is None else parse_size(img_size)
        patch = self.patch if patch_size is None else parse_size(patch_size)
        grid = self.adapter.table_grid(self._checked_grid(size, patch))
        if patch != self.patch:
            self.resize_patch_embed(patch)
        if self.position is not None:
            is_trainable = any(parameter.requires_grad for parameter in self.position.parameters())
            self.position.regrid(grid).requires_grad_(is_trainable)
        self.spec = replace(self.spec, size=size, grid=grid)

    def resize_patch_embed(self, patch: Size) -> None:
        """Resample the patch projection to another patch size. The caller has to set a size that fits it."""
        if not self.adapter.has_plain_patches:
            raise UserError(f"{self.spec.name} has a convolutional stem, so its patch size cannot change.")
        values_per_pixel = math.prod(self.patch) + self.channels * self.embed_dim
        max_pixels = _MAX_PATCH_RESIZE_VALUES // values_per_pixel
        if math.prod(patch) > max_pixels:
            raise UserError(
                f"A patch of {format_size(patch)} is past this model's limit of {max_pixels:,} pixels. "
                "Use a smaller one."
            )
        self.adapter.resize_patch_embed(patch)
        self.spec = replace(self.spec, args=self.spec.args | {"patch_size": as_timm_arg(patch)})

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
        return self._checked_grid(size, self.patch)

    def _checked_grid(self, size: Size, patch: Size) -> Size:
        grid = patch_grid(size, patch)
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
    """Create the position embedding that `spec.position` names."""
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


def _trim_relative_scheme(scheme: RelativeScheme, spec: ModelSpec, adapter: Adapter) -> RelativeScheme:
    """Return a copy of a relative scheme without the weights of the blocks that were pruned."""
    with torch.device("meta"):
        trimmed = _create_relative_scheme(spec, adapter, scale=1.0)
    assert trimmed is not None
    weights = scheme.state_dict()
    # Only the first axis can differ: it counts the blocks.
    shapes = {key: tensor.shape for key, tensor in trimmed.state_dict().items()}
    kept = {key: weights[key][tuple(map(slice, shape))].clone() for key, shape in shapes.items()}
    trimmed.load_state_dict(kept, assign=True)
    is_trainable = any(parameter.requires_grad for parameter in scheme.parameters())
    return trimmed.requires_grad_(is_trainable).train(scheme.training)


def _within_backbone(pattern: str) -> str:
    """Convert a regular expression for timm's parameter names to one for a `ViT`'s."""
    return rf"^backbone\.(?:{pattern.replace('^', '')})"


def _add_spec_to_metadata(model: ViT, state_dict: object, prefix: str, metadata: dict[str, Any]) -> None:
    """Add the spec to a state dict's metadata, so that the checkpoint of any module around the model describes it."""
    description = {
        "format": FORMAT,
        "model": vars(model.spec),
        "knows_preprocessing": bool(model.provenance.knows_preprocessing),
    }
    metadata[METADATA_KEY] = json.dumps(description, default=vars)
