"""Plots of a sweep."""

from collections.abc import Iterator
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from vitpe.evaluation.report import layout
from vitpe.evaluation.results import NATIVE_COST_METHODS, Row, SweepResults
from vitpe.report.page import COLOURS, Plot, add_legend, new_chart, scale_in_percent
from vitpe.sizes import Size, format_size
from vitpe.utils.console import printable

Series = dict[str, dict[Size, Row]]


def sweep_plots(results: SweepResults) -> list[Plot]:
    """Several sources are set side by side at their best, and then each has a plot for its methods."""
    sources = layout.sources(results)
    by_method: dict[str, Series] = {source: {} for source in sources}
    for row in results.rows:
        by_method[row.source].setdefault(row.method, {})[row.size] = row
    if len(sources) == 1:
        return [
            _against_size(results, by_method[sources[0]], "Against size"),
            _against_compute(results, by_method[sources[0]], "Against compute"),
        ]
    best = {source: found for source in sources if (found := layout.best_by_size(results, source))} or layout.series(
        results
    )
    return [
        _against_size(results, best, "Each source by its best method, against size"),
        _against_compute(results, best, "The same, against compute"),
        *(_against_size(results, own, f"The methods of {source}") for source, own in by_method.items() if len(own) > 1),
    ]


def _against_size(results: SweepResults, series: Series, title: str) -> Plot:
    figure, axes = _draw(results, series, "Image size (pixels)", by_size=True)
    label_sizes(axes, layout.sizes(results))
    return Plot(title, figure, "A flat line holds its score across sizes; vertical bars are 95% intervals.")


def _against_compute(results: SweepResults, series: Series, title: str) -> Plot:
    figure, axes = _draw(results, series, "GFLOPs per image", by_size=False)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    return Plot(title, figure, "Higher and further left is better. GFLOPs are billions of operations.")


def label_sizes(axes: Axes, sizes: list[Size]) -> None:
    axes.set_xticks(range(len(sizes)), [format_size(size) for size in sizes], rotation=45 if len(sizes) > 7 else 0)


def line_styles() -> Iterator[dict[str, Any]]:
    """Lines often coincide. Hollow markers and broken lines let the one underneath show."""
    for colour, marker, line in zip(cycle(COLOURS), cycle("osD^vPX*"), cycle(("-", "--", "-."))):
        yield {"color": colour, "marker": marker, "fillstyle": "none", "linestyle": line}


def legend_label(name: str) -> str:
    # matplotlib hides a label that starts with an underscore, and a long path would squeeze the plot.
    return " " + printable(name if len(name) <= 48 else "..." + name[-45:])


def _draw(results: SweepResults, series: Series, across: str, by_size: bool) -> tuple[Figure, Axes]:
    sizes = layout.sizes(results)
    figure, axes = new_chart(across, layout.measure(results), height=3.4 + 0.1 * len(series))
    axes.axhline(results.native.score, color="0.55", linestyle=":", linewidth=1, label=" native size")
    for (name, by), style in zip(series.items(), line_styles(), strict=False):
        rows = [by[size] for size in sizes if size in by]
        places = [sizes.index(row.size) if by_size else row.gflops for row in rows]
        if name in NATIVE_COST_METHODS:
            name, style = f"{name} (saves no compute)", style | {"color": "0.6", "linewidth": 1}
        axes.plot(places, [row.score for row in rows], label=legend_label(name), **style)
        if by_size:
            lows, highs = zip(*(row.interval or (row.score, row.score) for row in rows), strict=True)
            axes.vlines(places, lows, highs, color=style["color"], alpha=0.4)
    scale_in_percent(axes)
    add_legend(figure)
    return figure, axes
