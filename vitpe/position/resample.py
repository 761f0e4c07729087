"""Resampling of a position embedding on its grid, by one small matrix per axis.

Unlike bicubic `F.interpolate`, a matrix product has a deterministic backward pass on CUDA.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from vitpe.choices import METHODS, MODEL_METHODS, UNLISTED_METHODS
from vitpe.errors import UserError, did_you_mean
from vitpe.sizes import format_grid

# The arguments of `F.interpolate` for each method but "crop".
_INTERPOLATE_ARGS: dict[str, dict[str, Any]] = {
    "timm": {"mode": "bicubic", "antialias": True},
    "bicubic": {"mode": "bicubic"},
    "dino": {"mode": "bicubic"},
    "torchvision": {"mode": "bicubic", "align_corners": True},
    "big_vision": {"mode": "bilinear", "align_corners": True},
    "bilinear_aa": {"mode": "bilinear", "antialias": True},
    "bilinear": {"mode": "bilinear"},
    "nearest": {"mode": "nearest-exact"},
}
# DINO's code adds this to the new size when it computes the scale factor.
_DINO_OFFSET = 0.1


def resize_table(
    table: Tensor, old_grid: Sequence[int], new_grid: Sequence[int], prefix: int = 0, method: str = "timm"
) -> Tensor:
    """Resample a position embedding from one grid to another.

    Args:
        table: `[1, prefix + H*W, D]` or `[prefix + H*W, D]`, with the grid's rows in raster order.
        old_grid: The table's grid, `(H, W)`, or `(length,)` for a sequence.
        new_grid: The grid wanted, with as many axes.
        prefix: How many leading rows belong to class or register tokens. They are copied unchanged.
        method: One of `METHODS`.

    Returns:
        A table of the same rank, dtype and device, through which gradients flow. On the same grid, `table` itself.
    """
    check_method(method)
    _check_layout(table, old_grid, new_grid, prefix)
    grid_change = sum(abs(new - old) for old, new in zip(old_grid, new_grid, strict=True))
    if _is_known_zero(grid_change):
        return table
    if method == "crop" and not can_crop(old_grid, new_grid):
        raise UserError(
            f"'crop' only makes a grid smaller, and {format_grid(new_grid)} does not fit inside "
            f"{format_grid(old_grid)}. Use an interpolating method, such as 'timm'."
        )
    cells = table[..., prefix:, :].reshape(*old_grid, table.shape[-1])
    for axis, new_size in enumerate(new_grid):
        cells = resample_axis(cells, axis, new_size, method, grid_change)
    cells = cells.reshape(*table.shape[:-2], -1, table.shape[-1]).to(table.dtype)
    with _no_autocast(table):
        return torch.cat([table[..., :prefix, :], cells], dim=-2)


def resample_axis(cells: Tensor, axis: int, new_size: int, method: str, grid_change: int = 1) -> Tensor:
    """Resample one axis of a tensor, in float32 or better.

    Args:
        cells: A tensor of any rank.
        axis: The axis to resample.
        new_size: Its new length.
        method: A resampling convention.
        grid_change: 0 if no axis of the grid changes. A compiled graph then copies `cells`, without a branch.
    """
    old_size = cells.shape[axis]
    cells = cells.to(torch.promote_types(cells.dtype, torch.float32))
    if method == "crop":
        return cells.narrow(axis, (old_size - new_size) // 2, new_size)

    if not torch.compiler.is_dynamo_compiling() and torch.onnx.is_in_onnx_export():
        matrix = _untraced_resampling_matrix(int(old_size), int(new_size), method, cells.device)
    elif not torch.compiler.is_compiling():
        matrix = _cached_resampling_matrix(old_size, new_size, method, cells.device)
    elif _can_use_custom_op():
        return _resample_op(cells, axis, old_size, new_size, method, grid_change, transpose=False)
    else:
        matrix = _resampling_matrix(old_size, new_size, method, cells.device)
    return _apply_matrix(cells, axis, matrix)


def can_crop(old_grid: Sequence[int], new_grid: Sequence[int]) -> bool:
    """Return whether `new_grid` fits inside `old_grid`."""
    return all(new <= old for old, new in zip(old_grid, new_grid, strict=True))


def check_method(method: str) -> None:
    """Refuse a method that is unknown, or that changes more of a model than its table."""
    if method in MODEL_METHODS:
        raise UserError(
            f"'{method}' changes more than the table, so only the commands take it. Use one of: {', '.join(METHODS)}."
        )
    if method not in (*METHODS, *UNLISTED_METHODS):
        raise UserError(f"Unknown method '{method}'.{did_you_mean(method, METHODS)} Methods: {', '.join(METHODS)}.")


def _check_layout(table: Tensor, old_grid: Sequence[int], new_grid: Sequence[int], prefix: int) -> None:
    for grid in (old_grid, new_grid):
        if not isinstance(grid, (tuple, list)) or len(grid) not in (1, 2) or any(side < 1 for side in grid):
            raise UserError(f"A grid is (height, width) or (length,), with sides of 1 or more, not {grid!r}.")
    if len(old_grid) != len(new_grid):
        raise UserError(f"Grids {tuple(old_grid)} and {tuple(new_grid)} must have the same number of axes.")
    if not table.is_floating_point() or table.ndim < 2 or table.shape[:-2] not in ((), (1,)):
        raise UserError(f"A table is floating-point, [1, rows, D] or [rows, D], not {table.dtype} {list(table.shape)}.")
    expected_rows = prefix + math.prod(old_grid)
    if prefix < 0 or table.shape[-2] != expected_rows:
        raise UserError(
            f"The table has {table.shape[-2]} rows, but a {format_grid(old_grid)} grid with prefix={prefix} has "
            f"{expected_rows}. Give the table's own grid, and its count of class and register rows as prefix."
        )


def _is_known_zero(value: int) -> bool:
    """Test for zero without a guard on a dynamic size, which would cost a compiled run a second graph."""
    if torch.compiler.is_compiling():
        return statically_known_true(value == 0)
    return value == 0


def _no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    if tensor.is_meta:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def _apply_matrix(cells: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Multiply one axis of `cells` by a `[new_size, old_size]` matrix."""
    with _no_autocast(cells):
        # Not -1, because torch's older ONNX exporter writes a negative axis as it is.
        last_axis = cells.ndim - 1
        return (cells.movedim(axis, last_axis) @ matrix.to(cells.dtype).T).movedim(last_axis, axis)


def _resampling_matrix(old_size: int, new_size: int, method: str, device: torch.device) -> Tensor:
    """Return the `[new_size, old_size]` matrix of a method, found by interpolating an identity matrix."""
    # Antialiased bicubic is silently wrong on an image one pixel wide. So the identity is interpolated as one square
    # image, and a 1x1 identity not at all.
    if old_size == 1:
        return torch.ones(new_size, 1, dtype=torch.float32, device=device)
    # It is made on the device, because a copy to a GPU would wait for it. MPS lacks some of the kernels.
    identity_device = "cpu" if device.type == "mps" else device
    identity = torch.eye(old_size, dtype=torch.float32, device=identity_device)[None, None]
    if method != "dino":
        return F.interpolate(identity, (new_size, old_size), **_INTERPOLATE_ARGS[method])[0, 0].to(device)

    # Each column is an image, and is widened too: CUDA ignores the scale factor for an image whose size stays the same.
    scale_factor = ((new_size + _DINO_OFFSET) / old_size, 2.0)
    columns = F.interpolate(identity[0, ..., None], scale_factor=scale_factor, **_INTERPOLATE_ARGS[method])
    return columns[0, :, :, 0].T.to(device)


@lru_cache(maxsize=256)
def _cached_resampling_matrix(old_size: int, new_size: int, method: str, device: torch.device) -> Tensor:
    # A matrix that is cached during validation would otherwise be unusable in a later backward pass.
    with torch.inference_mode(False):
        return _resampling_matrix(old_size, new_size, method, device)


def _untraced_resampling_matrix(old_size: int, new_size: int, method: str, device: torch.device) -> Tensor:
    """Return the matrix as a constant for an ONNX export, since ONNX lacks some of the interpolation kernels."""

    def compute_values() -> list[list[float]]:
        return _resampling_matrix(old_size, new_size, method, torch.device("cpu")).tolist()

    # An exporter traces only its own thread, so another thread hands it plain numbers.
    with ThreadPoolExecutor(1) as executor:
        values = executor.submit(compute_values).result()
    return torch.tensor(values, device=device)


def _can_use_custom_op() -> bool:
    """Return whether the graph being traced may hold `_resample_op`: under torch.compile, but not in an export."""
    # In torch 2.9, is_exporting() is also true under torch.compile. The flag behind it is not.
    if torch.compiler._is_exporting_flag:
        return False
    # torch.func cannot differentiate a custom operator.
    return not torch._C._are_functorch_transforms_active()


@torch.library.custom_op("vitpe::resample_axis", mutates_args=())
def _resample_op(
    cells: Tensor, axis: int, old_size: int, new_size: int, method: str, grid_change: int, transpose: bool
) -> Tensor:
    """Resample one axis, as an operator that torch.compile does not trace into. `transpose` gives the backward pass.

    If it were traced, each size would compile again, and autocast would lower the precision of the backward pass.
    The matrix is not cached, because a CUDA graph takes back all memory that is allocated while it runs.
    """
    if not grid_change:
        return cells.clone(memory_format=torch.contiguous_format)
    matrix = _resampling_matrix(old_size, new_size, method, cells.device)
    if transpose:
        matrix = matrix.T
    return _apply_matrix(cells, axis, matrix).clone(memory_format=torch.contiguous_format)


@_resample_op.register_fake
def _resample_op_fake(
    cells: Tensor, axis: int, old_size: int, new_size: int, method: str, grid_change: int, transpose: bool
) -> Tensor:
    shape = list(cells.shape)
    shape[axis] = old_size if transpose else new_size
    return cells.new_empty(shape)


def _resample_op_setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.resample_args = inputs[1:-1]
    ctx.transpose = inputs[-1]


def _resample_op_backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    grad_cells = _resample_op(grad_output, *ctx.resample_args, not ctx.transpose)
    return grad_cells, None, None, None, None, None, None


_resample_op.register_autograd(_resample_op_backward, setup_context=_resample_op_setup_context)
