"""timm's `VisionTransformer`: ViT, DeiT, DINOv2, CLIP, SigLIP and the hybrids."""

from typing import Any

import torch
from timm.models import VisionTransformer
from torch import Tensor

from vitpe.models.adapter import Adapter
from vitpe.position.tables import PositionTable
from vitpe.sizes import Size


class VisionTransformerAdapter(Adapter):
    timm_class = VisionTransformer
    modules = ("vision_transformer", "vision_transformer_hybrid", "deit", "vitamin")
    can_skip_init = True

    def stock_args(self, table: PositionTable | None, grid: Size) -> dict[str, Any]:
        return {"pos_embed": "none" if table is None else "learn"}

    def table_for_stock(self, stock: Any, table: PositionTable | None, grid: Size) -> dict[str, Tensor]:
        if table is None and stock.pos_embed is not None:  # A distilled DeiT always has a table.
            return {"pos_embed": torch.zeros_like(stock.pos_embed)}
        return super().table_for_stock(stock, table, grid)
