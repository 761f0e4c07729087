"""A timm ViT whose position table is a function of the grid."""

import copy
import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitpe.errors import UserError
from vitpe.models import attention
from vitpe.models.backbone import adapter_for, create_backbone
from vitpe.models.provenance import Provenance
from vitpe.models.schemes import create_relative, create_table
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.position.tables import TableInit
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, format_size, patch_grid

MAX_BIASED_TOKENS = 8_192
METADATA_KEY = "vitpe"


class PatchPositions(NamedTuple):
    """Where the patches of one pass are. `rotations` are the architecture's own, for each block."""

    grid: Size
    kept: Tensor | None
    rotations: Tensor | None


class ViT(nn.Module):
    """Takes normalised NCHW images at any multiple of the patch. Gives logits, or features if it has no head.

    `vitpe.create_model` and `vitpe.load` make one.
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
        super().__init__()
        adapter = adapter_for(spec.name)
        self.channels = spec.preprocessing.channels
        timm_args |= {"in_chans": self.channels, **adapter.backbone_args}
        self.backbone: Any = create_backbone(spec.name, spec.args, spec.size, spec.outputs, **timm_args)
        self.adapter = adapter(self.backbone, {spec.position, spec.relative} != {"none"})
        if spec.concat_mean_patch:
            self.adapter.concat_mean_patch(spec.outputs)
        self.embed_dim, self.prefix_rows = self.adapter.embed_dim, self.adapter.prefix_rows
        native_grid = patch_grid(spec.size, self.patch)
        relative_grid = None if spec.relative == "none" else spec.relative_grid or native_grid
        self.spec = replace(spec, grid=spec.grid or self.adapter.table_grid(native_grid), relative_grid=relative_grid)
        self.position = create_table(self.spec, self.adapter, table_init, table_scale)
        self.relative = create_relative(self.spec, self.adapter, relative_scale)
        self.provenance = Provenance()
        self.grid_at(spec.size)
        set_norm_eps(self.backbone, spec.norm_eps)
        self.register_state_dict_post_hook(_describe_in_metadata)

    @property
    def spec(self) -> ModelSpec:
        return self._spec

    @spec.setter
    def spec(self, spec: ModelSpec) -> None:
        if spec.preprocessing.channels != self.channels:
            raise UserError(
                f"The model takes {self.channels} channels, not {spec.preprocessing.channels}, so its mean and std "
                f"need {self.channels} values. Only a fine-tune can change that."
            )
        self._spec = spec
        shape = {"input_size": (self.channels, *spec.size), "fixed_input_size": True, "num_classes": spec.outputs}
        self.adapter.describe_as(
            {"architecture": spec.name.partition(".")[0], **shape, **spec.preprocessing.for_timm()}
        )

    @property
    def pretrained_cfg(self) -> dict[str, Any]:
        """What `timm.data.resolve_model_data_config` reads."""
        return self.backbone.pretrained_cfg

    @property
    def size(self) -> Size:
        """The native size: the height and width at which it is trained, scored and exported unless told otherwise."""
        return self.spec.size

    @property
    def preprocessing(self) -> Preprocessing:
        """What it expects of its images. Set this if you train it with transforms of your own."""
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
        return len(self.classes)

    @property
    def patch(self) -> Size:
        return self.adapter.patch

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def why_no_table(self) -> str:
        return "its positions are rotary" if self.adapter.has_rotary else "it was trained with model.position none"

    def grid_at(self, size: Size) -> Size:
        grid = patch_grid(size, self.patch)
        if self.spec.relative in ("alibi", "bias") and grid[0] * grid[1] > MAX_BIASED_TOKENS:
            raise UserError(
                f"Size {format_size(size)} gives {grid[0] * grid[1]:,} patches. '{self.spec.relative}' holds a number "
                f"for every pair of them, so its limit is {MAX_BIASED_TOKENS:,}. Use a smaller size."
            )
        return grid

    def takes(self, size: Size) -> bool:
        with suppress(UserError):
            return bool(self.grid_at(size))
        return False

    def tokens_at(self, size: Size) -> int:
        rows, columns = self.grid_at(size)
        return rows * columns + self.adapter.prefix

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Compute each block twice, to keep fewer activations."""
        self.adapter.set_grad_checkpointing(enable)

    def forward(self, images: Tensor, kept: Tensor | None = None, lean: bool = False) -> Tensor:
        """With `kept`, `[N, K]` places in raster order, each image is shown as those patches alone.

        With `lean`, the last block computes only the tokens that the head reads. The result differs by rounding.
        """
        return self.forward_head(self._through_blocks(images, lean, kept))

    def forward_features(self, images: Tensor) -> Tensor:
        """Every token after the last block, prefix tokens first."""
        return self._through_blocks(images, lean=False)

    def forward_head(self, tokens: Tensor, pre_logits: bool = False) -> Tensor:
        """The outputs for those tokens or, with `pre_logits`, the pooled features that the head reads."""
        return self.adapter.head(tokens, pre_logits)

    def probabilities(self, outputs: Tensor) -> Tensor:
        """Return the softmax of logits, or their sigmoids for several labels or one logit. Features are unchanged."""
        if not self.classes:
            return outputs
        return outputs.sigmoid() if self.spec.uses_sigmoid else outputs.softmax(1)

    def places(self, images: Tensor, kept: Tensor | None = None) -> PatchPositions:
        grid = self.grid_at((images.shape[2], images.shape[3]))
        return PatchPositions(grid, kept, self.adapter.rotations(grid, kept))

    def run_block(self, layer: int, tokens: Tensor, places: PatchPositions, lean: bool = False) -> Tensor:
        block = self.adapter.blocks[layer]
        if places.rotations is not None:
            return block(tokens, rope=places.rotations[layer])
        prefix_only = lean and self.adapter.head_reads_prefix_only and layer == len(self.adapter.blocks) - 1
        if self.relative is None and prefix_only and attention.can_run_prefix_only(block):
            return attention.run_prefix_only(block, tokens, self.adapter.prefix)
        if self.relative is not None or (
            attention.fused_attention_is_slow(tokens) and attention.can_be_bypassed(block)
        ):
            return attention.run_written_out(block, tokens, self.relative, places.grid, layer, places.kept, prefix_only)
        return block(tokens)

    def _through_blocks(self, images: Tensor, lean: bool, kept: Tensor | None = None) -> Tensor:
        tokens, places = self.embed(images, kept), self.places(images, kept)
        for layer in range(len(self.adapter.blocks)):
            if self.adapter.recomputes and torch.is_grad_enabled():
                tokens = checkpoint(self.run_block, layer, tokens, places, lean, use_reentrant=False)
            else:
                tokens = self.run_block(layer, tokens, places, lean)
        return self.adapter.after_blocks(tokens)

    def embed(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        """The first block's input."""
        if images.ndim != 4 or images.shape[1] != self.channels:
            raise UserError(f"The model takes images of shape [N, {self.channels}, H, W], not {list(images.shape)}.")
        grid = self.grid_at((images.shape[2], images.shape[3]))
        patches = self.adapter.embed_patches(images, grid)
        if self.position is not None and not self.prefix_rows:
            patches = patches + self.position(grid)
        prefix = [token.expand(patches.shape[0], -1, -1) for token in self.adapter.prefix_tokens().values()]
        tokens = torch.cat([*prefix, patches], dim=1)
        if self.position is not None and self.prefix_rows:
            tokens = tokens + self.position(grid)
        if kept is not None:
            tokens = attention.keep_tokens(tokens, kept, self.adapter.prefix, axis=1)
        return self.adapter.before_blocks(tokens)

    def checksum(self) -> int:
        """Of all that its answers depend on: the weights, the size and the preprocessing."""
        total = zlib.crc32(repr((self.size, self.preprocessing)).encode())
        for weight in self.state_dict().values():
            total = zlib.crc32(weight.detach().float().cpu().contiguous().numpy().data, total)
        return total

    def shallow_copy(self) -> Self:
        """A copy that costs no memory. Replace its parameters; changing one in place changes this model too."""
        return copy.deepcopy(self, memo={id(parameter): parameter for parameter in self.parameters()})


def _describe_in_metadata(model: ViT, state: object, prefix: str, metadata: dict[str, Any]) -> None:
    """Add the spec to a state dict's metadata, so that the checkpoint of any module around the model describes it."""
    knows_preprocessing = bool(model.provenance.knows_preprocessing)
    description = {"format": FORMAT, "model": vars(model.spec), "knows_preprocessing": knows_preprocessing}
    metadata[METADATA_KEY] = json.dumps(description, default=vars)


def set_norm_eps(backbone: nn.Module, eps: float | None) -> None:
    for module in backbone.modules():
        if eps is not None and isinstance(module, nn.LayerNorm):
            module.eps = eps
