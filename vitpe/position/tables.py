"""Position embeddings on a grid of patches. Each is a function of the grid: call it with one to get the rows for it."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.choices import CombineMode, TableInit
from vitpe.errors import UserError
from vitpe.position.resample import check_method, resample_axis, resize_table

# A new table's standard deviation ("normal") or amplitude ("sincos").
DEFAULT_INIT_SCALE = {"normal": 0.02, "sincos": 0.5}
# A patch grid is tens of cells long. At the Transformer paper's 10,000, most channels would be constant across it.
_SINCOS_TEMPERATURE = 30.0


class PositionTable(nn.Module):
    """Base class of the tables, which resamples them inside `forward`. A subclass gives `baked` and `_store`.

    Args:
        grid: The `(height, width)` in patches at which the table is stored.
        dim: The embedding dimension.
        prefix: The number of leading rows, for class and register tokens, that are never resampled.
        method: The resampling convention that is used unless a call names another.
        init: "normal" for random values, or "sincos" for sines and cosines.

    Attributes:
        keeps_aspect: Stretch both axes to a grid's longer side, and take the top left corner, as some NaFlex models do.
    """

    keeps_aspect = False

    def __init__(self, grid: Sequence[int], dim: int, prefix: int, method: str, init: TableInit) -> None:
        super().__init__()
        check_method(method)
        if len(grid) != 2 or min(grid) < 1:
            raise UserError(f"A table's grid is (height, width), with sides of 1 or more, not {grid!r}.")
        if init not in DEFAULT_INIT_SCALE:
            raise UserError(f"Unknown table initialisation '{init}'. Use normal or sincos.")
        self.grid = (grid[0], grid[1])
        self.dim = dim
        self.prefix = prefix
        self.method = method

    def forward(self, grid: Sequence[int] | None = None, method: str | None = None) -> Tensor:
        """Return the `[1, prefix + H*W, dim]` rows to add to the tokens of `grid`, by default the stored grid."""
        grid = grid or self.grid
        method = method or self.method
        is_square = self.grid[0] == self.grid[1]
        # A square table skips the comparison of the grids, which would cost a compiled run a second graph.
        if self.keeps_aspect and (is_square or tuple(grid) != self.grid):
            return self._resize_keeping_aspect(grid, method)
        return resize_table(self.baked(), self.grid, grid, self.prefix, method)

    def _resize_keeping_aspect(self, grid: Sequence[int], method: str) -> Tensor:
        side: Any = torch.sym_max(grid[0], grid[1])
        square = resize_table(self.baked(), self.grid, (side, side), self.prefix, method)
        rows = torch.arange(grid[0], device=square.device)
        columns = torch.arange(grid[1], device=square.device)
        corner_indices = self.prefix + (rows[:, None] * side + columns).flatten()
        return torch.cat([square[:, : self.prefix], square[:, corner_indices]], dim=1)

    def baked(self) -> Tensor:
        """Return the whole table on its stored grid, laid out as timm's `pos_embed`."""
        raise NotImplementedError

    def regrid(self, grid: Sequence[int], method: str | None = None) -> Self:
        """Resample the stored table to `grid`, in place.

        The parameters are replaced, so an optimiser that holds the old ones does not train the new ones.
        """
        if tuple(grid) != self.grid:
            resampled = self(grid, method).detach()
            self._store(resampled, grid, method or self.method)
            self.grid = (grid[0], grid[1])
        return self

    def _store(self, resampled: Tensor, grid: Sequence[int], method: str) -> None:
        """Replace the weights so that `baked` gives `resampled`, which is the table resampled to `grid` by `method`."""
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"grid={self.grid}, dim={self.dim}, prefix={self.prefix}, method={self.method!r}"


class LearnedTable1D(PositionTable):
    """The ViT paper's table: one free row per patch in raster order, resampled on the 2D grid.

    It takes `PositionTable`'s arguments too.

    Args:
        scale: The standard deviation for `init="normal"` (0.02 by default), or the amplitude for "sincos" (0.5).
    """

    def __init__(
        self,
        grid: Sequence[int],
        dim: int,
        *,
        prefix: int = 0,
        method: str = "timm",
        init: TableInit = "normal",
        scale: float | None = None,
    ) -> None:
        super().__init__(grid, dim, prefix, method, init)
        if init == "sincos":
            weight = _sincos_table(grid, dim, prefix)
        else:
            weight = torch.randn(1, prefix + grid[0] * grid[1], dim)
        self.weight = nn.Parameter(weight * _init_scale(init, scale))

    def baked(self) -> Tensor:
        """Return the parameter itself."""
        return self.weight

    def _store(self, resampled: Tensor, grid: Sequence[int], method: str) -> None:
        self.weight = nn.Parameter(resampled)


class LearnedTable2D(PositionTable):
    """A table that is factorised into one embedding for each row of the grid and one for each column.

    It takes `PositionTable`'s arguments too.

    Args:
        scale: As for `LearnedTable1D`.
        combine: "concat" concatenates two half-width embeddings, and "sum" adds two full-width ones.
    """

    def __init__(
        self,
        grid: Sequence[int],
        dim: int,
        *,
        prefix: int = 0,
        method: str = "timm",
        init: TableInit = "normal",
        scale: float | None = None,
        combine: CombineMode = "concat",
    ) -> None:
        super().__init__(grid, dim, prefix, method, init)
        if combine not in ("concat", "sum"):
            raise UserError(f"Unknown way to combine the tables, '{combine}'. Use concat or sum.")
        self.combine = combine
        row_dim = dim // 2
        column_dim = dim - row_dim
        if init == "sincos":
            rows = _sincos_axis(grid[0], row_dim)
            columns = _sincos_axis(grid[1], column_dim)
            if combine == "sum":
                rows = F.pad(rows, (0, column_dim))
                columns = F.pad(columns, (row_dim, 0))
            prefix_rows = torch.zeros(prefix, dim)
        else:
            rows = torch.randn(grid[0], dim if combine == "sum" else row_dim)
            columns = torch.randn(grid[1], dim if combine == "sum" else column_dim)
            prefix_rows = torch.randn(prefix, dim)
        scale = _init_scale(init, scale)
        self.rows = nn.Parameter(rows * scale)
        self.columns = nn.Parameter(columns * scale)
        self.prefix_rows = nn.Parameter(prefix_rows * scale) if prefix else None

    def baked(self) -> Tensor:
        """Combine the two factors into one row per patch, after the prefix rows."""
        table = _combine_factors(self.rows, self.columns, self.combine)
        if self.prefix_rows is not None:
            table = torch.cat([self.prefix_rows, table])
        return table[None]

    def _store(self, resampled: Tensor, grid: Sequence[int], method: str) -> None:
        # Every method's weights sum to one, so resampling the two factors equals resampling the baked table.
        self.rows = _resample_factor(self.rows, grid[0], method)
        self.columns = _resample_factor(self.columns, grid[1], method)


class SinCosTable(PositionTable):
    """Fixed 2D sines and cosines of amplitude `scale`, resampled like a learned table. Prefix rows are zero."""

    weight: Tensor

    def __init__(
        self, grid: Sequence[int], dim: int, *, prefix: int = 0, method: str = "timm", scale: float | None = None
    ) -> None:
        super().__init__(grid, dim, prefix, method, init="sincos")
        self.register_buffer("weight", _sincos_table(grid, dim, prefix) * _init_scale("sincos", scale))

    def baked(self) -> Tensor:
        """Return the buffer itself."""
        return self.weight

    def _store(self, resampled: Tensor, grid: Sequence[int], method: str) -> None:
        self.weight = resampled


def _init_scale(init: TableInit, scale: float | None) -> float:
    return DEFAULT_INIT_SCALE[init] if scale is None else scale


def _sincos_table(grid: Sequence[int], dim: int, prefix: int) -> Tensor:
    """Return `[1, prefix + H*W, dim]`: half of the channels encode the row, and half the column."""
    rows = _sincos_axis(grid[0], dim // 2)
    columns = _sincos_axis(grid[1], dim - dim // 2)
    cells = _combine_factors(rows, columns, "concat")
    return F.pad(cells, (0, 0, prefix, 0))[None]


def _sincos_axis(length: int, dim: int) -> Tensor:
    """Return `[length, dim]` sines, then cosines, at frequencies that fall geometrically from one radian a cell."""
    num_bands = (dim + 1) // 2
    frequencies = _SINCOS_TEMPERATURE ** -(torch.arange(num_bands) / num_bands)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim]


def _combine_factors(rows: Tensor, columns: Tensor, combine: CombineMode) -> Tensor:
    """Combine `[H, D]` row embeddings and `[W, D]` column embeddings into `H*W` rows in raster order."""
    by_row = rows[:, None].expand(-1, columns.shape[0], -1).flatten(0, 1)
    by_column = columns.repeat(rows.shape[0], 1)
    if combine == "sum":
        return by_row + by_column
    return torch.cat([by_row, by_column], dim=1)


def _resample_factor(factor: Tensor, length: int, method: str) -> nn.Parameter:
    resampled = resample_axis(factor.detach(), 0, length, method)
    return nn.Parameter(resampled.to(factor.dtype).contiguous().clone())
