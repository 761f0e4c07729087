"""The grid of a position table from a file that stores only its rows."""

import math
from typing import Any

from vitpe.errors import UserError
from vitpe.sizes import Size, format_grid, parse_size


def grid_with(cells: int, size: Size | None, stride: Size) -> Size | None:
    """The grid of `size`, if that has so many cells."""
    grid = size and (size[0] // stride[0], size[1] // stride[1])
    return grid if grid and math.prod(grid) == cells else None


def table_grid(cells: int, stated: Any, origin: object, option: str) -> tuple[Size, list[str]]:
    """The grid of a table from a file that does not store one, and a note if it had to be assumed."""
    if stated is not None:
        grid = parse_size(stated)
        if grid[0] * grid[1] != cells:
            raise UserError(f"{origin} has {cells} rows for patches, which is not a {format_grid(grid)} grid.")
        return grid, []
    side = math.isqrt(max(cells, 1))
    if side * side != cells:
        raise UserError(
            f"{origin} has {cells} rows for patches and does not say on what grid. Give the grid with {option}."
        )
    return (side, side), [f"It does not store its grid, so the table is read as a square, {side}x{side}."]
