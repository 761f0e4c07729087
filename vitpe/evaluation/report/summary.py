"""A sweep's scores by size and method, grouped and worded alike in the terminal, the plots and the page."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from vitpe.evaluation.results import (
    NATIVE_COST_METHODS,
    Row,
    SweepResults,
    best_row_by_size,
    has_native_cost,
    list_sizes,
    list_sources,
)
from vitpe.report.page import Plot, add_legend, legend_label, line_styles, new_chart, set_percent_axis, set_size_ticks
from vitpe.report.text import new_terminal_table, render_terminal_table
from vitpe.sizes import Size, format_grid, format_size
from vitpe.utils.console import printable

# Balanced accuracy is shown if it differs from top-1 by more than this many points, which one decimal hides.
_MIN_BALANCED_GAP = 0.05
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
    """Plot the score against size and against compute.

    One source gets a line for each method. Several are compared at their best, and then each has a plot of its methods.
    """
    sources = list_sources(results)
    if len(sources) == 1:
        series = group_into_series(results)
        return [
            _plot_against_size(results, series, "Against size"),
            _plot_against_compute(results, series, "Against compute"),
        ]

    best_rows = {source: best_row_by_size(results, source) for source in sources}
    # A source that was scored only by `patch` or `rescale` has no best row.
    series = {source: rows for source, rows in best_rows.items() if rows} or group_into_series(results)
    plots = [
        _plot_against_size(results, series, "Each source by its best method, against size"),
        _plot_against_compute(results, series, "The same, against compute"),
    ]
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
    return any(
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

    def add_line(title: str, rows: dict[Size, Row], attribute: str, number_format: str) -> None:
        values = [getattr(rows[size], attribute) if size in rows else None for size in sizes]
        table.add_row(title, *("-" if value is None else format(value, number_format) for value in values))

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
        lines.append(
            f"One score is good to {max(half_widths):.1f} points either way (95%). Methods are compared image by image."
        )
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
    figure, axes = _plot_scores(results, series, against_size=True)
    set_size_ticks(axes, list_sizes(results))
    return Plot(title, figure, "A flat line holds its score across sizes; vertical bars are 95% intervals.")


def _plot_against_compute(results: SweepResults, series: Series, title: str) -> Plot:
    figure, axes = _plot_scores(results, series, against_size=False)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(NullLocator())
    return Plot(title, figure, "Higher and further left is better. GFLOPs are billions of operations.")


def _plot_scores(results: SweepResults, series: Series, against_size: bool) -> tuple[Figure, Axes]:
    """Draw a line for each series: against evenly spaced sizes, with the intervals, or else against GFLOPs."""
    sizes = list_sizes(results)
    xlabel = "Image size (pixels)" if against_size else "GFLOPs per image"
    # The legend is below the plot, and grows with the number of lines.
    figure, axes = new_chart(xlabel, describe_metric(results), height=3.4 + 0.1 * len(series))
    axes.axhline(results.native.score, color="0.55", linestyle=":", linewidth=1, label=legend_label("native size"))
    for (name, row_by_size), style in zip(series.items(), line_styles(), strict=False):
        rows = [row_by_size[size] for size in sizes if size in row_by_size]
        x = [sizes.index(row.size) if against_size else row.gflops for row in rows]
        if name in NATIVE_COST_METHODS:
            name += " (saves no compute)"
            style |= {"color": "0.6", "linewidth": 1}
        axes.plot(x, [row.score for row in rows], label=legend_label(name), **style)
        if against_size:
            lows, highs = zip(*(row.interval or (row.score, row.score) for row in rows), strict=True)
            axes.vlines(x, lows, highs, color=style["color"], alpha=0.4)
    set_percent_axis(axes)
    add_legend(figure)
    return figure, axes
