"""2D rotary position (Su et al., 2021), axial or with learned mixed frequencies (Heo et al., 2024)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.position.relative import Offsets, RelativeScheme

_AXIAL_BASE, _MIXED_BASE = 100.0, 10.0


class Rope(RelativeScheme):
    """Turns each pair of channels by the dot product of the patch's place and that pair's 2D frequency."""

    frequencies: Tensor

    def __init__(
        self,
        grid: Sequence[int],
        *,
        depth: int,
        heads: int,
        head_dim: int,
        prefix: int = 0,
        offsets: Offsets = "stretch",
        mixed: bool = False,
        scale: float = 1.0,
    ) -> None:
        super().__init__(grid, prefix, offsets)
        if head_dim % 4:
            raise UserError(f"rope needs heads whose width is a multiple of 4, not {head_dim}. Change num_heads.")
        speeds = scale * (_MIXED_BASE if mixed else _AXIAL_BASE) ** -(torch.arange(head_dim // 4) / (head_dim // 4))
        # Half of the pairs turn along one direction, and half along its perpendicular.
        first = 2 * math.pi * torch.rand(depth, heads, 1) if mixed else torch.zeros(depth, 1, 1)
        along, across = first.cos() * speeds, first.sin() * speeds
        frequencies = torch.stack([torch.cat([along, -across], -1), torch.cat([across, along], -1)], dim=-1)
        if mixed:
            self.frequencies = nn.Parameter(frequencies)
        else:
            self.register_buffer("frequencies", frequencies)

    def rotate(self, vectors: Tensor, grid: Sequence[int], layer: int, kept: Tensor | None = None) -> Tensor:
        places = self.places(grid, vectors.device)
        rows, columns = (places if kept is None else places[kept][:, None]).unsqueeze(-2).unbind(-1)
        down, across = self.frequencies[layer, :, None].float().unbind(-1)
        # Not a matrix product, which autocast would take down to half precision.
        angles = F.pad(rows * down + columns * across, (0, 0, self.prefix, 0))
        cos, sin = angles.cos(), angles.sin()
        even, odd = vectors.float().unflatten(-1, (-1, 2)).unbind(-1)
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(-2).to(vectors.dtype)
