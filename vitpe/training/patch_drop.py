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

    @property
    def applies(self) -> bool:
        return bool(self.share or self.most)

    def count(self, grid: Size) -> int:
        patches = grid[0] * grid[1]
        return min(max(round(patches * (1 - self.share)), 1), self.most or patches)

    def draw(self, images: int, grid: Size, device: torch.device) -> Tensor:
        """`[images, K]` places of the patches that stay. A size that keeps all then shares the others' graph."""
        patches, count = grid[0] * grid[1], self.count(grid)
        if count == patches:
            return torch.arange(patches, device=device).repeat(images, 1)
        return torch.rand(images, patches, device=device).argsort(1)[:, :count].contiguous()
