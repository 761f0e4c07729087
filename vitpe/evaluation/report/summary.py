"""A sweep's scores by size and method, grouped and worded alike in the terminal, the plots and the page."""

from collections.abc import Callable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from vitpe.evaluation.results import NATIVE_COST_METHODS, Row, SweepResults, has_native_cost, list_sizes, list_sources
from vitpe.evaluation.selection import choose_rows, is_near_chance
from vitpe.report.page import Plot, add_legend, legend_label, line_styles, new_chart, set_percent_axis, set_size_ticks
from vitpe.report.text import new_terminal_table, render_terminal_table
from vitpe.sizes import Size, format_grid, format_size
from vitpe.utils.console import printable

# Balanced accuracy is shown if it differs from top-1 by more than this many points, which one decimal hides.
_MIN_BALANCED_GAP = 0.05
# A logarithmic axis whose ends are nearer than this factor would have too few ticks at 1, 2 and 5.
_MIN_LOG_TICKS_RATIO = 6
# The terminal's columns, in characters.
_MIN_NAME_WIDTH = 12
_MIN_NUMBER_WIDTH = 7
_COLUMN_PADDING = 3

# The lines of a plot or of the printed scores: for each one's name, its row at each size.
Series = dict[str, dict[Size, Row]]


def format_for_terminal(results: SweepResults, findings: Sequence[str] = ()) -> str:
    """Return what `vitpe eval` prints: the scores, how to read them, `findings`, the notes and the advice."""
    lines = [
        f"{describe_metric(results)} on {describe_images(results)}\n",
        _format_scores(results),
        *_explain_scores(results),
        *findings,
        *results.notes,
        "",
        *results.recommendation,
    ]
    return printable("\n".join(lines))


def sweep_plots(results: SweepResults) -> list[Plot]:
    """Plot the score against size, latency and compute.

    One source gets a line for each method. Several get a line each, by the method that is chosen at each size, and
    then each has a plot of its methods.
    """
    if is_native_only(results):
        return []
    sources = list_sources(results)
    if len(sources) == 1:
        series = group_into_series(results)
        title = "Against size"
    else:
        series = {source: choose_rows(results, source) for source in sources}
        title = "Each source by its chosen method"
    plots = [
        _plot_against_size(results, series, title),
        _plot_against_latency(results, series),
        _plot_against_compute(results, series),
    ]
    if len(sources) > 1:
        for source in sources:
            by_method = group_into_series(results, source)
            if len(by_method) > 1:
                plots.append(_plot_against_size(results, by_method, f"The methods of {source}"))
    return plots


def group_into_series(results: SweepResults, source: str | None = None) -> Series:
    """Group the rows, or only those of one `source`, by method. Rows of several sources are grouped by source too."""
    rows = [row for row in results.rows if source is None or row.source == source]
    has_several_sources = len({row.source for row in rows}) > 1
    series: Series = {}
    for row in rows:
        name = f"{row.source}, {row.method}" if has_several_sources else row.method
        series.setdefault(name, {})[row.size] = row
    return series


def is_native_only(results: SweepResults) -> bool:
    """Return whether one model was scored at its native size alone, so that there is nothing to compare."""
    return len(list_sources(results)) == 1 and list_sizes(results) == [results.native.size]


def advised_rows(results: SweepResults) -> list[Row]:
    """Return the rows that the advice names, if it had any choice. The tables mark them."""
    if len(group_into_series(results)) == 1 or is_near_chance(results.native, results.chance):
        return []
    has_several_sources = len(list_sources(results)) > 1
    return [row for size, row in choose_rows(results).items() if size != results.native.size or has_several_sources]


def describe_metric(results: SweepResults) -> str:
    """Return the name of the rows' score for a heading, such as "Top-1 accuracy (%)"."""
    if results.native.map is None:
        names = {"head": "Top-1 accuracy", "knn": "k-NN top-1 accuracy"}
    else:
        names = {"head": "Mean average precision", "knn": "k-NN mean average precision"}
    names["agreement"] = "Agreement with the native model"
    used_names = dict.fromkeys(names[row.scored_by] for row in results.rows)
    return f"{' and '.join(used_names)} (%)"


def describe_images(results: SweepResults) -> str:
    """Say which images were scored, such as "498 of 500 images of 'val'"."""
    count = f"{results.native.n:,}"
    if results.native.n != results.images:
        count += f" of {results.images:,}"
    description = f"{count} images of '{results.split}'"
    if results.partial:
        description += " (partial: the sweep was interrupted)"
    return description


def format_settings(row: Row) -> str:
    """Return the settings that a row's method chose, such as "span 14x14, temperature 0.8, method timm"."""
    parts = []
    for key, value in row.settings.items():
        text = format_grid(value) if isinstance(value, list) else value
        parts.append(f"{key} {text}")
    return ", ".join(parts)


def is_unbalanced(results: SweepResults) -> bool:
    """Return whether balanced accuracy is worth showing. With classes of equal size, it is top-1 again."""
    return results.unequal_classes and any(
        row.balanced_top1 is not None and abs(row.balanced_top1 - row.score) > _MIN_BALANCED_GAP for row in results.rows
    )


def _shows_patch_agreement(results: SweepResults) -> bool:
    """Return whether a model's features were scored above its native size, which is done for its patch features."""
    return any(
        row.patch_agreement is not None and row.tokens > results.native.tokens and row.scored_by != "head"
        for row in results.rows
    )


def _format_scores(results: SweepResults) -> str:
    """Lay the scores out with a column for each size and a line for each method, above the cost of each size."""
    sizes = list_sizes(results)
    # The cost of a size is that of its first row, unless that is `patch` or `rescale`, which keep the native cost.
    cost_rows = {size: min((row for row in results.rows if row.size == size), key=has_native_cost) for size in sizes}

    table = new_terminal_table()
    table.add_column("size", overflow="fold")
    for size in sizes:
        table.add_column(format_size(size), justify="right", no_wrap=True)
    advised = advised_rows(results)

    def add_line(title: str, rows: dict[Size, Row], attribute: str, number_format: str) -> None:
        cells = []
        for size in sizes:
            value = getattr(rows[size], attribute) if size in rows else None
            mark = "*" if attribute == "score" and rows.get(size) in advised else ""
            cells.append("-" if value is None else f"{mark}{value:{number_format}}")
        table.add_row(title, *cells)

    for name, rows in group_into_series(results).items():
        add_line(printable(name), rows, "score", ".1f")
        if any(has_native_cost(row) and not has_native_cost(cost_rows[size]) for size, row in rows.items()):
            add_line("  its GFLOPs", rows, "gflops", ".3g")
        if is_unbalanced(results):
            add_line("  balanced", rows, "balanced_top1", ".1f")
        if _shows_patch_agreement(results):
            add_line("  patches", rows, "patch_agreement", ".1f")
    table.add_section()
    add_line("tokens", cost_rows, "tokens", ",")
    add_line("GFLOPs", cost_rows, "gflops", ".3g")
    add_line("images/s", cost_rows, "images_per_second", ",.0f")

    column_widths = [max(len(format_size(size)), _MIN_NUMBER_WIDTH) + _COLUMN_PADDING for size in sizes]
    return render_terminal_table(table, min_width=_MIN_NAME_WIDTH + sum(column_widths))


def _explain_scores(results: SweepResults) -> list[str]:
    """Return the lines under the printed scores: their precision, what the extra lines mean, and what auto chose."""
    lines = []
    half_widths = [(row.interval[1] - row.interval[0]) / 2 for row in results.rows if row.interval]
    if half_widths:
        line = f"One score is good to {max(half_widths):.1f} points either way (95%)."
        if not is_native_only(results):
            line += " Scores are compared image by image."
        lines.append(line)
    if advised_rows(results):
        lines.append("* marks the one to use at each size: the first, unless another of that cost is clearly better.")
    if is_unbalanced(results):
        lines.append("The classes differ in size. Balanced accuracy is the mean of their own accuracies.")
    if _shows_patch_agreement(results):
        lines.append("'patches' is 100 times the mean cosine between a region's patch features and the native size's.")
    native_cost_methods = sorted({row.method for row in results.rows if has_native_cost(row)})
    if native_cost_methods:
        lines.append(f"With {' or '.join(native_cost_methods)}, every size costs the native size's compute.")
    for name, rows in group_into_series(results).items():
        for size, row in rows.items():
            if row.method == "auto" and size != results.native.size:
                lines.append(f"{name} at {format_size(size)}: {format_settings(row)}")
    return lines


def _plot_against_size(results: SweepResults, series: Series, title: str) -> Plot:
    sizes = list_sizes(results)
    figure, axes = _plot_scores(results, series, "Image size (pixels)", lambda row: sizes.index(row.size))
    set_size_ticks(axes, sizes)
    return Plot(title, figure, "A flat line holds its score across sizes; vertical bars are 95% intervals.")


def _plot_against_latency(results: SweepResults, series: Series) -> Plot:
    figure, axes = _plot_scores(
        results, series, "Milliseconds per image", lambda row: row.latency, lambda row: row.latency_interval
    )
    _use_log_x_axis(axes)
    _label_sizes(axes, series)
    caption = (
        f"The forward pass as it was timed here ({results.hardware}), in batches and without decoding. "
        "Bars are 95% intervals, and labels are sizes."
    )
    return Plot("Against measured latency", figure, caption)


def _plot_against_compute(results: SweepResults, series: Series) -> Plot:
    figure, axes = _plot_scores(results, series, "GFLOPs per image", lambda row: row.gflops)
    _use_log_x_axis(axes)
    return Plot("Against compute", figure, "Higher and further left is better. GFLOPs are billions of operations.")


def _plot_scores(
    results: SweepResults,
    series: Series,
    xlabel: str,
    x_of: Callable[[Row], float],
    x_interval_of: Callable[[Row], tuple[float, float] | None] | None = None,
) -> tuple[Figure, Axes]:
    """Draw a line for each series, with its intervals. `x_of` and `x_interval_of` place a row on the x axis."""
    sizes = list_sizes(results)
    # The legend is below the plot, and grows with the number of lines.
    figure, axes = new_chart(xlabel, describe_metric(results), height=3.4 + 0.1 * len(series))
    axes.axhline(results.native.score, color="0.55", linestyle=":", linewidth=1, label=legend_label("native size"))
    for (name, row_by_size), style in zip(series.items(), line_styles(), strict=False):
        rows = [row_by_size[size] for size in sizes if size in row_by_size]
        x = [x_of(row) for row in rows]
        scores = [row.score for row in rows]
        if name in NATIVE_COST_METHODS:
            name += " (saves no compute)"
            style |= {"color": "0.6", "linewidth": 1}
        axes.plot(x, scores, label=legend_label(name), **style)

        bar_style: dict[str, Any] = {"color": style["color"], "alpha": 0.4}
        lows, highs = zip(*(row.interval or (row.score, row.score) for row in rows), strict=True)
        axes.vlines(x, lows, highs, **bar_style)
        if x_interval_of is not None:
            lefts, rights = zip(*(x_interval_of(row) or (x_of(row), x_of(row)) for row in rows), strict=True)
            axes.hlines(scores, lefts, rights, **bar_style)
    set_percent_axis(axes)
    add_legend(figure)
    return figure, axes


def _label_sizes(axes: Axes, series: Series) -> None:
    """Write each size beside its highest point."""
    rows = [row for row_by_size in series.values() for row in row_by_size.values() if not has_native_cost(row)]
    for size in dict.fromkeys(row.size for row in rows):
        highest = max((row for row in rows if row.size == size), key=lambda row: row.score)
        point = (highest.latency, highest.score)
        axes.annotate(format_size(size), point, (-4, 4), textcoords="offset points", ha="right", size=8, color="0.3")


def _use_log_x_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    axes.margins(x=0.1)
    left, right = axes.get_xlim()
    is_wide = right / left >= _MIN_LOG_TICKS_RATIO
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)) if is_wide else MaxNLocator(5))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
