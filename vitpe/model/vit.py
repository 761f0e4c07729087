"""A timm ViT whose position table is a function of the grid."""

import copy
from dataclasses import replace
from typing import Any, Self

import torch
from einops import rearrange
from timm.models import checkpoint_seq
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.model.backbone import create_backbone
from vitpe.model.card import ModelCard
from vitpe.position import LearnedTable1D, LearnedTable2D, PositionTable
from vitpe.position.tables import TableInit
from vitpe.sizes import Size, patch_grid

# In the order in which timm puts them before the patches.
PREFIX_TOKENS = ("cls_token", "dist_token", "reg_token")


class ViT(nn.Module):
    """Takes normalised NCHW images at any multiple of the patch. Gives logits, or features if it has no head."""

    def __init__(
        self, card: ModelCard, *, table_init: TableInit = "normal", table_scale: float | None = None, **timm_args: Any
    ) -> None:
        super().__init__()
        self.backbone: Any = create_backbone(card.name, card.args, card.size, card.outputs, **timm_args)
        self.backbone.pos_embed = None
        # This turns off timm's check of the size, whose message would make a compiler specialise on each one.
        self.backbone.patch_embed.img_size = None
        native_grid = self.grid_at(card.size)
        self.card = replace(card, grid=card.grid or native_grid)
        self.position = self._new_table(card.grid or native_grid, init=table_init, scale=table_scale)
        set_norm_eps(self.backbone, card.norm_eps)

    def _new_table(self, grid: Size, **options: Any) -> PositionTable | None:
        options |= {"prefix": self.prefix_rows, "method": self.card.method}
        if self.card.position == "learned_1d":
            return LearnedTable1D(grid, self.width, **options)
        if self.card.position == "learned_2d":
            return LearnedTable2D(grid, self.width, combine=self.card.combine, **options)
        if self.card.position == "none":
            return None
        raise UserError(f"Unknown position scheme '{self.card.position}'. A newer vitpe may know it.")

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
        return next(self.parameters()).device

    def grid_at(self, size: Size) -> Size:
        return patch_grid(size, self.patch)

    def tokens_at(self, size: Size) -> int:
        rows, columns = self.grid_at(size)
        return rows * columns + self.backbone.num_prefix_tokens

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.forward_head(self.forward_features(images))

    def forward_features(self, images: Tensor) -> Tensor:
        """Every token after the last block, prefix tokens first."""
        tokens, blocks = self.embed(images), self.backbone.blocks
        return self.backbone.norm(
            checkpoint_seq(blocks, tokens) if self.backbone.grad_checkpointing else blocks(tokens)
        )

    def embed(self, images: Tensor) -> Tensor:
        """The first block's input."""
        if images.ndim != 4 or images.shape[1] != 3:
            raise UserError(f"The model takes images of shape [N, 3, H, W], not {list(images.shape)}.")
        grid = self.grid_at((images.shape[2], images.shape[3]))
        patches = self.backbone.patch_embed(images)
        if patches.ndim == 4:
            patches = rearrange(patches, "n h w d -> n (h w) d")
        prefix = [token for name in PREFIX_TOKENS if (token := getattr(self.backbone, name, None)) is not None]
        if self.position is not None and not self.prefix_rows:
            patches = patches + self.position(grid)
        tokens = torch.cat([*(token.expand(patches.shape[0], -1, -1) for token in prefix), patches], dim=1)
        if self.position is not None and self.prefix_rows:
            tokens = tokens + self.position(grid)
        return self.backbone.norm_pre(self.backbone.patch_drop(self.backbone.pos_drop(tokens)))

    def sharing_weights(self) -> Self:
        """A copy that costs no memory. Replace its parameters; changing one in place changes this model too."""
        return copy.deepcopy(self, memo={id(parameter): parameter for parameter in self.parameters()})


def set_norm_eps(backbone: nn.Module, eps: float | None) -> None:
    for module in backbone.modules():
        if eps is not None and isinstance(module, nn.LayerNorm):
            module.eps = eps
