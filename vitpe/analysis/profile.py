"""Everything that `vitpe inspect` says about one table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from vitpe.analysis import rows, similarity, spectrum
from vitpe.analysis.resampling import Resampled, resample_by_every_method

FORMAT = 1
_COMPONENTS_SHOWN = 6
_MOSAIC_SIDE, _MATRIX_SIDE = 8, 512


@dataclass
class StoredTable:
    """A table, and what its model says about it.

    Attributes:
        rows: `[prefix + cells, D]`, in float32.
        parameters: Fewer than the values in `rows` for a factored table, and 0 for one that is computed.
        token_rms: The root mean square of the embeddings to which it is added, if they are of its width.
        initial: The cells that it started from or, for a random start, their standard deviation. None if it is fixed.
        factors: The row table and column table that it is made of, if it is.
    """

    name: str
    rows: Tensor
    grid: tuple[int, ...]
    prefix: int
    parameters: int
    model_parameters: int
    token_rms: float | None
    initial: Tensor | float | None
    factors: tuple[Tensor, Tensor] | None = None

    @property
    def cells(self) -> Tensor:
        return self.rows[self.prefix :].unflatten(0, self.grid)


@dataclass
class Profile:
    """The fields of table.json. Statistics leave the prefix rows out, and positions count from 0 in raster order."""

    name: str
    shape: list[int]
    grid: list[int]
    prefix_rows: int
    learned: bool
    parameters: int
    model_parameters: int
    parameter_fraction: float
    neighbour_similarity: float | None
    mean_similarity: float | None
    effective_rank: float
    components_for_90_percent: int
    low_frequency_share: float
    low_frequency_share_of_noise: float
    rms: float
    token_rms: float | None
    scale_against_tokens: float | None
    outlying_positions: list[int]
    untrained_positions: list[int]
    prefix_norms: list[float]
    norms: list[float]
    neighbour_similarity_by_position: list[float]
    similarity_by_distance: list[float]
    variance_explained: list[float]
    resampled_grid: list[int] | None = None
    resampled: list[Resampled] = field(default_factory=list)


@dataclass
class Inspection:
    """A profile, with what is drawn but too large to store.

    Attributes:
        maps: `[*anchors, *grid]` cosines, for the rows at `anchors` along each axis.
        components: `[count, *grid]` scores on the leading components.
        resampled: The same scores after each method.
    """

    profile: Profile
    anchors: list[list[int]]
    maps: Tensor
    components: Tensor
    resampled: dict[str, Tensor]


def inspect_table(table: StoredTable, new_grid: Sequence[int] | None = None) -> Inspection:
    cells = table.cells
    components, rms = spectrum.principal_components(cells), rows.root_mean_square(cells)
    low, low_of_noise = spectrum.low_frequency_share(cells)
    outcomes = resample_by_every_method(cells, new_grid) if new_grid else []
    profile = Profile(
        name=table.name,
        shape=list(table.rows.shape),
        grid=list(table.grid),
        prefix_rows=table.prefix,
        learned=table.initial is not None,
        parameters=table.parameters,
        model_parameters=table.model_parameters,
        parameter_fraction=table.parameters / table.model_parameters,
        neighbour_similarity=similarity.neighbour_similarity(cells),
        mean_similarity=similarity.mean_similarity(cells),
        effective_rank=components.effective_rank,
        components_for_90_percent=components.needed_for(0.9),
        low_frequency_share=low,
        low_frequency_share_of_noise=low_of_noise,
        rms=rms,
        token_rms=table.token_rms,
        scale_against_tokens=rms / table.token_rms if table.token_rms else None,
        outlying_positions=_positions(rows.outlying_rows(cells)),
        untrained_positions=_untrained(table),
        prefix_norms=table.rows[: table.prefix].norm(dim=-1).tolist(),
        norms=cells.norm(dim=-1).flatten().tolist(),
        neighbour_similarity_by_position=similarity.neighbour_similarity_by_position(cells).flatten().tolist(),
        similarity_by_distance=similarity.similarity_by_distance(cells),
        variance_explained=components.shares.tolist(),
        resampled_grid=list(new_grid) if new_grid else None,
        resampled=[effect for effect, _ in outcomes],
    )
    anchors, maps = similarity.similarity_maps(cells, _MATRIX_SIDE if len(table.grid) == 1 else _MOSAIC_SIDE)
    shown = max(min(_COMPONENTS_SHOWN, math.prod(table.grid) - 1), 1)
    after = {effect.method: components.scores(new_cells, shown) for effect, new_cells in outcomes}
    return Inspection(profile, anchors, maps, components.scores(cells, shown), after)


def _untrained(table: StoredTable) -> list[int]:
    if table.initial is None:
        return []
    if isinstance(table.initial, Tensor):
        return _positions(rows.unmoved_rows(table.cells, table.initial))
    if table.factors is None:
        return _positions(rows.rows_like_noise(table.cells, table.initial))
    # Neighbours share a factor from the start, so the cells never look like noise.
    by_row, by_column = (rows.rows_like_noise(factor, table.initial) for factor in table.factors)
    return _positions(by_row[:, None] & by_column)


def _positions(chosen: Tensor) -> list[int]:
    return chosen.flatten().nonzero().flatten().tolist()
