"""Plots of a position embedding, for report.html."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter
from torch import Tensor

from vitpe.analysis.profile import Inspection, TableProfile
from vitpe.report.page import COLORS, Plot, add_legend, new_chart, set_percent_axis, widen_range

_DIVERGING_COLORMAP = "RdBu_r"
_REFERENCE_LINE_COLOR = "0.55"
# Scales have a minimum range, so that rounding errors are not magnified into a pattern.
_MIN_COSINE_RANGE = 0.2
_MIN_NORM_RANGE = 0.2  # As a fraction of the largest norm.
_MIN_PROJECTION_LIMIT = 0.05  # As a fraction of a row's norm.
# Longer curves of similarity against distance have no markers, and then a logarithmic axis.
_MAX_MARKED_DISTANCES = 59
_MAX_LINEAR_DISTANCES = 100


def structure_plots(inspection: Inspection) -> list[Plot]:
    """Plot a table's similarities, principal components and row norms."""
    profile = inspection.profile
    plot_similarity = _plot_similarity_matrix if profile.is_sequence else _plot_similarity_mosaic
    return [
        plot_similarity(inspection),
        _plot_similarity_by_distance(profile),
        _plot_variance_explained(profile),
        _plot_components(inspection),
        _plot_row_norms(profile),
        _plot_neighbor_similarity(profile),
    ]


def resampling_plots(inspection: Inspection) -> list[Plot]:
    """Plot the first and the last of the leading components, before and after each resampling method."""
    caption = "A panel that keeps the pattern and strength of 'before' has lost little; all share one scale."
    plots = []
    for which, index in (("first", 0), ("last", len(inspection.projections) - 1)):
        panels = {"before": inspection.projections[index]}
        for method, projections in inspection.resampled_projections.items():
            panels[method] = projections[index]
        largest = max(values.abs().max().item() for values in panels.values())
        figure = small_multiples(panels, limit=max(largest, _min_projection_limit(inspection.profile)))
        plots.append(Plot(f"Component {index + 1}, the {which} shown above", figure, caption))
    return plots


def small_multiples(panels: Mapping[str, Tensor], limit: float | None = None, min_limit: float = 0) -> Figure:
    """Draw a heat map for each `[H, W]` panel, or a curve for each `[length]` one, three to a row.

    Args:
        panels: The values, by title.
        limit: Every panel's scale runs from -limit to limit. By default, each has its largest magnitude as its limit.
        min_limit: The smallest limit that a panel gets by default.
    """
    num_columns = min(3, len(panels))
    num_rows = math.ceil(len(panels) / num_columns)
    figure = Figure((5, max(1.7 * num_rows, 2)), layout="constrained")
    for number, (title, values) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(num_rows, num_columns, number, yticks=[])
        axes.set_title(title, fontsize=10)
        panel_limit = limit or max(values.abs().max().item(), min_limit)
        if panel_limit == 0:
            panel_limit = 1
        if values.ndim == 1:
            axes.plot(values, color=COLORS[0], linewidth=0.8)
            axes.set(ylim=(-1.05 * panel_limit, 1.05 * panel_limit), xticks=[0, len(values)])
            axes.spines[["top", "right", "left"]].set_visible(False)
        else:
            axes.imshow(values, cmap=_DIVERGING_COLORMAP, vmin=-panel_limit, vmax=panel_limit, interpolation="none")
            axes.set_xticks([])
    return figure


def _plot_similarity_mosaic(inspection: Inspection) -> Plot:
    """Tile the anchor patches' similarity maps, each at its patch's position, as in the ViT paper."""
    # The NaNs leave a gap between the tiles.
    tiles = F.pad(inspection.similarity_maps, (0, 1, 0, 1), value=torch.nan)
    mosaic = rearrange(tiles, "a b h w -> (a h) (b w)")[:-1, :-1]
    figure, axes = _draw_cosines(mosaic, xlabel="Patch column", ylabel="Patch row")
    tile_shape = tiles.shape[2:]
    for axis, indices, tile_side in zip((axes.yaxis, axes.xaxis), inspection.anchor_indices, tile_shape, strict=True):
        tile_centers = np.arange(len(indices)) * tile_side + tile_side / 2 - 1
        axis.set_ticks(tile_centers, [str(index) for index in indices], fontsize=8)
    axes.spines[:].set_visible(False)
    caption = "Each tile is one patch's similarity to every patch; red at the tile's own place means a spatial table."
    return Plot("Similarity between positions", figure, caption)


def _plot_similarity_matrix(inspection: Inspection) -> Plot:
    indices = inspection.anchor_indices[0]
    length = inspection.profile.grid[0]
    figure, axes = _draw_cosines(inspection.similarity_maps[:, indices], xlabel="Position", ylabel="Position")
    axes.images[0].set_extent((0, length, length, 0))
    caption = "A red band on the diagonal means that nearby rows are alike; stripes beside it are periodic structure."
    return Plot("Similarity between positions", figure, caption)


def _plot_similarity_by_distance(profile: TableProfile) -> Plot:
    unit = "tokens" if profile.is_sequence else "patches"
    figure, axes = new_chart(f"Distance ({unit})", "Mean cosine")
    cosines = profile.similarity_by_distance
    marker = "." if len(cosines) <= _MAX_MARKED_DISTANCES else ""
    axes.plot(range(1, len(cosines)), cosines[1:], marker=marker, label="at this distance")
    axes.axhline(profile.mean_similarity or 0, color=_REFERENCE_LINE_COLOR, linestyle=":", label="any two rows")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(widen_range(*axes.get_ylim(), _MIN_COSINE_RANGE))
    if len(cosines) > _MAX_LINEAR_DISTANCES:
        _use_log_x_axis(axes)
    add_legend(figure)
    caption = "The longer the line stays above the dotted one, the further apart two rows still resemble each other."
    return Plot("Similarity against distance", figure, caption)


def _plot_variance_explained(profile: TableProfile) -> Plot:
    figure, axes = new_chart("Components", "Variance explained (%)")
    axes.plot(range(1, len(profile.variance_explained) + 1), 100 * np.cumsum(profile.variance_explained))
    axes.axhline(90, color=_REFERENCE_LINE_COLOR, linestyle=":")
    axes.set_ylim(0, 100)
    set_percent_axis(axes)
    _use_log_x_axis(axes)
    return Plot("Variance explained", figure, "The sooner the line crosses 90%, the fewer directions the table uses.")


def _plot_components(inspection: Inspection) -> Plot:
    profile = inspection.profile
    panels = {}
    for index, projection in enumerate(inspection.projections):
        panels[f"{index + 1} ({profile.variance_explained[index]:.0%})"] = projection
    figure = small_multiples(panels, min_limit=_min_projection_limit(profile))
    shapes = "curves" if profile.is_sequence else "waves"
    caption = (
        f"Smooth {shapes} encode position, and speckle is noise; "
        "each title gives that component's share of the variance."
    )
    return Plot("The leading components", figure, caption)


def _plot_row_norms(profile: TableProfile) -> Plot:
    figure, axes = _draw_by_position(profile, profile.norms, "Norm", min_range=_MIN_NORM_RANGE * max(profile.norms))
    for marker, positions in (("x", profile.outlying_positions), (".", profile.untrained_positions)):
        if profile.is_sequence:
            x = np.array(positions)
            y = np.take(profile.norms, positions)
        else:
            y, x = np.divmod(positions, profile.grid[1])
        axes.plot(x, y, marker, color=COLORS[4], markersize=5)
    caption = "A cross marks a row that stands apart, and a dot a row that still looks like its initialisation."
    return Plot("Row norms", figure, caption)


def _plot_neighbor_similarity(profile: TableProfile) -> Plot:
    cosines = profile.neighbour_similarity_by_position
    figure, _ = _draw_by_position(profile, cosines, "Mean cosine", min_range=_MIN_COSINE_RANGE)
    caption = "Where this drops towards zero, rows have little in common with the rows next to them."
    return Plot("Similarity to the neighbours, by position", figure, caption)


def _draw_cosines(cosines: Tensor, xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure((5, 3.9), layout="compressed")
    axes = figure.add_subplot(xlabel=xlabel, ylabel=ylabel, facecolor="0.35")
    image = axes.imshow(cosines, cmap=_DIVERGING_COLORMAP, vmin=-1, vmax=1, interpolation="none")
    figure.colorbar(image, label="Cosine", ticks=[-1, 0, 1], shrink=0.8)
    return figure, axes


def _draw_by_position(profile: TableProfile, values: list[float], label: str, min_range: float) -> tuple[Figure, Axes]:
    """Draw one value per position: as a curve for a sequence, or as a heat map whose scale spans `min_range`."""
    if profile.is_sequence:
        figure, axes = new_chart("Position", label)
        axes.plot(values, linewidth=0.8)
        axes.set_ylim(min(0, *values), 1.05 * max(*values, 1e-3))
        return figure, axes
    figure, axes = new_chart("Patch column", "Patch row")
    low, high = widen_range(min(values), max(values), min_range)
    image = axes.imshow(np.reshape(values, profile.grid), vmin=low, vmax=high, interpolation="none")
    figure.colorbar(image, label=label)
    axes.locator_params(integer=True)
    axes.grid(False)
    return figure, axes


def _min_projection_limit(profile: TableProfile) -> float:
    """Return the smallest scale for a component's panel, so that a faint component is drawn as faint as it is."""
    embed_dim = profile.shape[1]
    return _MIN_PROJECTION_LIMIT * profile.rms * embed_dim**0.5


def _use_log_x_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.tick_params(which="minor", labelbottom=False)
