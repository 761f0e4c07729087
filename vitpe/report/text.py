"""Rows of results as text: CSV files that are safe to open in a spreadsheet, and tables for a terminal."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table

from vitpe.utils.atomic import atomic_open_text
from vitpe.utils.console import stdout

_CSV_DECIMALS = 6
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    """Write rows to a CSV file atomically, as `CsvWriter` formats them."""
    with atomic_open_text(path) as file:
        writer = CsvWriter(file)
        for row in rows:
            writer.write_row(row)


class CsvWriter:
    """A CSV writer that takes one dictionary at a time, rounds floats, and escapes spreadsheet formulas.

    The keys of the first row are the header. Every row must have the same keys in the same order.
    """

    def __init__(self, file: TextIO) -> None:
        self._writer = csv.writer(file)
        self._has_header = False

    def write_row(self, row: dict[str, Any]) -> None:
        """Write one row, after the header if it is the first."""
        if not self._has_header:
            self._writer.writerow(row.keys())
            self._has_header = True
        self._writer.writerow(_format_cell(value) for value in row.values())


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, _CSV_DECIMALS)
    # A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
    if isinstance(value, str) and value.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{value}"
    return value


def new_terminal_table() -> Table:
    """Create an empty rich table in the reports' style: a rule under the header, and no borders."""
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


def render_terminal_table(table: Table, min_width: int) -> str:
    """Render a rich table to a string that ends in a newline. No cell is read as markup.

    Args:
        table: The table to render.
        min_width: The characters that its columns need. It gets them even in a narrower terminal, which then wraps
            the lines. rich would otherwise cut digits out of the numbers.
    """
    text = io.StringIO()
    console = Console(file=text, width=max(stdout.width, min_width), markup=False, emoji=False, force_jupyter=False)
    console.print(table)
    return text.getvalue()
