"""Measuring one position embedding: `inspect_table`, and the types that it takes and returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch.nn.functional as F
from torch import Tensor

from vitpe.analysis import statistics
from vitpe.choices import METHODS
from vitpe.position.resample import can_crop, resize_table

_MAX_PLOTTED_COMPONENTS = 6
# How many rows along each axis get a similarity map.
_MAX_GRID_ANCHORS = 8
_MAX_SEQUENCE_ANCHORS = 512


@dataclass
class StoredTable:
    """A position embedding as it was read from a source, with what its model says about it.

    Attributes:
        name: Its kind, or its key in the weights file.
        rows: `[num_prefix_rows + cells, D]`, in float32.
        grid: `(H, W)`, or `(length,)` for a sequence.
        num_prefix_rows: The leading rows that mark no position.
        num_parameters: Fewer than the values in `rows` for a factorised table, and 0 for a fixed one.
        num_model_parameters: The parameters of the whole model.
        token_rms: The root mean square of the embeddings to which it is added, if they are of its width.
        init: Its initial cells or, if those were random, their standard deviation. None for a fixed table.
        factors: The row table and the column table, for a factorised table.
    """

    name: str
    rows: Tensor
    grid: tuple[int, ...]
    num_prefix_rows: int
    num_parameters: int
    num_model_parameters: int
    token_rms: float | None
    init: Tensor | float | None
    factors: tuple[Tensor, Tensor] | None = None

    @property
    def cells(self) -> Tensor:
        """The table without its prefix rows, as `[*grid, D]`."""
        return self.rows[self.num_prefix_rows :].unflatten(0, self.grid)


@dataclass
class ResamplingEffect:
    """What one resampling method does to a table. table.json stores these fields.

    Attributes:
        method: The resampling method.
        norm_kept: The rows' mean norm, as a fraction of what it was.
        neighbour_similarity: The mean cosine between neighbouring new rows.
        round_trip_similarity: The mean cosine of each row with itself after resampling there and back. None for "crop".
    """

    method: str
    norm_kept: float | None
    neighbour_similarity: float | None
    round_trip_similarity: float | None


@dataclass
class TableProfile:
    """The statistics of a position embedding, which table.json stores.

    They leave the prefix rows out, and positions count from 0 in raster order.

    Attributes:
        name: The model's.
        shape: The embedding's rows and width.
        grid: The layout of its positions. A sequence has one axis.
        prefix_rows: The first rows, which mark no position: those of class and register tokens, or a text model's
            offset.
        learned: False for a fixed table, such as one of sines and cosines.
        parameters: The embedding's.
        model_parameters: All that are stored. Buffers, fixed tables and a tied output layer's copy add none.
        parameter_fraction: The embedding's share of those.
        neighbour_similarity: The mean cosine of rows one step apart. The verdict is *smooth* if it lies half way or
            more from `mean_similarity` to 1, and *no order* under 15% of the way.
        mean_similarity: The mean cosine of any two rows.
        effective_rank: The exponential of the entropy of `variance_explained`: about how many directions the rows use.
        components_for_90_percent: How many principal components hold that much of the variance.
        low_frequency_share: The share of the variance in the lowest quarter of each axis's cosine frequencies.
        low_frequency_share_of_noise: What that share is for random rows.
        rms: The embedding's root mean square.
        token_rms: That of the token embeddings. For a ViT, they are of noise with the spectrum of photographs.
        scale_against_tokens: The first of those over the second.
        outlying_positions: Rows whose norm is off the median by five robust standard deviations, and by a quarter.
        untrained_positions: Rows no longer than their random start, and unrelated to their neighbours and the mean.
            After a sine-cosine start, rows within a cosine of 0.99 of it.
        prefix_norms: The norm of each prefix row.
        norms: The norm of each other row.
        neighbour_similarity_by_position: Each row's mean cosine with its neighbours.
        similarity_by_distance: The mean cosine of rows at each distance.
        variance_explained: Each principal component's share of the variance.
        resampled_grid: The grid of `--size`.
        resampled: For each method, `norm_kept`, the new `neighbour_similarity`, and `round_trip_similarity`, which is
            the rows' cosine with themselves after resampling there and back.
    """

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
    resampled: list[ResamplingEffect] = field(default_factory=list)

    @property
    def is_sequence(self) -> bool:
        """Whether the positions lie along one axis, and not on a grid of patches."""
        return len(self.grid) == 1


@dataclass
class Inspection:
    """A table's profile, with the tensors that are plotted but are too large to store.

    Attributes:
        profile: The statistics.
        anchor_indices: Along each axis, the indices of the rows that have a similarity map.
        similarity_maps: Those rows' cosines with every row, `[*anchors, *grid]`.
        projections: The rows' projections onto the leading principal components, `[num_components, *grid]`.
        resampled_projections: The same projections after each resampling method.
    """

    profile: TableProfile
    anchor_indices: list[list[int]]
    similarity_maps: Tensor
    projections: Tensor
    resampled_projections: dict[str, Tensor]


def inspect_table(table: StoredTable, new_grid: Sequence[int] | None = None) -> Inspection:
    """Measure a table and, if `new_grid` is given, the effect of resampling it to that grid by each method."""
    cells = table.cells
    components = statistics.principal_components(cells)
    profile = _profile_table(table, components)

    max_anchors = _MAX_SEQUENCE_ANCHORS if profile.is_sequence else _MAX_GRID_ANCHORS
    anchor_indices, similarity_maps = statistics.similarity_maps(cells, max_anchors)
    num_components = max(min(_MAX_PLOTTED_COMPONENTS, math.prod(table.grid) - 1), 1)
    resampled_projections = {}
    if new_grid:
        profile.resampled_grid = list(new_grid)
        for effect, new_cells in compare_resampling_methods(cells, new_grid):
            profile.resampled.append(effect)
            resampled_projections[effect.method] = components.project(new_cells, num_components)
    return Inspection(
        profile=profile,
        anchor_indices=anchor_indices,
        similarity_maps=similarity_maps,
        projections=components.project(cells, num_components),
        resampled_projections=resampled_projections,
    )


def compare_resampling_methods(cells: Tensor, new_grid: Sequence[int]) -> list[tuple[ResamplingEffect, Tensor]]:
    """Resample `cells` by each method that can reach `new_grid`, and return each method's effect and new cells."""
    old_grid = cells.shape[:-1]
    rows = cells.flatten(0, -2)
    mean_norm = rows.norm(dim=-1).mean().item()
    results = []
    for method in METHODS:
        if method == "crop" and not can_crop(old_grid, new_grid):
            continue
        new_rows = resize_table(rows, old_grid, new_grid, method=method)
        new_cells = new_rows.unflatten(0, new_grid)
        round_trip_similarity = None
        if method != "crop":
            round_trip_rows = resize_table(new_rows, new_grid, old_grid, method=method)
            round_trip_similarity = F.cosine_similarity(round_trip_rows, rows).mean().item()
        effect = ResamplingEffect(
            method=method,
            norm_kept=new_rows.norm(dim=-1).mean().item() / mean_norm if mean_norm else None,
            neighbour_similarity=statistics.neighbor_similarity(new_cells),
            round_trip_similarity=round_trip_similarity,
        )
        results.append((effect, new_cells))
    return results


def _profile_table(table: StoredTable, components: statistics.PrincipalComponents) -> TableProfile:
    cells = table.cells
    rms = statistics.root_mean_square(cells)
    low_frequency_share, low_frequency_share_of_noise = statistics.low_frequency_share(cells)
    return TableProfile(
        name=table.name,
        shape=list(table.rows.shape),
        grid=list(table.grid),
        prefix_rows=table.num_prefix_rows,
        learned=table.init is not None,
        parameters=table.num_parameters,
        model_parameters=table.num_model_parameters,
        parameter_fraction=table.num_parameters / table.num_model_parameters,
        neighbour_similarity=statistics.neighbor_similarity(cells),
        mean_similarity=statistics.mean_similarity(cells),
        effective_rank=components.effective_rank,
        components_for_90_percent=components.num_components_for(0.9),
        low_frequency_share=low_frequency_share,
        low_frequency_share_of_noise=low_frequency_share_of_noise,
        rms=rms,
        token_rms=table.token_rms,
        scale_against_tokens=rms / table.token_rms if table.token_rms else None,
        outlying_positions=_mask_to_positions(statistics.outlying_rows(cells)),
        untrained_positions=_untrained_positions(table),
        prefix_norms=table.rows[: table.num_prefix_rows].norm(dim=-1).tolist(),
        norms=cells.norm(dim=-1).flatten().tolist(),
        neighbour_similarity_by_position=statistics.neighbor_similarity_by_position(cells).flatten().tolist(),
        similarity_by_distance=statistics.similarity_by_distance(cells),
        variance_explained=components.variance_explained.tolist(),
    )


def _untrained_positions(table: StoredTable) -> list[int]:
    """Return the positions whose rows still look like their initial values."""
    if table.init is None:
        return []
    if isinstance(table.init, Tensor):
        return _mask_to_positions(statistics.unchanged_rows(table.cells, table.init))
    if table.factors is None:
        return _mask_to_positions(statistics.rows_like_noise(table.cells, table.init))
    # Neighbours share a factor from the start, so the cells of a factorised table never look like noise.
    row_factor, column_factor = table.factors
    untrained_rows = statistics.rows_like_noise(row_factor, table.init)
    untrained_columns = statistics.rows_like_noise(column_factor, table.init)
    return _mask_to_positions(untrained_rows[:, None] & untrained_columns)


def _mask_to_positions(mask: Tensor) -> list[int]:
    return mask.flatten().nonzero().flatten().tolist()
