"""A learned bias for every offset between two patches, as in Swin and BEiT."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.position.relative import Offsets, RelativeScheme
from vitpe.position.resample import resample_axis


class OffsetBias(RelativeScheme):
    """On another grid, the table is resampled (stretch), or cropped or padded with its edge (extend)."""

    scale: Tensor

    def __init__(
        self,
        grid: Sequence[int],
        *,
        depth: int,
        heads: int,
        prefix: int = 0,
        offsets: Offsets = "stretch",
        scale: float = 1.0,
    ) -> None:
        super().__init__(grid, prefix, offsets)
        # The table is multiplied by `scale`, which is then a learning rate of its own.
        self.register_buffer("scale", torch.tensor(float(scale)))
        self.table = nn.Parameter(0.02 * torch.randn(depth, heads, 2 * grid[0] - 1, 2 * grid[1] - 1))

    def bias(self, grid: Sequence[int], layer: int) -> Tensor:
        table = self.table[layer] * self.scale
        if self.offsets == "extend":
            down, across = grid[0] - self.grid[0], grid[1] - self.grid[1]
            table = F.pad(table, (max(across, 0),) * 2 + (max(down, 0),) * 2, mode="replicate")
        for axis, side in enumerate(grid, start=1):
            table = resample_axis(table, axis, 2 * side - 1, "crop" if self.offsets == "extend" else "bicubic")
        # Unlike an index, windows have a deterministic backward pass.
        windows = table.unfold(1, grid[0], 1).unfold(2, grid[1], 1).flip(3, 4)
        return F.pad(windows.flatten(3).flatten(1, 2), (self.prefix, 0, self.prefix, 0))
