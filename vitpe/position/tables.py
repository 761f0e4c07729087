"""Position tables on a grid. Each is a function of the grid: call it with one to get the rows for it."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.choices import Combine, TableInit
from vitpe.errors import UserError
from vitpe.position.resample import check_method, resample_axis, resize_table
from vitpe.position.sincos import sincos_axis

_DEFAULT_SCALE = {"normal": 0.02, "sincos": 0.5}


class PositionTable(nn.Module):
    """What the tables share: a grid, prefix rows, and resampling inside `forward`.

    Attributes:
        keeps_aspect: Stretch both axes to a grid's longer side, and take the top left corner, as some NaFlex models do.
    """

    keeps_aspect = False

    def __init__(self, grid: Sequence[int], dim: int, prefix: int, method: str, init: TableInit) -> None:
        super().__init__()
        check_method(method)
        if len(grid) != 2 or min(grid) < 1:
            raise UserError(f"A table's grid is (height, width), with sides of 1 or more, not {grid!r}.")
        if init not in _DEFAULT_SCALE:
            raise UserError(f"Unknown table initialisation '{init}'. Use normal or sincos.")
        self.grid = (grid[0], grid[1])
        self.dim = dim
        self.prefix = prefix
        self.method = method

    def forward(self, grid: Sequence[int] | None = None, method: str | None = None) -> Tensor:
        """`[1, prefix + H*W, dim]`, to be added to the tokens. By default, on the table's own grid."""
        grid, method = grid or self.grid, method or self.method
        # A square table needs no look at the grid, which would cost a compiled run a second graph.
        if not self.keeps_aspect or (self.grid[0] != self.grid[1] and tuple(grid) == self.grid):
            return resize_table(self.baked(), self.grid, grid, self.prefix, method)
        side: Any = torch.sym_max(grid[0], grid[1])
        square = resize_table(self.baked(), self.grid, (side, side), self.prefix, method)
        rows, columns = (torch.arange(count, device=square.device) for count in grid)
        corner = self.prefix + (rows[:, None] * side + columns).flatten()
        return torch.cat([square[:, : self.prefix], square[:, corner]], dim=1)

    def baked(self) -> Tensor:
        """The table on its own grid, laid out as timm's `pos_embed`."""
        raise NotImplementedError

    def regrid(self, grid: Sequence[int], method: str | None = None) -> Self:
        """Replace the parameters by resampled ones. An optimiser that holds the old ones does not follow."""
        if tuple(grid) != self.grid:
            resampled = self(grid, method).detach()
            self._store(resampled, grid, method or self.method)
            self.grid = (grid[0], grid[1])
        return self

    def _store(self, resampled: Tensor, grid: Sequence[int], method: str) -> None:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"grid={self.grid}, dim={self.dim}, prefix={self.prefix}, method={self.method!r}"


class LearnedTable1D(PositionTable):
    """The ViT paper's table: one free row per patch in raster order, resampled on the 2D grid.

    `scale` is the standard deviation for `init="normal"` (0.02 by default) or the amplitude for "sincos" (0.5).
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
            cells = _join(sincos_axis(grid[0], dim // 2), sincos_axis(grid[1], dim - dim // 2), "concat")
            weight = F.pad(cells, (0, 0, prefix, 0))
        else:
            weight = torch.randn(prefix + grid[0] * grid[1], dim)
        self.weight = _scaled(weight[None], init, scale)

    def baked(self) -> Tensor:
        return self.weight

    def _store(self, resampled: Tensor, grid: Sequence[int], method: str) -> None:
        self.weight = nn.Parameter(resampled)


class SinCosTable(PositionTable):
    """Fixed 2D sines and cosines of amplitude `scale`, resampled like a learned table. Prefix rows are zero."""

    weight: Tensor

    def __init__(
        self, grid: Sequence[int], dim: int, *, prefix: int = 0, method: str = "timm", scale: float | None = None
    ) -> None:
        super().__init__(grid, dim, prefix, method, "sincos")
        self.register_buffer("weight", LearnedTable1D(grid, dim, prefix=prefix, init="sincos", scale=scale).weight.data)

    def baked(self) -> Tensor:
        return self.weight

    def _store(self, resampled: Tensor, grid: Sequence[int], method: str) -> None:
        self.weight = resampled


class LearnedTable2D(PositionTable):
    """A row table and a column table: half-width and concatenated, or with `combine="sum"` full-width and added."""

    def __init__(
        self,
        grid: Sequence[int],
        dim: int,
        *,
        prefix: int = 0,
        method: str = "timm",
        init: TableInit = "normal",
        scale: float | None = None,
        combine: Combine = "concat",
    ) -> None:
        super().__init__(grid, dim, prefix, method, init)
        if combine not in ("concat", "sum"):
            raise UserError(f"Unknown way to combine the tables, '{combine}'. Use concat or sum.")
        self.combine = combine
        first, second = dim // 2, dim - dim // 2
        if init == "sincos":
            rows, columns = sincos_axis(grid[0], first), sincos_axis(grid[1], second)
            if combine == "sum":
                rows, columns = F.pad(rows, (0, second)), F.pad(columns, (first, 0))
            prefix_rows = torch.zeros(prefix, dim)
        else:
            rows = torch.randn(grid[0], dim if combine == "sum" else first)
            columns = torch.randn(grid[1], dim if combine == "sum" else second)
            prefix_rows = torch.randn(prefix, dim)
        self.rows = _scaled(rows, init, scale)
        self.columns = _scaled(columns, init, scale)
        self.prefix_rows = _scaled(prefix_rows, init, scale) if prefix else None

    def baked(self) -> Tensor:
        cells = _join(self.rows, self.columns, self.combine)
        return (cells if self.prefix_rows is None else torch.cat([self.prefix_rows, cells]))[None]

    def _store(self, resampled: Tensor, grid: Sequence[int], method: str) -> None:
        # Every kernel's weights sum to one, so resampling the two factors equals resampling the baked table.
        self.rows, self.columns = (
            nn.Parameter(resample_axis(factor.detach(), 0, side, method).to(factor.dtype).contiguous().clone())
            for factor, side in zip((self.rows, self.columns), grid, strict=True)
        )


def _join(rows: Tensor, columns: Tensor, combine: Combine) -> Tensor:
    by_row = rows[:, None].expand(-1, columns.shape[0], -1).flatten(0, 1)
    by_column = columns.repeat(rows.shape[0], 1)
    return by_row + by_column if combine == "sum" else torch.cat([by_row, by_column], dim=1)


def _scaled(values: Tensor, init: TableInit, scale: float | None) -> nn.Parameter:
    return nn.Parameter(values * (_DEFAULT_SCALE[init] if scale is None else scale))
