"""The size-by-method table in a terminal."""

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from vitpe.evaluation.report import layout
from vitpe.evaluation.results import NATIVE_COST_METHODS, Row, SweepResults
from vitpe.sizes import format_size
from vitpe.utils.console import printable
from vitpe.utils.console import stdout as console


def results_text(results: SweepResults, findings: Sequence[str] = ()) -> str:
    sizes, series = layout.sizes(results), layout.series(results)
    # The compute of a size is that of its first row. `patch` and `rescale` keep the native compute.
    cost = {size: min((row for row in results.rows if row.size == size), key=_costs_native) for size in sizes}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("size", overflow="fold")
    for size in sizes:
        table.add_column(format_size(size), justify="right", no_wrap=True)
    for name, rows in series.items():
        table.add_row(printable(name), *(f"{rows[size].score:.1f}" if size in rows else "-" for size in sizes))
        if any(_costs_native(row) and not _costs_native(cost[row.size]) for row in rows.values()):
            table.add_row("  its GFLOPs", *(f"{rows[size].gflops:.3g}" if size in rows else "-" for size in sizes))
        if layout.is_unbalanced(results):
            table.add_row(
                "  balanced", *(f"{rows[size].balanced_top1 or 0:.1f}" if size in rows else "-" for size in sizes)
            )
        if layout.shows_patches(results):
            found = (rows[size].patch_agreement if size in rows else None for size in sizes)
            table.add_row("  patches", *("-" if value is None else f"{value:.1f}" for value in found))
    table.add_section()
    table.add_row("tokens", *(f"{cost[size].tokens:,}" for size in sizes))
    table.add_row("GFLOPs", *(f"{cost[size].gflops:.3g}" for size in sizes))
    table.add_row("images/s", *(f"{cost[size].images_per_second:,.0f}" for size in sizes))

    # A narrow terminal wraps the lines; rich would otherwise cut digits out of the numbers.
    needed = 12 + sum(max(len(format_size(size)), 7) + 3 for size in sizes)
    drawn = io.StringIO()
    Console(file=drawn, width=max(console.width, needed), markup=False, emoji=False, force_jupyter=False).print(table)
    lines = [f"{layout.measure(results)} on {layout.scope(results)}\n", drawn.getvalue()]
    if halves := [(row.interval[1] - row.interval[0]) / 2 for row in results.rows if row.interval]:
        lines.append(
            f"One score is good to {max(halves):.1f} points either way (95%). Methods are compared image by image."
        )
    if layout.is_unbalanced(results):
        lines.append("The classes differ in size. Balanced accuracy is the mean of their own accuracies.")
    if layout.shows_patches(results):
        lines.append("'patches' is 100 times the mean cosine between a region's patch features and the native size's.")
    if dear := sorted({row.method for row in results.rows if _costs_native(row)}):
        lines.append(f"With {' or '.join(dear)}, every size costs the native size's compute.")
    for name, rows in series.items():
        for row in rows.values():
            if row.method == "auto" and row.size != results.native.size:
                lines.append(f"{name} at {format_size(row.size)}: {layout.settings(row)}")
    return printable("\n".join([*lines, *findings, *results.notes, "", *results.recommendation]))


def _costs_native(row: Row) -> bool:
    return row.method in NATIVE_COST_METHODS
