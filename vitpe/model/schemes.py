"""The position modules that a card names."""

from typing import Any

from torch import nn

from vitpe.errors import UserError
from vitpe.model.blocks import is_standard
from vitpe.model.card import ModelCard
from vitpe.position import LearnedTable1D, LearnedTable2D, PositionTable
from vitpe.position.alibi import Alibi
from vitpe.position.bias import OffsetBias
from vitpe.position.relative import RelativeScheme
from vitpe.position.rope import Rope
from vitpe.position.tables import SinCosTable, TableInit


def create_table(
    card: ModelCard, width: int, prefix: int, init: TableInit, scale: float | None
) -> PositionTable | None:
    assert card.grid is not None
    options: dict[str, Any] = {"prefix": prefix, "method": card.method, "scale": scale}
    if card.position == "learned_1d":
        return LearnedTable1D(card.grid, width, init=init, **options)
    if card.position == "learned_2d":
        return LearnedTable2D(card.grid, width, init=init, combine=card.combine, **options)
    if card.position == "sincos":
        return SinCosTable(card.grid, width, **options)
    if card.position == "none":
        return None
    raise UserError(f"Unknown position scheme '{card.position}'. A newer vitpe may know it.")


def create_relative(card: ModelCard, backbone: Any, scale: float) -> RelativeScheme | None:
    if card.relative == "none":
        return None
    if not all(is_standard(block) for block in backbone.blocks):
        raise UserError(f"model.relative needs timm's standard blocks, which {card.name} does not have.")
    if not isinstance(backbone.patch_drop, nn.Identity):
        raise UserError("model.args.patch_drop_rate loses the patches' places. Use augment.patch_drop instead.")
    assert card.relative_grid is not None
    attn, depth = backbone.blocks[0].attn, len(backbone.blocks)
    options = {"heads": attn.num_heads, "prefix": backbone.num_prefix_tokens, "offsets": card.offsets, "scale": scale}
    if card.relative == "rope":
        return Rope(card.relative_grid, depth=depth, head_dim=attn.head_dim, mixed=card.rope == "mixed", **options)
    if card.relative == "alibi":
        return Alibi(card.relative_grid, **options)
    if card.relative == "bias":
        return OffsetBias(card.relative_grid, depth=depth, **options)
    raise UserError(f"Unknown relative scheme '{card.relative}'. A newer vitpe may know it.")
