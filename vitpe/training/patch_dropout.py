"""Patch dropout: training on a random subset of each image's patches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vitpe.sizes import Size


@dataclass(frozen=True)
class PatchDropout:
    """Chooses the patches that a training step keeps.

    Attributes:
        rate: The share of the patches to drop.
        max_patches: More are dropped where over this many would remain.
    """

    rate: float = 0.0
    max_patches: int | None = None

    @property
    def is_enabled(self) -> bool:
        return bool(self.rate or self.max_patches)

    def num_kept(self, grid: Size) -> int:
        """Return how many patches of a grid are kept."""
        num_patches = grid[0] * grid[1]
        num_kept = max(round(num_patches * (1 - self.rate)), 1)
        return min(num_kept, self.max_patches or num_patches)

    def sample(self, batch_size: int, grid: Size, device: torch.device) -> Tensor:
        """Draw the `[batch_size, K]` indices of the patches to keep."""
        num_patches = grid[0] * grid[1]
        num_kept = self.num_kept(grid)
        if num_kept == num_patches:
            # Indices and not None, so that a size that keeps all shares the other sizes' compiled graph.
            return torch.arange(num_patches, device=device).repeat(batch_size, 1)
        return torch.rand(batch_size, num_patches, device=device).argsort(1)[:, :num_kept].contiguous()
