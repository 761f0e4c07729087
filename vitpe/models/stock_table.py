"""Where any timm model keeps its table, for `load_table`. The model need not be of a class that vitpe holds."""

from typing import Any, NamedTuple

from timm.models.naflexvit import NaFlexVit
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.models.adapter import PREFIX_TOKENS
from vitpe.models.adapters.naflex import NaFlexAdapter
from vitpe.models.backbone import refuse_windowed
from vitpe.sizes import Size, parse_size


class Table(NamedTuple):
    """`rows` is `[1, len(owners) + H*W, D]`. `owners` names the token of each prefix row."""

    rows: Tensor
    grid: Size
    owners: list[str]
    method: str


def stock_table(model: Any) -> Table:
    parameter = table_parameter(model)
    if isinstance(model, NaFlexVit):  # It stores [1, H, W, D], with no prefix rows.
        method = NaFlexAdapter.layout_of(model).method
        return Table(parameter.detach().flatten(1, 2), (parameter.shape[1], parameter.shape[2]), [], method)
    grid = getattr(getattr(model, "patch_embed", None), "grid_size", None)
    owners = row_owners(dict(model.named_parameters(recurse=False)))
    if parameter.ndim != 3 or grid is None or parameter.shape[1] - grid[0] * grid[1] not in range(len(owners) + 1):
        raise UserError(f"{name_of(model)} does not keep one table on its patch grid, so there is nowhere to load one.")
    return Table(parameter.detach(), parse_size(grid), owners[: parameter.shape[1] - grid[0] * grid[1]], "timm")


def table_parameter(model: Any) -> nn.Parameter:
    refuse_windowed(name_of(model))
    parameter = getattr(getattr(model, "embeds", model), "pos_embed", None)
    if not isinstance(parameter, nn.Parameter):
        raise UserError(f"{name_of(model)} has no learned absolute position table (pos_embed).")
    return parameter


def row_owners(tensors: dict[str, Any]) -> list[str]:
    return [f"{name} {index}" for name in PREFIX_TOKENS if name in tensors for index in range(tensors[name].shape[1])]


def name_of(model: nn.Module) -> str:
    return getattr(model, "pretrained_cfg", {}).get("architecture") or type(model).__name__
