"""What each resampling method does to a table."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from vitpe.analysis.similarity import neighbour_similarity
from vitpe.position.resample import METHODS, resize_table


@dataclass
class Resampled:
    """One method's effect.

    Attributes:
        norm_kept: The rows' mean norm, as a share of what it was.
        round_trip_similarity: The mean cosine of each row with itself after going there and back. None for `crop`.
    """

    method: str
    norm_kept: float | None
    neighbour_similarity: float | None
    round_trip_similarity: float | None


def resample_by_every_method(cells: Tensor, grid: Sequence[int]) -> list[tuple[Resampled, Tensor]]:
    """Each method that can reach `grid`, with the cells that it gives."""
    own, rows, outcomes = cells.shape[:-1], cells.flatten(0, -2), []
    norm = rows.norm(dim=-1).mean().item()
    for method in METHODS:
        if method == "crop" and any(new > old for new, old in zip(grid, own, strict=True)):
            continue
        there = resize_table(rows, own, grid, method=method)
        back = None if method == "crop" else resize_table(there, grid, own, method=method)
        new_cells = there.unflatten(0, grid)
        effect = Resampled(
            method,
            norm_kept=there.norm(dim=-1).mean().item() / norm if norm else None,
            neighbour_similarity=neighbour_similarity(new_cells),
            round_trip_similarity=None if back is None else F.cosine_similarity(back, rows).mean().item(),
        )
        outcomes.append((effect, new_cells))
    return outcomes
