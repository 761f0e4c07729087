"""ALiBi (Press et al., 2022) on a grid: a fixed penalty on distance, with a slope for each head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.position.relative import Offsets, RelativeScheme


class Alibi(RelativeScheme):
    slopes: Tensor

    def __init__(
        self, grid: Sequence[int], *, heads: int, prefix: int = 0, offsets: Offsets = "stretch", scale: float = 1.0
    ) -> None:
        super().__init__(grid, prefix, offsets)
        self.register_buffer("slopes", scale * 2 ** (-8 * torch.arange(1, heads + 1) / heads))

    def bias(self, grid: Sequence[int], layer: int) -> Tensor:
        places = self.places(grid, self.slopes.device)
        distances = F.pad((places[:, None] - places).norm(dim=-1), (self.prefix, 0, self.prefix, 0))
        return -self.slopes[:, None, None] * distances
