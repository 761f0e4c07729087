"""The `resolution` section of a config: training at several sizes."""

import math
from dataclasses import dataclass

from vitpe.choices import Order
from vitpe.errors import UserError, require_range
from vitpe.sizes import Size, parse_size, patch_grid, scaled_sizes


@dataclass
class ResolutionConfig:
    """The sizes at which a run trains. The table stays on the grid of `size`, and is resampled for the others.

    Args:
        grow_from: Start at this share of `size`, and grow to it a patch at a time, with as many pixels at each size.
        sizes: In place of that, the training sizes, each 224 or HEIGHTxWIDTH.
        shares: Each size's share of the steps. Unset: equal.
        range: In place of sizes, the smallest and largest side. Every multiple of the patch between them is used.
        aspect: With a range, the most that one side may be times the other.
        order: For sizes or a range, even mixes them so that any few steps have about their shares, and random draws
            one each step. progressive takes them as listed, or smallest first.
        batch_follows: Keep the pixels per batch constant. data.batch_size is then the batch at `size`.
        max_patches: Train on at most this many of an image's patches, so that a large size costs as a small one does.
        val_sizes: Validate at these sizes as well as at `size`.
    """

    grow_from: float = 1.0
    sizes: list[int | str] | None = None
    shares: list[float] | None = None
    range: tuple[int, int] | None = None
    aspect: float = 1.0
    # In a short run, even scores about a point above random.
    order: Order = "even"
    batch_follows: bool = False
    max_patches: int | None = None
    val_sizes: list[int | str] | None = None

    def __post_init__(self) -> None:
        for size in (*(self.sizes or ()), *(self.val_sizes or ()), *(self.range or ())):
            parse_size(size)
        require_range("resolution.grow_from", self.grow_from, 0.01, 1)
        require_range("resolution.aspect", self.aspect, 1, 16)
        require_range("resolution.max_patches", self.max_patches, 1)
        if self.sizes and self.range:
            raise UserError("resolution.sizes and resolution.range are both set. Set one of them to null.")
        if self.aspect != 1 and not self.range:
            raise UserError("resolution.aspect applies to a range. In resolution.sizes, write rectangles as 24x32.")
        if self.shares and (
            len(self.shares) != len(self.sizes or ()) or not all(0 < x < math.inf for x in self.shares)
        ):
            raise UserError("resolution.shares needs one number above 0 for each of resolution.sizes.")

    @property
    def order_in_force(self) -> Order:
        return self.order if self.sizes or self.range else "progressive"

    def training_sizes(self, own: Size, patch: Size) -> list[tuple[Size, float]]:
        """Each size with its share of the steps. The shares sum to one."""
        if self.range:
            weighted = self._in_range(*self.range, patch)
        elif self.sizes:
            weighted = list(zip(map(parse_size, self.sizes), self.shares or [1.0] * len(self.sizes), strict=True))
        else:
            longest = max(patch_grid(own, patch))
            factors = [side / longest for side in range(max(round(self.grow_from * longest), 1), longest + 1)]
            sizes = scaled_sizes(own, patch, factors)
            weighted = [(size, 1.0 if self.batch_follows else 1 / math.prod(size)) for size in sizes]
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
