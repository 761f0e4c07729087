"""A position table alone: to a file, and into somebody else's timm model."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from vitpe.checkpoints import native
from vitpe.checkpoints.files import read_weights_file
from vitpe.checkpoints.integrity import checked_safetensors, require_finite_weights
from vitpe.checkpoints.load import locate_source, read_source
from vitpe.checkpoints.stored_grid import table_grid
from vitpe.checkpoints.timm_layout import assumed_method
from vitpe.checkpoints.weight_sets import TABLE_KEYS, find_sets, usual_set
from vitpe.errors import UserError, check_format
from vitpe.models.config import Architecture
from vitpe.models.spec import FORMAT
from vitpe.models.stock_table import Table, name_of, row_owners, stock_table, table_parameter
from vitpe.models.vit import ViT
from vitpe.position.resample import check_method, resize_table
from vitpe.sizes import Size, SizeLike, format_grid, parse_size
from vitpe.utils.atomic import atomic_open

logger = logging.getLogger(__name__)

TABLE_FILE = "table.safetensors"


def load_table(
    timm_model: nn.Module,
    source: str | os.PathLike[str] | nn.Module,
    method: str | None = None,
    *,
    grid: SizeLike | None = None,
) -> None:
    """Copy a source's position table into a timm model, in place, resampled to that model's grid.

    A prefix row is copied where both sides have one for the same token. The model keeps its other prefix rows.

    Args:
        timm_model: A timm model with an absolute table and global attention.
        source: Whatever `vitpe.load` takes or gives, a timm model, or a file from `vitpe export --table-only`.
        method: A resampling convention. By default, the source's own.
        grid: The grid of the source's table, for a file that does not store it.
    """
    if method is not None:
        check_method(method)
    target = stock_table(timm_model)
    table = _read_table(source, grid)
    if table.rows.shape[-1] != target.rows.shape[-1]:
        raise UserError(
            f"The source's table is {table.rows.shape[-1]} wide, and {name_of(timm_model)}'s is "
            f"{target.rows.shape[-1]} wide. A table fits only a model of its own width."
        )
    method = method or table.method
    cells = resize_table(table.rows[:, len(table.owners) :].float(), table.grid, target.grid, method=method)
    rows = torch.cat([target.rows[:, : len(target.owners)].float().cpu(), cells.cpu()], dim=1)
    shared = [owner for owner in target.owners if owner in table.owners]
    for owner in shared:
        rows[:, target.owners.index(owner)] = table.rows[:, table.owners.index(owner)]
    parameter = table_parameter(timm_model)
    with torch.no_grad():
        parameter.copy_(rows.reshape(parameter.shape))
    resized = f"resized to {format_grid(target.grid)} by '{method}'" if table.grid != target.grid else "unchanged"
    logger.info(
        f"Loaded a {format_grid(table.grid)} table, {resized}. Prefix rows: {len(shared)} copied, "
        f"{len(target.owners) - len(shared)} kept from the model, {len(table.owners) - len(shared)} dropped."
    )


def write_table(model: ViT, path: Path) -> None:
    table = _vitpe_table(model, model.grid_at(model.spec.size))
    description = {"format": FORMAT, "grid": table.grid, "prefix": table.owners, "method": table.method}
    with atomic_open(path, replace=False) as file:
        file.write(
            checked_safetensors({"pos_embed": table.rows.cpu().contiguous()}, {native.KEY: json.dumps(description)})
        )


def _read_table(source: str | os.PathLike[str] | nn.Module, grid: SizeLike | None) -> Table:
    if isinstance(source, nn.Module):
        return _vitpe_table(source) if isinstance(source, ViT) else stock_table(source)
    path: Any = Path(source).expanduser() / TABLE_FILE
    if path.is_file() or isinstance(path := locate_source(os.fspath(source), Architecture()), Path):
        content = None if path.suffix in (".npz", ".onnx") else read_weights_file(path)
        if content is not None and not _needs_its_reader(content):
            return _file_table(content, path, grid)
    return _vitpe_table(read_source(source, without_blocks=True).model)


def _needs_its_reader(content: Any) -> bool:
    """Return whether a file is vitpe's, or holds a ViT whose table is not under timm's or torchvision's key."""
    if isinstance(content, dict) and native.KEY in content:
        return True
    sets = find_sets(content)
    return bool(sets) and not any(key in one.state for one in sets for key in TABLE_KEYS)


def _usual_tensors(content: Any) -> dict[str, Tensor]:
    """Return the usual set of weights, without the prefixes that wrappers, DDP and compilation add."""
    if not (sets := find_sets(content)):
        return {}
    weights = usual_set(sets, "The file")
    if len(sets) > 1:
        logger.info(
            f"Took the weights '{weights.name}'. For another set, give vitpe.load(file, weights=...) as the source."
        )
    return weights.state


def _file_table(content: Any, path: Path, stated_grid: SizeLike | None) -> Table:
    state = {"pos_embed": content} if isinstance(content, Tensor) else _usual_tensors(content)
    rows = state.get("pos_embed", state.get("encoder.pos_embedding"))
    if rows is None:
        raise UserError(f"{path} holds no position table (pos_embed).")
    require_finite_weights({"pos_embed": rows}, path)
    rows = rows.reshape(1, -1, rows.shape[-1])
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as stored:
            description = json.loads((stored.metadata() or {}).get(native.KEY, "null"))
        if description is not None:
            check_format(description, FORMAT, path)
            return Table(rows, parse_size(description["grid"]), description["prefix"], description["method"])

    # The file's tokens may or may not own rows, and a table saved alone may begin with the class token's.
    owners = row_owners(state) or ["cls_token 0"]
    layouts = [owners, [], owners[:1]]

    def fits(layout: list[str]) -> bool:
        cells = rows.shape[1] - len(layout)
        return cells == (math.prod(parse_size(stated_grid)) if stated_grid else math.isqrt(max(cells, 1)) ** 2)

    owners = next(filter(fits, layouts), row_owners(state))
    grid, notes = table_grid(rows.shape[1] - len(owners), stated_grid, path, "grid=(height, width)")
    for line in notes:
        logger.info(f"{path}: {line}")
    return Table(rows, grid, owners, assumed_method(state, content, ""))


def _vitpe_table(model: ViT, grid: Size | None = None) -> Table:
    if model.position is None:
        raise UserError(f"The source has no position table: {model.why_no_table}.")
    owners = row_owners(model.adapter.prefix_tokens())[: model.prefix_rows]
    return Table(model.position(grid).detach(), grid or model.position.grid, owners, model.spec.method)
