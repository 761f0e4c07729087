"""Cosine similarity between positions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def neighbour_similarity(cells: Tensor) -> float | None:
    """The mean cosine of rows that are one step apart. None for a table of one row."""
    cosines = torch.cat([pairs.flatten() for pairs in _steps(cells)])
    return cosines.mean().item() if len(cosines) else None


def neighbour_similarity_by_position(cells: Tensor) -> Tensor:
    """Each row's mean cosine with the rows next to it, as `[*grid]`."""
    total, count = torch.zeros(2, *cells.shape[:-1])
    for axis, pairs in enumerate(_steps(cells)):
        for start in (0, 1):
            total.narrow(axis, start, pairs.shape[axis]).add_(pairs)
            count.narrow(axis, start, pairs.shape[axis]).add_(1)
    return total / count.clamp_min(1)


def mean_similarity(cells: Tensor) -> float | None:
    """The mean cosine over all pairs of different rows, against which the neighbours' is to be read."""
    units = F.normalize(cells.flatten(0, -2).double(), dim=-1)
    pairs = len(units) * (len(units) - 1)
    return ((units.sum(0).square().sum() - units.square().sum()) / pairs).item() if pairs else None


def similarity_by_distance(cells: Tensor) -> list[float]:
    """The mean cosine of the pairs whose distance rounds up to 0, 1, 2 and so on."""
    grid, axes = cells.shape[:-1], tuple(range(cells.ndim - 1))
    padded = [2 * side - 1 for side in grid]

    def sum_by_offset(values: Tensor) -> Tensor:
        # An autocorrelation gives the sum for every offset without the square matrix of pairs.
        power = sum(torch.fft.rfftn(part, padded, axes).abs().square().sum(-1) for part in values.split(64, -1))
        return torch.fft.irfftn(power, padded).flatten()

    offsets = torch.meshgrid(*(torch.fft.fftfreq(side, 1 / side).round() for side in padded), indexing="ij")
    distances = torch.stack(offsets).square().sum(0).double().sqrt().ceil().long().flatten()
    sums, counts = (
        distances.bincount(sum_by_offset(values.double()))
        for values in (F.normalize(cells, dim=-1), torch.ones(*grid, 1))
    )
    return (sums / counts).tolist()


def similarity_maps(cells: Tensor, most: int) -> tuple[list[list[int]], Tensor]:
    """The cosine of some rows with every row, as `[*anchors, *grid]`, and the anchors' places along each axis."""
    units = F.normalize(cells, dim=-1)
    places = [list(range(0, side, math.ceil(side / most))) for side in cells.shape[:-1]]
    anchors = units
    for axis, chosen in enumerate(places):
        anchors = anchors.index_select(axis, torch.tensor(chosen))
    return places, torch.tensordot(anchors, units.movedim(-1, 0), dims=1)


def centre_map(cells: Tensor) -> Tensor:
    """The cosine of the central row with every row, as `[*grid]`."""
    units = F.normalize(cells, dim=-1)
    return units @ units[tuple(side // 2 for side in cells.shape[:-1])]


def _steps(cells: Tensor) -> list[Tensor]:
    units = F.normalize(cells, dim=-1)
    return [
        (units.narrow(axis, 0, side - 1) * units.narrow(axis, 1, side - 1)).sum(-1)
        for axis, side in enumerate(cells.shape[:-1])
    ]
