"""Parsing and formatting image sizes, and computing their patch grids. A size is `(height, width)`."""

import math
import re
from collections.abc import Iterable, Sequence

from vitpe.errors import UserError

Size = tuple[int, int]
SizeLike = int | str | Sequence[int]

MAX_PATCHES = 65_536
MAX_PIXELS = 150_000_000
# One or two positive numbers of up to nine digits, joined by an x or a multiplication sign.
_SIZE_PATTERN = re.compile(r"\s*(?P<height>[1-9]\d{0,8})\s*(?:[xX\u00d7]\s*(?P<width>[1-9]\d{0,8})\s*)?")


def parse_size(value: SizeLike) -> Size:
    """Parse `224`, `"224"`, `"HEIGHTxWIDTH"` or a pair into `(height, width)`."""
    text = str(value) if isinstance(value, int | str) else format_grid(value)
    match = _SIZE_PATTERN.fullmatch(text)
    if match is None:
        raise UserError(f"'{text}' is not a size. Write one number, such as 224, or HEIGHTxWIDTH, such as 224x320.")
    return int(match["height"]), int(match["width"] or match["height"])


def format_size(size: Sequence[int]) -> str:
    """Format a size as "224" if it is square, and otherwise as "224x320"."""
    return str(size[0]) if size[0] == size[1] else format_grid(size)


def format_grid(grid: Sequence[int]) -> str:
    """Format a grid with every axis written out, as in "14x14"."""
    return "x".join(str(side) for side in grid)


def as_timm_arg(size: Size) -> int | list[int]:
    """Convert a size to an int or a list, which timm accepts and which JSON and YAML give back unchanged."""
    return size[0] if size[0] == size[1] else list(size)


def image_size(grid: Size, patch: Size) -> Size:
    """Return the size in pixels of a grid of patches."""
    return grid[0] * patch[0], grid[1] * patch[1]


def patch_grid(size: Size, patch: Size) -> Size:
    """Return the number of rows and columns of patches in an image.

    Raises:
        UserError: If the size is not a multiple of the patch size, or is past the limit of patches or pixels.
    """
    if size[0] % patch[0] or size[1] % patch[1]:
        raise UserError(
            f"Size {format_size(size)} is not a multiple of the patch size, {format_size(patch)}. "
            f"Use {_format_nearest_multiples(size, patch)}."
        )
    rows = size[0] // patch[0]
    columns = size[1] // patch[1]
    if rows * columns > MAX_PATCHES:
        raise UserError(
            f"Size {format_size(size)} gives {rows * columns:,} patches, and the limit is {MAX_PATCHES:,}. "
            "Use a smaller size or a larger patch."
        )
    check_pixel_limit(size)
    return rows, columns


def check_pixel_limit(size: Size) -> None:
    """Raise a UserError if an image of this size has more than `MAX_PIXELS` pixels."""
    if size[0] * size[1] > MAX_PIXELS:
        raise UserError(f"Size {format_size(size)} is past the limit of {MAX_PIXELS:,} pixels. Use a smaller one.")


def scaled_sizes(size: Size, patch: Size, factors: Sequence[float]) -> list[Size]:
    """Scale a size by each factor, and return the distinct results in the factors' order.

    Args:
        size: The size to scale.
        patch: The patch size. Each side is rounded to a multiple of it, and is at least one patch.
        factors: The scale factors.
    """
    sizes = [
        (_round_to_multiple(size[0] * factor, patch[0]), _round_to_multiple(size[1] * factor, patch[1]))
        for factor in factors
    ]
    return list(dict.fromkeys(sizes))


def sort_by_area(sizes: Iterable[Size]) -> list[Size]:
    """Return the distinct sizes, smallest first."""
    return sorted(set(sizes), key=lambda size: (size[0] * size[1], size))


def _round_to_multiple(length: float, step: int) -> int:
    """Round to the nearest positive multiple of `step`. Halves round up, unlike with `round`."""
    return max(int(length / step + 0.5), 1) * step


def _format_nearest_multiples(size: Size, patch: Size) -> str:
    """Format the multiples of the patch size just below and above a size, as in "28 or 32"."""
    below = [max(side // step, 1) * step for side, step in zip(size, patch, strict=True)]
    above = [math.ceil(side / step) * step for side, step in zip(size, patch, strict=True)]
    if below == above:
        return format_size(below)
    return f"{format_size(below)} or {format_size(above)}"
