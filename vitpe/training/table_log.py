"""What a run records about its table as it trains."""

import torch
from torch import Tensor

from vitpe.analysis.rows import root_mean_square
from vitpe.analysis.similarity import centre_map, neighbour_similarity
from vitpe.analysis.spectrum import principal_components
from vitpe.models.patch_scale import patch_rms
from vitpe.models.vit import ViT

COLUMNS = ("table_neighbour_similarity", "table_effective_rank", "table_scale")


def table_statistics(model: ViT) -> dict[str, float]:
    """The same numbers that `vitpe inspect` gives."""
    if (cells := _cells(model)) is None:
        return {}
    rank, scale = principal_components(cells).effective_rank, root_mean_square(cells) / (patch_rms(model) or 1)
    values = (neighbour_similarity(cells), rank, scale)
    return {name: value for name, value in zip(COLUMNS, values, strict=True) if value is not None}


def table_map(model: ViT) -> Tensor | None:
    """With the mean row taken out, since a sine-cosine start shares most of every row."""
    return None if (cells := _cells(model)) is None else centre_map(cells - cells.mean((0, 1)))


@torch.no_grad()
def _cells(model: ViT) -> Tensor | None:
    if (table := model.position) is None:
        return None
    cells = table.baked()[0, table.prefix :].detach().float().cpu().unflatten(0, table.grid)
    return cells if cells.isfinite().all() else None
