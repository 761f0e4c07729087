"""The size-by-method table in a terminal."""

from rich import box
from rich.table import Table

from vitpe.console import printable, show
from vitpe.console import results as console
from vitpe.report import layout
from vitpe.sizes import format_size
from vitpe.transfer.results import NATIVE_COST_METHODS, Results, Row


def print_results(results: Results) -> None:
    sizes, series = layout.sizes(results), layout.series(results)
    # The compute of a size is that of its first row. `patch` and `rescale` keep the native compute.
    cost = {size: min((row for row in results.rows if row.size == size), key=_costs_native) for size in sizes}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    table.add_column("size", overflow="fold")
    for size in sizes:
        table.add_column(format_size(size), justify="right", no_wrap=True)
    for name, rows in series.items():
        table.add_row(printable(name), *(f"{rows[size].score:.1f}" if size in rows else "-" for size in sizes))
    table.add_section()
    table.add_row("tokens", *(f"{cost[size].tokens:,}" for size in sizes), style="dim")
    table.add_row("GFLOPs", *(f"{cost[size].gflops:.3g}" for size in sizes), style="dim")
    table.add_row("images/s", *(f"{cost[size].images_per_second:,.0f}" for size in sizes), style="dim")

    show(f"\n{layout.measure(results)} on {layout.scope(results)}\n")
    # A narrow terminal wraps the lines; rich would otherwise cut digits out of the numbers.
    needed = 12 + sum(max(len(format_size(size)), 7) + 3 for size in sizes)
    console.print(table, width=max(console.width, needed), crop=False)
    show("")
    if halves := [(row.top1_interval[1] - row.top1_interval[0]) / 2 for row in results.rows if row.top1_interval]:
        show(f"One score is good to {max(halves):.1f} points either way (95%). Methods are compared image by image.")
    if dear := sorted({row.method for row in results.rows if _costs_native(row)}):
        show(f"With {' or '.join(dear)}, every size costs the native size's compute.")
    for name, rows in series.items():
        for row in rows.values():
            if row.method == "auto" and row.size != results.native.size:
                show(f"{name} at {format_size(row.size)}: {layout.settings(row)}")
    for line in (*results.notes, "", *results.recommendation):
        show(line)


def _costs_native(row: Row) -> bool:
    return row.method in NATIVE_COST_METHODS
