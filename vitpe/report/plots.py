"""Plots of a sweep."""

import io
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from vitpe.console import printable
from vitpe.report import layout
from vitpe.sizes import format_size
from vitpe.transfer.results import Results

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX*"


def against_size(results: Results, axes: Axes) -> None:
    sizes = layout.sizes(results)
    _draw(results, axes, by_size=True)
    axes.set_xticks(range(len(sizes)), [format_size(size) for size in sizes], rotation=45 if len(sizes) > 7 else 0)
    axes.set_xlabel("Image size (pixels)")


def against_compute(results: Results, axes: Axes) -> None:
    _draw(results, axes, by_size=False)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("GFLOPs per image")


def new_axes(results: Results) -> Axes:
    """One plot, with room below it for the legend."""
    return Figure((5, 3.4 + 0.1 * len(layout.series(results))), layout="constrained").subplots()


def as_svg(axes: Axes) -> bytes:
    buffer = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    handles, labels = axes.get_legend_handles_labels()
    columns = max(1, min(4, 44 // (max(map(len, labels)) + 5)))
    for text in figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False).get_texts():
        text.set_parse_math(False)
    figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def _draw(results: Results, axes: Axes, by_size: bool) -> None:
    sizes = layout.sizes(results)
    axes.axhline(results.native.score, color="0.55", linestyle=":", linewidth=1, label=" native size")
    # Methods often coincide. Hollow markers and broken lines let the one underneath show.
    looks = cycle(_COLOURS), cycle(_MARKERS), cycle(("-", "--", "-."))
    for (name, by), colour, marker, line in zip(layout.series(results).items(), *looks, strict=False):
        rows = [by[size] for size in sizes if size in by]
        places = [sizes.index(row.size) if by_size else row.gflops for row in rows]
        # matplotlib hides a label that starts with an underscore, and a long path would squeeze the plot.
        label = " " + printable(name if len(name) <= 48 else "..." + name[-45:])
        axes.plot(
            places, [row.score for row in rows], color=colour, marker=marker, fillstyle="none", ls=line, label=label
        )
        if by_size:
            lows, highs = zip(*(row.top1_interval or (row.score, row.score) for row in rows), strict=True)
            axes.vlines(places, lows, highs, color=colour, alpha=0.4)
    axes.set_ylabel(layout.measure(results))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
