"""How a table's variance is spread over directions, and over frequencies."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_LOW_SHARE_OF_FREQUENCIES = 0.25


@dataclass
class Components:
    """Principal components, strongest first. `directions` is `[count, D]`, and `shares` sums to one or is all zero."""

    centre: Tensor
    directions: Tensor
    shares: Tensor

    @property
    def effective_rank(self) -> float:
        """The exponential of the shares' entropy: k for k equal components, and 0 for a constant table."""
        return torch.special.entr(self.shares).sum().exp().item() if self.shares.any() else 0.0

    def needed_for(self, share: float) -> int:
        return int((self.shares.cumsum(0) < share - 1e-6).sum()) + 1 if self.shares.any() else 0

    def scores(self, cells: Tensor, count: int) -> Tensor:
        """Each row's place along the leading components, as `[count, *grid]`."""
        return ((cells - self.centre) @ self.directions[:count].T).movedim(-1, 0)


def principal_components(cells: Tensor) -> Components:
    rows = cells.flatten(0, -2).double()
    _, singular, directions = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    variances = singular.square()
    shares = variances / variances.sum().clamp_min(torch.finfo(variances.dtype).tiny)
    return Components(rows.mean(0).float(), directions.float(), shares)


def low_frequency_share(cells: Tensor) -> tuple[float, float]:
    """The share of the variance in the lowest quarter of each axis's cosine frequencies, and white noise's share."""
    low = centred = cells.double() - cells.double().flatten(0, -2).mean(0)
    for axis, side in enumerate(cells.shape[:-1]):
        low = (low.movedim(axis, -1) @ _low_cosines(side).T).movedim(-1, axis)
    total, kept, rows = centred.square().sum().item(), math.prod(low.shape[:-1]), math.prod(cells.shape[:-1])
    return low.square().sum().item() / total if total else 0.0, (kept - 1) / max(rows - 1, 1)


def _low_cosines(side: int) -> Tensor:
    """Orthonormal rows of the discrete cosine transform, which unlike Fourier's sees no jump at the edges."""
    count = min(max(math.ceil(side * _LOW_SHARE_OF_FREQUENCIES), 2), side)
    waves = (torch.arange(count)[:, None] * (torch.arange(side).double() + 0.5) * math.pi / side).cos()
    return waves / waves.norm(dim=1, keepdim=True)
