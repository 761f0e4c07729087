"""Single rows: those that stand apart, and those that training hardly touched."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.analysis.similarity import neighbour_similarity_by_position

_ROBUST_DEVIATIONS = 5
_UNMOVED_COSINE = 0.99


def root_mean_square(values: Tensor) -> float:
    # In parts, since a table of token embeddings can be hundreds of megabytes of half precision.
    return (sum(part.float().square().sum().item() for part in values.split(4096)) / max(values.numel(), 1)) ** 0.5


def outlying_rows(cells: Tensor) -> Tensor:
    """`[*grid]`: whether a row's norm is far from the median, both in robust deviations and by a quarter of it."""
    norms = cells.norm(dim=-1)
    distances = (norms - norms.median()).abs()
    # 1.4826 turns a median deviation into a normal distribution's standard deviation.
    return distances > torch.maximum(_ROBUST_DEVIATIONS * 1.4826 * distances.median(), norms.median() / 4)


def rows_like_noise(cells: Tensor, initial_std: float) -> Tensor:
    """`[*grid]`: whether a row could still be a draw from N(0, initial_std), which weight decay may have shrunk.

    Such a row is no longer than it began, and no more like its neighbours or the table's mean than chance makes it.
    """
    chance = cells.shape[-1] ** -0.5
    short = cells.square().mean(-1).sqrt() <= initial_std * (1 + 3 * chance)
    others = cells.flatten(0, -2).sum(0) - cells
    unrelated = F.cosine_similarity(cells, others, dim=-1).abs() < 4 * chance
    return short & unrelated & (neighbour_similarity_by_position(cells).abs() < 3 * chance)


def unmoved_rows(cells: Tensor, initial: Tensor) -> Tensor:
    """`[*grid]`: whether a row points where it began, for a table whose start is known."""
    return F.cosine_similarity(cells, initial, dim=-1) > _UNMOVED_COSINE
