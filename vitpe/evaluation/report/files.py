"""The files of a sweep."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from vitpe.evaluation.report import layout, plots
from vitpe.evaluation.report.mistakes import Mistakes, class_rows, image_rows
from vitpe.evaluation.report.pictures import ErrorAnalysis
from vitpe.evaluation.results import FORMAT, Row, SweepResults
from vitpe.preprocessing import Preprocessing
from vitpe.report.page import Plot, render
from vitpe.sizes import format_size
from vitpe.utils.atomic import atomic_dir, atomic_open_text, write_atomically
from vitpe.utils.console import printable

FILES = ("results.json", "results.csv", "report.html", "predictions.csv", "per_class.csv")


def write_results(
    results: SweepResults, folder: Path, training_plots: Sequence[Plot], close: ErrorAnalysis | None, replace: bool
) -> None:
    # Together, so that a failed write leaves nothing that would bar the same command.
    with atomic_dir(folder, FILES[0], replace) as stage:
        as_json, as_csv, page, by_image, by_class = (stage / name for name in FILES)
        write_csv(as_csv, [_csv_row(row, results) for row in results.rows])
        if close and close.answers:
            write_csv(by_image, image_rows(close.answers, results))
            if close.answers.labels is not None:
                write_csv(by_class, class_rows(close.answers, results))
        write_atomically(page, sweep_page(results, training_plots, close))
        write_atomically(as_json, json.dumps({"format": FORMAT} | asdict(results), indent=2) + "\n")


def sweep_page(results: SweepResults, training_plots: Sequence[Plot], close: ErrorAnalysis | None) -> str:
    return render(
        "sweep",
        results=results,
        layout=layout,
        format_size=format_size,
        preprocessing={row.source: Preprocessing(**row.preprocessing) for row in results.rows},
        plots=plots.sweep_plots(results),
        training_plots=training_plots,
        close=close,
        mistakes=mistakes_of(results, close),
        short=lambda file: printable(file.removeprefix(close.folder if close else "").lstrip("/\\, ")),
    )


def mistakes_of(results: SweepResults, close: ErrorAnalysis | None) -> Mistakes | None:
    return Mistakes(close.answers, results) if close and close.answers and close.answers.labels is not None else None


def write_csv(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with atomic_open_text(path) as file:
        add = csv_writer(file)
        for row in rows:
            add(row)


def csv_writer(file: TextIO) -> Callable[[dict[str, Any]], None]:
    """Takes one row at a time. The first gives the header."""
    writer, started = csv.writer(file), False

    def add(row: dict[str, Any]) -> None:
        nonlocal started
        if not started:
            started = writer.writerow(row)
        writer.writerow(round(cell, 6) if isinstance(cell, float) else spreadsheet_safe(cell) for cell in row.values())

    return add


def spreadsheet_safe(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _csv_row(row: Row, results: SweepResults) -> dict[str, Any]:
    low, high = row.top1_interval or (None, None)
    cells: dict[str, Any] = {
        "source": row.source,
        "size": format_size(row.size),
        "method": row.method,
        "top1": row.top1,
        "top1_low": low,
        "top1_high": high,
    }
    plain = (
        "top5",
        "loss",
        "calibration_error",
        "agreement",
        "n",
        "tokens",
        "gflops",
        "images_per_second",
        "scored_by",
    )
    cells |= {name: getattr(row, name) for name in plain}
    for name, gain in (("versus_native", row.versus_native), ("versus_baseline", row.versus_baseline)):
        cells |= {name: gain and gain.points, f"{name}_low": gain and gain.low, f"{name}_high": gain and gain.high}
    cells |= {
        "settings": layout.settings(row),
        "preprocessing": str(Preprocessing(**row.preprocessing)),
        "split": results.split,
        "partial": results.partial,
        "balanced_top1": row.balanced_top1,
        "map": row.map,
        "patch_agreement": row.patch_agreement,
    }
    return cells
