"""Load a position table into a stock timm model, and save one to a file, without the rest of its model."""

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
from vitpe.checkpoints.convert import StateDict, infer_grid
from vitpe.checkpoints.load import ModelLike, is_torch_file, locate_source, read_source
from vitpe.checkpoints.state_dict.timm_layout import guess_resize_method
from vitpe.checkpoints.state_dict.weight_sets import WeightSet, default_weight_set, find_table, find_weight_sets
from vitpe.checkpoints.weights_file import read_weights_file, require_finite_weights, serialize_with_checksum
from vitpe.errors import UserError, check_format
from vitpe.models.backbone import (
    PosEmbedTable,
    get_pos_embed_parameter,
    get_pos_embed_table,
    prefix_row_names,
    timm_model_name,
)
from vitpe.models.config import Architecture
from vitpe.models.spec import FORMAT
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
    target = get_pos_embed_table(timm_model)
    table = _read_table(source, grid)
    if table.rows.shape[-1] != target.rows.shape[-1]:
        raise UserError(
            f"The source's table is {table.rows.shape[-1]} wide, and {timm_model_name(timm_model)}'s is "
            f"{target.rows.shape[-1]} wide. A table fits only a model of its own width."
        )

    method = method or table.method
    patch_rows = resize_table(table.rows[:, len(table.prefix_names) :].float(), table.grid, target.grid, method=method)
    prefix_rows = target.rows[:, : len(target.prefix_names)].float()
    rows = torch.cat([prefix_rows.cpu(), patch_rows.cpu()], dim=1)
    shared_tokens = [token for token in target.prefix_names if token in table.prefix_names]
    for token in shared_tokens:
        rows[:, target.prefix_names.index(token)] = table.rows[:, table.prefix_names.index(token)]
    parameter = get_pos_embed_parameter(timm_model)
    with torch.no_grad():
        parameter.copy_(rows.reshape(parameter.shape))

    change = "unchanged"
    if table.grid != target.grid:
        change = f"resized to {format_grid(target.grid)} by '{method}'"
    num_copied = len(shared_tokens)
    logger.info(
        f"Loaded a {format_grid(table.grid)} table, {change}. Prefix rows: {num_copied} copied, "
        f"{len(target.prefix_names) - num_copied} kept from the model, {len(table.prefix_names) - num_copied} dropped."
    )


def write_table(model: ViT, path: Path) -> None:
    """Save a model's table at its native size, with the metadata that `load_table` needs, as a safetensors file."""
    table = _table_from_vit(model, model.grid_at(model.spec.size))
    metadata = {"format": FORMAT, "grid": table.grid, "prefix": table.prefix_names, "method": table.method}
    tensors = {"pos_embed": table.rows.cpu().contiguous()}
    with atomic_open(path, replace=False) as file:
        file.write(serialize_with_checksum(tensors, {native.KEY: json.dumps(metadata)}))


def _read_table(source: ModelLike, grid: SizeLike | None) -> PosEmbedTable:
    """Return a source's table. One under timm's or torchvision's key is read without building its model."""
    if isinstance(source, ViT):
        return _table_from_vit(source)
    if isinstance(source, nn.Module):
        return get_pos_embed_table(source)

    path = _locate_torch_file(source)
    if path is not None:
        content = read_weights_file(path)
        if not native.is_native_checkpoint(content):
            weight_sets = find_weight_sets(content)
            if not weight_sets or any(find_table(weights.state) is not None for weights in weight_sets):
                return _table_from_file(content, weight_sets, path, grid)
    return _table_from_vit(read_source(source, without_blocks=True).model)


def _locate_torch_file(source: str | os.PathLike[str]) -> Path | None:
    """Return the exported table or the weights file that a source names. None if it is of another kind."""
    exported_table = Path(source).expanduser() / TABLE_FILE
    if exported_table.is_file():
        return exported_table
    location = locate_source(os.fspath(source), Architecture())
    if isinstance(location, Path) and is_torch_file(location):
        return location
    return None


def _table_from_vit(model: ViT, grid: Size | None = None) -> PosEmbedTable:
    if model.position is None:
        raise UserError(f"The source has no position table: {model.no_table_reason}.")
    prefix_tokens = prefix_row_names(model.adapter.prefix_tokens())[: model.num_prefix_rows]
    return PosEmbedTable(model.position(grid).detach(), grid or model.position.grid, prefix_tokens, model.spec.method)


def _table_from_file(content: Any, weight_sets: list[WeightSet], path: Path, grid: SizeLike | None) -> PosEmbedTable:
    """Return the table in an exported table's file, in a state dict, or in a file that is one tensor."""
    state = {"pos_embed": content} if isinstance(content, Tensor) else _default_state(weight_sets)
    rows = find_table(state)
    if rows is None:
        raise UserError(f"{path} holds no position table (pos_embed).")
    require_finite_weights({"pos_embed": rows}, path)
    rows = rows.reshape(1, -1, rows.shape[-1])

    metadata = _read_table_metadata(path)
    if metadata is not None:
        check_format(metadata, FORMAT, path)
        return PosEmbedTable(rows, parse_size(metadata["grid"]), metadata["prefix"], metadata["method"])

    num_rows = rows.shape[1]
    prefix_tokens = _infer_prefix_tokens(state, num_rows, grid)
    table_grid, notes = infer_grid(num_rows - len(prefix_tokens), grid, path, option="grid=(height, width)")
    for note in notes:
        logger.info(f"{path}: {note}")
    return PosEmbedTable(rows, table_grid, prefix_tokens, guess_resize_method(state, content))


def _default_state(weight_sets: list[WeightSet]) -> StateDict:
    """Return the default set's tensors, without the prefixes that wrappers, DDP and compilation add."""
    if not weight_sets:
        return {}
    weights = default_weight_set(weight_sets, "The file")
    if len(weight_sets) > 1:
        logger.info(
            f"Took the weights '{weights.name}'. For another set, give vitpe.load(file, weights=...) as the source."
        )
    return weights.state


def _read_table_metadata(path: Path) -> Any:
    """Return the metadata that `write_table` stored. None for any other file."""
    if path.suffix != ".safetensors":
        return None
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(native.KEY, "null"))


def _infer_prefix_tokens(state: StateDict, num_rows: int, grid: SizeLike | None) -> list[str]:
    """Return the tokens that have a row in the table, such that the other rows fill the grid, or else a square.

    The file's tokens may or may not have rows, and a table that was saved alone may begin with the class token's.
    """
    stored_tokens = prefix_row_names(state)
    tokens = stored_tokens or ["cls_token 0"]
    for candidate in (tokens, [], tokens[:1]):
        num_patches = num_rows - len(candidate)
        grid_area = math.prod(parse_size(grid)) if grid else math.isqrt(max(num_patches, 1)) ** 2
        if num_patches == grid_area:
            return candidate
    return stored_tokens
