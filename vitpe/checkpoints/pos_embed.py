"""Load a position embedding into a stock timm model, and save one to a file, without the rest of its model."""

import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from timm.models._features import FeatureGetterNet
from torch import Tensor, nn

from vitpe.checkpoints import native
from vitpe.checkpoints.convert import StateDict, infer_grid
from vitpe.checkpoints.load import STATE_DICT_NAME, ModelLike, is_torch_file, locate_source, read_source
from vitpe.checkpoints.state_dict.timm_layout import guess_resize_method
from vitpe.checkpoints.state_dict.weight_sets import WeightSet, default_weight_set, find_table, find_weight_sets
from vitpe.checkpoints.timm_model import unwrap_model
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
    source: ModelLike | Tensor,
    method: str | None = None,
    *,
    grid: SizeLike | None = None,
) -> None:
    """Copy a source's position embedding into a timm model, in place, resampled to that model's grid.

    A prefix row is copied where both sides have one for the same token. The model keeps its other prefix rows.

    Args:
        timm_model: A timm model with an absolute table and global attention. It may be `features_only`, compiled or
            inside DDP.
        source: A table as a tensor, a state dict, a model, a SOURCE, or a file from `vitpe export --table_only`.
        method: A resampling convention. By default, the source's own.
        grid: The grid of the source's table, for a tensor, state dict or file that does not store it.
    """
    if method is not None:
        check_method(method)
    timm_model = _unwrap_features(timm_model)
    if isinstance(timm_model, ViT):
        raise UserError("load_table loads into a timm model, and this one is vitpe's. vitpe.to_timm converts it.")
    if not isinstance(timm_model, nn.Module):
        raise UserError(
            f"load_table's first argument is the timm model to load into, not a {type(timm_model).__name__}. "
            "The source comes second."
        )
    target = get_pos_embed_table(timm_model)
    table = _read_table(_unwrap_features(source), grid, target.prefix_names)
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


def _unwrap_features(model: Any) -> Any:
    """Return the model inside any wrappers, among them the one that timm's `features_only=True` adds."""
    model = unwrap_model(model)
    if isinstance(model, FeatureGetterNet):
        return model.model
    return model


def _read_table(source: ModelLike | Tensor, grid: SizeLike | None, target_tokens: list[str]) -> PosEmbedTable:
    """Return a source's table. One under timm's or torchvision's key is read without building its model.

    Args:
        source: As for `load_table`, like `grid`.
        target_tokens: The tokens that have a row in the table that is being replaced.
    """
    if isinstance(source, ViT):
        return _table_from_vit(source)
    if isinstance(source, nn.Module):
        return get_pos_embed_table(source)

    path = None
    content: Any = source
    if isinstance(source, str | os.PathLike):
        path = _locate_torch_file(source)
        content = None if path is None else read_weights_file(path)
    if isinstance(content, Tensor):
        return _table_from_state({"pos_embed": content}, content, path or "The tensor", grid, target_tokens)

    assert not isinstance(source, Tensor)
    if (path is not None or isinstance(content, dict)) and not native.is_native_checkpoint(content):
        weight_sets = find_weight_sets(content)
        if not weight_sets or any(find_table(weights.state) is not None for weights in weight_sets):
            origin = path or STATE_DICT_NAME
            return _table_from_state(_default_state(weight_sets, origin), content, origin, grid, target_tokens)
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
        raise UserError(f"The source has no position embedding: {model.no_table_reason}.")
    prefix_tokens = prefix_row_names(model.adapter.prefix_tokens())[: model.num_prefix_rows]
    return PosEmbedTable(model.position(grid).detach(), grid or model.position.grid, prefix_tokens, model.spec.method)


def _table_from_state(
    state: StateDict, content: Any, origin: Path | str, grid: SizeLike | None, target_tokens: list[str]
) -> PosEmbedTable:
    """Return the table among a model's tensors.

    Args:
        state: The tensors, which may be the table alone.
        content: The whole file or object that holds them.
        origin: The file, or what messages call the object.
        grid: As for `_read_table`, like `target_tokens`.
    """
    rows = find_table(state)
    if rows is None:
        raise UserError(f"{origin} holds no position embedding (pos_embed).")
    has_table_shape = rows.ndim == 2 or (rows.ndim in (3, 4) and len(rows) == 1)
    if not has_table_shape or not rows.numel():
        raise UserError(
            f"{origin} has a table of shape {list(rows.shape)}, and not [rows, D], [1, rows, D] or [1, H, W, D]."
        )
    require_finite_weights({"pos_embed": rows}, origin)
    if rows.ndim == 4:
        grid = grid or rows.shape[1:3]
    rows = rows.detach().reshape(1, -1, rows.shape[-1])

    metadata = _read_table_metadata(origin)
    if metadata is not None:
        check_format(metadata, FORMAT, origin)
        return PosEmbedTable(rows, parse_size(metadata["grid"]), metadata["prefix"], metadata["method"])

    num_rows = rows.shape[1]
    prefix_tokens = _infer_prefix_tokens(prefix_row_names(state), target_tokens, num_rows, grid)
    table_grid, notes = infer_grid(num_rows - len(prefix_tokens), grid, origin, option="grid=(height, width)")
    for note in notes:
        logger.info(f"{origin}: {note}")
    return PosEmbedTable(rows, table_grid, prefix_tokens, guess_resize_method(state, content))


def _default_state(weight_sets: list[WeightSet], origin: object) -> StateDict:
    """Return the default set's tensors, without the prefixes that wrappers, DDP and compilation add."""
    if not weight_sets:
        return {}
    weights = default_weight_set(weight_sets, origin)
    if len(weight_sets) > 1:
        logger.info(
            f"Took the weights '{weights.name}'. For another set, give vitpe.load(file, weights=...) as the source."
        )
    return weights.state


def _read_table_metadata(path: Path | str) -> Any:
    """Return the metadata that `write_table` stored. None for anything but such a file."""
    if not isinstance(path, Path) or path.suffix != ".safetensors":
        return None
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(native.KEY, "null"))


def _infer_prefix_tokens(
    stored_tokens: list[str], target_tokens: list[str], num_rows: int, grid: SizeLike | None
) -> list[str]:
    """Return the tokens that have a row in the table, such that the other rows fill the grid, or else a square.

    The tokens that are stored with the table may or may not have rows. A table that comes alone may begin with the
    class token's row, or with the rows that the target's table has.
    """
    if stored_tokens:
        candidates = [stored_tokens, [], stored_tokens[:1]]
    else:
        candidates = [["cls_token 0"], [], target_tokens]
    fitting = []
    for tokens in candidates:
        num_patches = num_rows - len(tokens)
        grid_area = math.prod(parse_size(grid)) if grid else math.isqrt(max(num_patches, 1)) ** 2
        if num_patches == grid_area:
            fitting.append(tokens)
    if not stored_tokens and len({len(tokens) for tokens in fitting}) > 1:
        raise UserError(
            f"The source's {num_rows} rows make a square with or without some prefix rows. "
            "Give the grid with grid=(height, width)."
        )
    return fitting[0] if fitting else stored_tokens
