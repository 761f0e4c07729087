"""Image sizes as users write them, and the patch grids that they give."""

import re
from collections.abc import Iterable, Sequence

from vitpe.errors import UserError

Size = tuple[int, int]
SizeLike = int | str | Sequence[int]

MAX_TOKENS, MAX_PIXELS = 65_536, 150_000_000


def parse_size(value: SizeLike) -> Size:
    """Read `224`, `"224"`, `"HEIGHTxWIDTH"` or a pair."""
    text = str(value) if isinstance(value, int | str) else "x".join(str(side) for side in value)
    match = re.fullmatch(r"\s*([1-9]\d{0,8})\s*(?:[xX\u00d7]\s*([1-9]\d{0,8})\s*)?", text)
    if match is None:
        raise UserError(f"'{text}' is not a size. Write one number, such as 224, or HEIGHTxWIDTH, such as 224x320.")
    return int(match[1]), int(match[2] or match[1])


def format_size(size: Sequence[int]) -> str:
    return str(size[0]) if size[0] == size[1] else format_grid(size)


def format_grid(grid: Sequence[int]) -> str:
    return "x".join(str(side) for side in grid)


def as_timm_arg(size: Size) -> int | list[int]:
    """A plain value that timm takes, and that JSON and YAML give back unchanged."""
    return size[0] if size[0] == size[1] else list(size)


def patch_grid(size: Size, patch: Size) -> Size:
    """The rows and columns of patches in an image, which must hold a whole number of them."""
    if size[0] % patch[0] or size[1] % patch[1]:
        below = [max(side // step, 1) * step for side, step in zip(size, patch, strict=True)]
        above = [-(-side // step) * step for side, step in zip(size, patch, strict=True)]
        nearest = " or ".join(dict.fromkeys([format_size(below), format_size(above)]))
        raise UserError(
            f"Size {format_size(size)} is not a multiple of the patch size, {format_size(patch)}. Use {nearest}."
        )
    grid = size[0] // patch[0], size[1] // patch[1]
    if grid[0] * grid[1] > MAX_TOKENS:
        raise UserError(
            f"Size {format_size(size)} gives {grid[0] * grid[1]:,} patches, and the limit is {MAX_TOKENS:,}. "
            "Use a smaller size or a larger patch."
        )
    check_pixels(size)
    return grid


def check_pixels(size: Size) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise UserError(f"Size {format_size(size)} is past the limit of {MAX_PIXELS:,} pixels. Use a smaller one.")


def scaled_sizes(size: Size, patch: Size, factors: Sequence[float]) -> list[Size]:
    """`size` times each factor, moved to the nearest multiple of the patch, without repeats."""

    def snap(axis: int, factor: float) -> int:
        return max(int(size[axis] * factor / patch[axis] + 0.5), 1) * patch[axis]

    return list(dict.fromkeys((snap(0, factor), snap(1, factor)) for factor in factors))


def by_area(sizes: Iterable[Size]) -> list[Size]:
    """Each size once, smallest first."""
    return sorted(set(sizes), key=lambda size: (size[0] * size[1], size))
