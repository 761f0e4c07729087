"""Plots of a position table."""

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

from vitpe.analysis.profile import Inspection, Profile
from vitpe.report.page import COLOURS, Plot, add_legend, new_chart, scale_in_percent, widened

_SIGNED = "RdBu_r"
# As a share of a row's norm. A component below this is drawn as faint as it is.
_FAINT = 0.05


def structure_plots(inspection: Inspection) -> list[Plot]:
    profile = inspection.profile
    on_grid = len(profile.grid) == 2
    scores = {
        f"{number} ({share:.0%})": scores
        for number, (scores, share) in enumerate(
            zip(inspection.components, profile.variance_explained, strict=False), 1
        )
    }
    smooth = "Smooth waves" if on_grid else "Smooth curves"
    return [
        _mosaic(inspection) if on_grid else _matrix(inspection),
        _against_distance(profile),
        _variance(profile),
        Plot(
            "The leading components",
            small_multiples(scores, least=_FAINT * profile.rms * profile.shape[1] ** 0.5),
            f"{smooth} encode position, and speckle is noise; each title gives that component's share of the variance.",
        ),
        _norms(profile),
        Plot(
            "Similarity to the neighbours, by position",
            _by_position(profile, profile.neighbour_similarity_by_position, "Mean cosine")[0],
            "Where this drops towards zero, rows have little in common with the rows next to them.",
        ),
    ]


def resampling_plots(inspection: Inspection) -> list[Plot]:
    plots = []
    for index, word in ((0, "first"), (len(inspection.components) - 1, "last")):
        panels = {"before": inspection.components[index]}
        panels |= {method: scores[index] for method, scores in inspection.resampled.items()}
        faint = _FAINT * inspection.profile.rms * inspection.profile.shape[1] ** 0.5
        limit = max(faint, *(scores.abs().max().item() for scores in panels.values()))
        caption = "A panel that keeps the pattern and strength of 'before' has lost little; all share one scale."
        plots.append(Plot(f"Component {index + 1}, the {word} shown above", small_multiples(panels, limit), caption))
    return plots


def small_multiples(panels: Mapping[str, Tensor], limit: float | None = None, least: float = 0) -> Figure:
    """A map for each `[H, W]` panel, or a curve for each `[length]` one, from -limit to limit, or at `least`."""
    columns = min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = Figure((5, max(1.7 * rows, 2)), layout="constrained")
    for place, (title, values) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place, yticks=[])
        axes.set_title(title, fontsize=10)
        extent = limit or max(values.abs().max().item(), least) or 1
        if values.ndim == 1:
            axes.plot(values, color=COLOURS[0], linewidth=0.8)
            axes.set(ylim=(-1.05 * extent, 1.05 * extent), xticks=[0, len(values)])
            axes.spines[["top", "right", "left"]].set_visible(False)
        else:
            axes.imshow(values, cmap=_SIGNED, vmin=-extent, vmax=extent, interpolation="none")
            axes.set_xticks([])
    return figure


def _mosaic(inspection: Inspection) -> Plot:
    tiles = F.pad(inspection.maps, (0, 1, 0, 1), value=torch.nan)
    figure, axes = _similarity_image(rearrange(tiles, "a b h w -> (a h) (b w)")[:-1, :-1], "Patch column", "Patch row")
    for axis, places, side in zip((axes.yaxis, axes.xaxis), inspection.anchors, tiles.shape[2:], strict=True):
        axis.set_ticks(np.arange(len(places)) * side + side / 2 - 1, [str(place) for place in places], fontsize=8)
    axes.spines[:].set_visible(False)
    caption = "Each tile is one patch's similarity to every patch; red at the tile's own place means a spatial table."
    return Plot("Similarity between positions", figure, caption)


def _matrix(inspection: Inspection) -> Plot:
    (places,), (length,) = inspection.anchors, inspection.profile.grid
    figure, axes = _similarity_image(inspection.maps[:, places], "Position", "Position")
    axes.images[0].set_extent((0, length, length, 0))
    caption = "A red band on the diagonal means that nearby rows are alike; stripes beside it are periodic structure."
    return Plot("Similarity between positions", figure, caption)


def _similarity_image(cosines: Tensor, across: str, up: str) -> tuple[Figure, Axes]:
    figure = Figure((5, 3.9), layout="compressed")
    axes = figure.add_subplot(xlabel=across, ylabel=up, facecolor="0.35")
    image = axes.imshow(cosines, cmap=_SIGNED, vmin=-1, vmax=1, interpolation="none")
    figure.colorbar(image, label="Cosine", ticks=[-1, 0, 1], shrink=0.8)
    return figure, axes


def _against_distance(profile: Profile) -> Plot:
    figure, axes = new_chart("Distance (patches)" if len(profile.grid) == 2 else "Distance (tokens)", "Mean cosine")
    cosines = profile.similarity_by_distance
    axes.plot(range(1, len(cosines)), cosines[1:], marker="." if len(cosines) < 60 else "", label="at this distance")
    axes.axhline(profile.mean_similarity or 0, color="0.55", linestyle=":", label="any two rows")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(widened(*axes.get_ylim(), 0.2))
    if len(cosines) > 100:
        _log_across(axes)
    add_legend(figure)
    caption = "The longer the line stays above the dotted one, the further apart two rows still resemble each other."
    return Plot("Similarity against distance", figure, caption)


def _variance(profile: Profile) -> Plot:
    figure, axes = new_chart("Components", "Variance explained (%)")
    axes.plot(range(1, len(profile.variance_explained) + 1), 100 * np.cumsum(profile.variance_explained))
    axes.axhline(90, color="0.55", linestyle=":")
    axes.set_ylim(0, 100)
    scale_in_percent(axes)
    _log_across(axes)
    return Plot("Variance explained", figure, "The sooner the line crosses 90%, the fewer directions the table uses.")


def _norms(profile: Profile) -> Plot:
    figure, axes = _by_position(profile, profile.norms, "Norm")
    marks = {"x": profile.outlying_positions, ".": profile.untrained_positions}
    for marker, positions in marks.items():
        if len(profile.grid) == 2:
            up, across = np.divmod(positions, profile.grid[1])
        else:
            up, across = np.take(profile.norms, positions), np.array(positions)
        axes.plot(across, up, marker, color=COLOURS[4], markersize=5)
    caption = "A cross marks a row that stands apart, and a dot a row that still looks like its initialisation."
    return Plot("Row norms", figure, caption)


def _by_position(profile: Profile, values: list[float], name: str) -> tuple[Figure, Axes]:
    if len(profile.grid) == 1:
        figure, axes = new_chart("Position", name)
        axes.plot(values, linewidth=0.8)
        axes.set_ylim(min(0, *values), 1.05 * max(*values, 1e-3))
        return figure, axes
    figure, axes = new_chart("Patch column", "Patch row")
    low, high = widened(min(values), max(values), 0.2 * (1 if name == "Mean cosine" else max(values)))
    image = axes.imshow(np.reshape(values, profile.grid), vmin=low, vmax=high, interpolation="none")
    figure.colorbar(image, label=name)
    axes.locator_params(integer=True)
    axes.grid(False)
    return figure, axes


def _log_across(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.tick_params(which="minor", labelbottom=False)
