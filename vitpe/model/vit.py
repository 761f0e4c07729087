"""A timm ViT whose position table is a function of the grid."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from timm.layers import PatchEmbed
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitpe.errors import UserError
from vitpe.model.backbone import create_backbone
from vitpe.model.blocks import (
    can_run_prefix_only,
    fused_attention_is_slow,
    is_standard,
    keep_tokens,
    run_prefix_only,
    run_written_out,
)
from vitpe.model.schemes import create_relative, create_table
from vitpe.model.spec import ModelSpec
from vitpe.position.tables import TableInit
from vitpe.sizes import Size, format_size, patch_grid

# In the order in which timm puts them before the patches.
PREFIX_TOKENS = ("cls_token", "dist_token", "reg_token")
MAX_BIASED_TOKENS = 8_192


class ViT(nn.Module):
    """Takes normalised NCHW images at any multiple of the patch. Gives logits, or features if it has no head."""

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
        self.backbone: Any = create_backbone(spec.name, spec.args, spec.size, spec.outputs, **timm_args)
        self.backbone.pos_embed = None
        # This turns off timm's check of the size, whose message would make a compiler specialise on each one.
        self.backbone.patch_embed.img_size = None
        native_grid = patch_grid(spec.size, self.patch)
        relative_grid = None if spec.relative == "none" else spec.relative_grid or native_grid
        self.spec = replace(spec, grid=spec.grid or native_grid, relative_grid=relative_grid)
        self.position = create_table(self.spec, self.width, self.prefix_rows, table_init, table_scale)
        self.relative = create_relative(self.spec, self.backbone, relative_scale)
        self.grid_at(spec.size)
        set_norm_eps(self.backbone, spec.norm_eps)

    @property
    def width(self) -> int:
        return self.backbone.embed_dim

    @property
    def patch(self) -> Size:
        return self.backbone.patch_embed.feat_ratio(as_scalar=False)

    @property
    def prefix_rows(self) -> int:
        """How many rows of the table belong to prefix tokens. In DeiT III and with registers, none do."""
        return 0 if self.backbone.no_embed_class else self.backbone.num_prefix_tokens

    @property
    def device(self) -> torch.device:
        return next(self.backbone.patch_embed.parameters()).device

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
        return rows * columns + self.backbone.num_prefix_tokens

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        """Every token after the last block, prefix tokens first."""
        return self._through_blocks(images, lean=False)

    def lean_forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        """As `forward`, within rounding. Its last block computes only the tokens that the head reads.

        With `kept`, `[N, K]` places in raster order, each image is shown as those patches alone.
        """
        return self.backbone.forward_head(self._through_blocks(images, lean=True, kept=kept))

    def run_block(
        self, layer: int, tokens: Tensor, grid: Size, lean: bool = False, kept: Tensor | None = None
    ) -> Tensor:
        backbone, block = self.backbone, self.backbone.blocks[layer]
        reads_prefix = backbone.global_pool == "token" and backbone.attn_pool is None
        prefix_only = lean and reads_prefix and layer == len(backbone.blocks) - 1
        if self.relative is None and prefix_only and can_run_prefix_only(block):
            return run_prefix_only(block, tokens, backbone.num_prefix_tokens)
        if self.relative is not None or (fused_attention_is_slow(tokens) and is_standard(block)):
            return run_written_out(block, tokens, self.relative, grid, layer, kept, prefix_only)
        return block(tokens)

    def _through_blocks(self, images: Tensor, lean: bool, kept: Tensor | None = None) -> Tensor:
        tokens, grid = self.embed(images, kept), self.grid_at((images.shape[2], images.shape[3]))
        for layer in range(len(self.backbone.blocks)):
            if self.backbone.grad_checkpointing and torch.is_grad_enabled():
                tokens = checkpoint(self.run_block, layer, tokens, grid, lean, kept, use_reentrant=False)
            else:
                tokens = self.run_block(layer, tokens, grid, lean, kept)
        return self.backbone.norm(tokens)

    def embed(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        """The first block's input."""
        if images.ndim != 4 or images.shape[1] != 3:
            raise UserError(f"The model takes images of shape [N, 3, H, W], not {list(images.shape)}.")
        grid = self.grid_at((images.shape[2], images.shape[3]))
        patches = _embed_patches(self.backbone.patch_embed, images, grid)
        prefix = [token for name in PREFIX_TOKENS if (token := getattr(self.backbone, name, None)) is not None]
        if self.position is not None and not self.prefix_rows:
            patches = patches + self.position(grid)
        tokens = torch.cat([*(token.expand(patches.shape[0], -1, -1) for token in prefix), patches], dim=1)
        if self.position is not None and self.prefix_rows:
            tokens = tokens + self.position(grid)
        if kept is not None:
            tokens = keep_tokens(tokens, kept, self.backbone.num_prefix_tokens, axis=1)
        return self.backbone.norm_pre(self.backbone.patch_drop(self.backbone.pos_drop(tokens)))

    def sharing_weights(self) -> Self:
        """A copy that costs no memory. Replace its parameters; changing one in place changes this model too."""
        return copy.deepcopy(self, memo={id(parameter): parameter for parameter in self.parameters()})


def _embed_patches(layer: Any, images: Tensor, grid: Size) -> Tensor:
    """`[N, patches, D]`. Compiled, it is a matrix product: a convolution would be compiled again for each new size."""
    if torch.compiler.is_compiling() and type(layer) is PatchEmbed:
        cells = images.unflatten(3, (grid[1], layer.patch_size[1])).unflatten(2, (grid[0], layer.patch_size[0]))
        rows = cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        return layer.norm(F.linear(rows, layer.proj.weight.flatten(1), layer.proj.bias))
    patches = layer(images)
    return patches.flatten(1, 2) if patches.ndim == 4 else patches


def set_norm_eps(backbone: nn.Module, eps: float | None) -> None:
    for module in backbone.modules():
        if eps is not None and isinstance(module, nn.LayerNorm):
            module.eps = eps
