"""The `resolution` section of a config: training at several sizes."""

import math
from dataclasses import dataclass
from typing import Literal

from vitpe.errors import UserError, require_range
from vitpe.sizes import Size, parse_size, patch_grid


@dataclass
class ResolutionConfig:
    """The sizes at which a run trains. The table stays on the grid of `size`, and is resampled for the others.

    Args:
        sizes: The training sizes, each 224 or HEIGHTxWIDTH. Unset, and with no range: `size` alone.
        shares: Each size's share of the steps. Unset: equal.
        range: In place of sizes, the smallest and largest side. Every multiple of the patch between them is used.
        aspect: With a range, the most that one side may be times the other.
        order: random draws a size for each step. progressive takes them in turn, as listed or from small to large.
        batch_follows: Keep the pixels per batch constant. data.batch_size is then the batch at `size`.
        val_sizes: Validate at these sizes as well as at `size`.
    """

    sizes: list[int | str] | None = None
    shares: list[float] | None = None
    range: tuple[int, int] | None = None
    aspect: float = 1.0
    order: Literal["random", "progressive"] = "random"
    batch_follows: bool = False
    val_sizes: list[int | str] | None = None

    def __post_init__(self) -> None:
        for size in (*(self.sizes or ()), *(self.val_sizes or ()), *(self.range or ())):
            parse_size(size)
        require_range("resolution.aspect", self.aspect, 1, 16)
        if self.sizes and self.range:
            raise UserError("resolution.sizes and resolution.range are both set. Set one of them to null.")
        if self.aspect != 1 and not self.range:
            raise UserError("resolution.aspect applies to a range. In resolution.sizes, write rectangles as 24x32.")
        if self.shares and (
            len(self.shares) != len(self.sizes or ()) or not all(0 < x < math.inf for x in self.shares)
        ):
            raise UserError("resolution.shares needs one number above 0 for each of resolution.sizes.")

    def training_sizes(self, own: Size, patch: Size) -> list[tuple[Size, float]]:
        """Each size with its share of the steps. The shares sum to one."""
        if self.range:
            weighted = self._in_range(*self.range, patch)
        else:
            sizes = [parse_size(size) for size in self.sizes or ()] or [own]
            weighted = list(zip(sizes, self.shares or [1.0] * len(sizes), strict=True))
        for size, _ in weighted:
            patch_grid(size, patch)
        total = sum(weight for _, weight in weighted)
        return [(size, weight / total) for size, weight in weighted]

    def validation_sizes(self, own: Size) -> list[Size]:
        return list(dict.fromkeys([own, *(parse_size(size) for size in self.val_sizes or ())]))

    def _in_range(self, low: int, high: int, patch: Size) -> list[tuple[Size, float]]:
        patch_grid((max(high // patch[0], 1) * patch[0], max(high // patch[1], 1) * patch[1]), patch)
        heights, widths = (range(math.ceil(low / step) * step, high + 1, step) for step in patch)
        weighted = []
        for height in heights:
            # Every height is as likely as any other, however many widths it allows.
            allowed = [width for width in widths if max(height / width, width / height) <= self.aspect]
            weighted += [((height, width), 1 / len(allowed)) for width in allowed]
        if not weighted:
            raise UserError(f"resolution.range, {low} to {high}, holds no multiple of the patch. Give [least, most].")
        return sorted(weighted, key=lambda entry: math.prod(entry[0]))
