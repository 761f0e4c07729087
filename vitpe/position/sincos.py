"""Sines and cosines of position."""

import torch
from torch import Tensor

# A patch grid is tens of cells long. At the usual 10,000, most channels would be constant across it.
TEMPERATURE = 30.0


def sincos_axis(length: int, dim: int) -> Tensor:
    """`[length, dim]`: sines, then cosines, at frequencies that fall geometrically from one radian a cell."""
    count = (dim + 1) // 2
    angles = torch.arange(length)[:, None] * TEMPERATURE ** -(torch.arange(count) / count)
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :dim]
