"""The position modules that a spec names."""

from typing import Any

from vitpe.errors import UserError
from vitpe.models.adapter import Adapter
from vitpe.models.attention import attention_shape, is_standard
from vitpe.models.spec import ModelSpec
from vitpe.position import LearnedTable1D, LearnedTable2D, PositionTable
from vitpe.position.alibi import Alibi
from vitpe.position.bias import OffsetBias
from vitpe.position.relative import RelativeScheme
from vitpe.position.rope import Rope
from vitpe.position.tables import SinCosTable, TableInit


def create_table(spec: ModelSpec, adapter: Adapter, init: TableInit, scale: float | None) -> PositionTable | None:
    table = _named_table(spec, adapter.embed_dim, adapter.prefix_rows, init, scale)
    if table is not None:
        table.keeps_aspect = adapter.keeps_aspect
    return table


def _named_table(
    spec: ModelSpec, width: int, prefix: int, init: TableInit, scale: float | None
) -> PositionTable | None:
    assert spec.grid is not None
    options: dict[str, Any] = {"prefix": prefix, "method": spec.method, "scale": scale}
    if spec.position == "learned_1d":
        return LearnedTable1D(spec.grid, width, init=init, **options)
    if spec.position == "learned_2d":
        return LearnedTable2D(spec.grid, width, init=init, combine=spec.combine, **options)
    if spec.position == "sincos":
        return SinCosTable(spec.grid, width, **options)
    if spec.position == "none":
        return None
    raise UserError(f"Unknown position scheme '{spec.position}'. A newer vitpe may know it.")


def create_relative(spec: ModelSpec, adapter: Adapter, scale: float) -> RelativeScheme | None:
    if adapter.drops_patches and (spec.relative != "none" or adapter.has_rotary):
        raise UserError("model.args.patch_drop_rate loses the patches' places. Use augment.patch_drop instead.")
    if spec.relative == "none":
        return None
    if not all(is_standard(block) for block in adapter.blocks):
        raise UserError(f"model.relative needs timm's standard blocks, which {spec.name} does not have.")
    assert spec.relative_grid is not None
    (heads, head_dim), depth = attention_shape(adapter.blocks[0]), len(adapter.blocks)
    options: dict[str, Any] = {"heads": heads, "prefix": adapter.prefix, "offsets": spec.offsets, "scale": scale}
    if spec.relative == "rope":
        return Rope(spec.relative_grid, depth=depth, head_dim=head_dim, mixed=spec.rope == "mixed", **options)
    if spec.relative == "alibi":
        return Alibi(spec.relative_grid, **options)
    if spec.relative == "bias":
        return OffsetBias(spec.relative_grid, depth=depth, **options)
    raise UserError(f"Unknown relative scheme '{spec.relative}'. A newer vitpe may know it.")
