"""Resampling of a table on its grid, as one small matrix per axis.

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

_KERNELS: dict[str, dict[str, Any]] = {
    "timm": {"mode": "bicubic", "antialias": True},
    "bicubic": {"mode": "bicubic"},
    "dino": {"mode": "bicubic"},
    "torchvision": {"mode": "bicubic", "align_corners": True},
    "big_vision": {"mode": "bilinear", "align_corners": True},
    "bilinear_aa": {"mode": "bilinear", "antialias": True},
    "bilinear": {"mode": "bilinear"},
    "nearest": {"mode": "nearest-exact"},
}


def resize_table(
    table: Tensor, old_grid: Sequence[int], new_grid: Sequence[int], prefix: int = 0, method: str = "timm"
) -> Tensor:
    """Resample a position table from one grid to another.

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
    change = sum(abs(new - old) for old, new in zip(old_grid, new_grid, strict=True))
    # To branch on a size that varies would cost a compiled run a second graph.
    if statically_known_true(change == 0) if torch.compiler.is_compiling() else change == 0:
        return table
    if method == "crop" and any(new > old for old, new in zip(old_grid, new_grid, strict=True)):
        raise UserError(
            f"'crop' only makes a grid smaller, and {format_grid(new_grid)} does not fit inside "
            f"{format_grid(old_grid)}. Use an interpolating method, such as 'timm'."
        )
    cells = table[..., prefix:, :].reshape(*old_grid, table.shape[-1])
    for axis, new in enumerate(new_grid):
        cells = resample_axis(cells, axis, new, method, change)
    cells = cells.reshape(*table.shape[:-2], -1, table.shape[-1]).to(table.dtype)
    with _no_autocast(table):
        return torch.cat([table[..., :prefix, :], cells], dim=-2)


def resample_axis(cells: Tensor, axis: int, new: int, method: str, change: int = 1) -> Tensor:
    """Resample one axis of a tensor, in float32 at least. A `change` of 0 says that no axis changes."""
    old = cells.shape[axis]
    cells = cells.to(torch.promote_types(cells.dtype, torch.float32))
    if method == "crop":
        return cells.narrow(axis, (old - new) // 2, new)
    if not torch.compiler.is_dynamo_compiling() and torch.onnx.is_in_onnx_export():
        return _along(cells, axis, _constant_axis_matrix(int(old), int(new), method, cells.device))
    # In torch 2.9, is_exporting() is also true under torch.compile. The flag behind it is not.
    compiling = torch.compiler.is_compiling() and not torch.compiler._is_exporting_flag
    # torch.func cannot differentiate a custom operator.
    if compiling and not torch._C._are_functorch_transforms_active():
        return _opaque_resample(cells, axis, old, new, method, change, False)
    build: Any = _axis_matrix if torch.compiler.is_compiling() else _cached_axis_matrix
    return _along(cells, axis, build(old, new, method, cells.device))


def _along(cells: Tensor, axis: int, matrix: Tensor) -> Tensor:
    with _no_autocast(cells):
        # torch's older ONNX exporter writes a negative axis as it is.
        last = cells.ndim - 1
        return (cells.movedim(axis, last) @ matrix.to(cells.dtype).T).movedim(last, axis)


def check_method(method: str) -> None:
    if method in MODEL_METHODS:
        raise UserError(
            f"'{method}' changes more than the table, so only the commands take it. Use one of: {', '.join(METHODS)}."
        )
    if method not in (*METHODS, *UNLISTED_METHODS):
        raise UserError(f"Unknown method '{method}'.{did_you_mean(method, METHODS)} Methods: {', '.join(METHODS)}.")


def _axis_matrix(old: int, new: int, method: str, device: torch.device) -> Tensor:
    # The identity is square because antialiased bicubic is silently wrong on an image one pixel wide.
    if old == 1:
        return torch.ones(new, 1, dtype=torch.float32, device=device)
    # A copy to a GPU would wait for it. MPS lacks some of these kernels.
    identity = torch.eye(old, dtype=torch.float32, device="cpu" if device.type == "mps" else device)[None, None]
    if method != "dino":
        return F.interpolate(identity, (new, old), **_KERNELS[method])[0, 0].to(device)
    # Each column is an image, and is widened: CUDA ignores the factor for an image whose size stays the same.
    columns = F.interpolate(identity[0, ..., None], scale_factor=((new + 0.1) / old, 2.0), **_KERNELS[method])
    return columns[0, :, :, 0].T.to(device)


@lru_cache(maxsize=256)
def _cached_axis_matrix(old: int, new: int, method: str, device: torch.device) -> Tensor:
    # A tensor made during validation would otherwise be unusable in a later backward pass.
    with torch.inference_mode(False):
        return _axis_matrix(old, new, method, device)


def _constant_axis_matrix(old: int, new: int, method: str, device: torch.device) -> Tensor:
    """ONNX lacks some of the kernels. An exporter traces only its own thread, so another hands it plain numbers."""
    with ThreadPoolExecutor(1) as untraced:
        numbers = untraced.submit(lambda: _axis_matrix(old, new, method, torch.device("cpu")).tolist()).result()
    return torch.tensor(numbers, device=device)


@torch.library.custom_op("vitpe::resample_axis", mutates_args=())
def _opaque_resample(cells: Tensor, axis: int, old: int, new: int, method: str, change: int, back: bool) -> Tensor:
    """Traced through, each size would compile again, and autocast would lower the backward pass.

    The matrix is not cached, because a CUDA graph takes back all memory that is allocated while it runs.
    """
    if not change:
        return cells.clone(memory_format=torch.contiguous_format)
    matrix = _axis_matrix(old, new, method, cells.device)
    return _along(cells, axis, matrix.T if back else matrix).clone(memory_format=torch.contiguous_format)


@_opaque_resample.register_fake
def _shape_alone(cells: Tensor, axis: int, old: int, new: int, method: str, change: int, back: bool) -> Tensor:
    shape = list(cells.shape)
    shape[axis] = old if back else new
    return cells.new_empty(shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings, ctx.back = inputs[1:-1], inputs[-1]


_opaque_resample.register_autograd(
    lambda ctx, gradient: (_opaque_resample(gradient, *ctx.settings, not ctx.back), *[None] * 6),
    setup_context=_remember,
)


def _no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def _check_layout(table: Tensor, old_grid: Sequence[int], new_grid: Sequence[int], prefix: int) -> None:
    for grid in (old_grid, new_grid):
        if not isinstance(grid, (tuple, list)) or len(grid) not in (1, 2) or any(side < 1 for side in grid):
            raise UserError(f"A grid is (height, width) or (length,), with sides of 1 or more, not {grid!r}.")
    if len(old_grid) != len(new_grid):
        raise UserError(f"Grids {tuple(old_grid)} and {tuple(new_grid)} must have the same number of axes.")
    if not table.is_floating_point() or table.ndim < 2 or table.shape[:-2] not in ((), (1,)):
        raise UserError(f"A table is floating-point, [1, rows, D] or [rows, D], not {table.dtype} {list(table.shape)}.")
    cells = math.prod(old_grid)
    if prefix < 0 or table.shape[-2] != prefix + cells:
        raise UserError(
            f"The table has {table.shape[-2]} rows, but a {format_grid(old_grid)} grid with prefix={prefix} has "
            f"{prefix + cells}. Give the table's own grid, and its count of class and register rows as prefix."
        )
