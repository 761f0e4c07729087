"""Training on some of each image's patches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vitpe.sizes import Size


@dataclass(frozen=True)
class PatchDrop:
    """Leaves out `share` of the patches, and more where over `most` would remain."""

    share: float = 0.0
    most: int | None = None

    def count(self, grid: Size) -> int:
        patches = grid[0] * grid[1]
        return min(max(round(patches * (1 - self.share)), 1), self.most or patches)

    def draw(self, images: int, grid: Size, device: torch.device) -> Tensor | None:
        """`[images, K]` places of the patches that stay, or None if all do."""
        patches, count = grid[0] * grid[1], self.count(grid)
        return (
            None if count == patches else torch.rand(images, patches, device=device).argsort(1)[:, :count].contiguous()
        )
