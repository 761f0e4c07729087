"""results.json, results.csv and report.html."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vitpe.atomic import write_atomically
from vitpe.preprocessing import Preprocessing
from vitpe.report import layout, plots
from vitpe.report.page import Plot, render
from vitpe.sizes import format_size
from vitpe.transfer.results import FORMAT, Row, SweepResults

FILES = ("results.json", "results.csv", "report.html")


def write_results(results: SweepResults, folder: Path, training_plots: Sequence[Plot] = ()) -> None:
    as_json, as_csv, page = (folder / name for name in FILES)
    write_csv(as_csv, [_csv_row(row, results) for row in results.rows])
    write_atomically(page, sweep_page(results, training_plots))
    # Written last, so that a folder that has it has the rest.
    write_atomically(as_json, json.dumps({"format": FORMAT} | asdict(results), indent=2) + "\n")


def sweep_page(results: SweepResults, training_plots: Sequence[Plot]) -> str:
    return render(
        "sweep",
        results=results,
        layout=layout,
        format_size=format_size,
        preprocessing={row.source: Preprocessing(**row.preprocessing) for row in results.rows},
        plots=[plots.against_size(results), plots.against_compute(results)],
        training_plots=training_plots,
    )


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {name: round(cell, 6) if isinstance(cell, float) else spreadsheet_safe(cell) for name, cell in row.items()}
        )
    write_atomically(path, text.getvalue())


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
