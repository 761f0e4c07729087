"""results.json, results.csv and report.html."""

import csv
import json
from base64 import b64encode
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vitpe.preprocessing import Preprocessing
from vitpe.report import layout, plots
from vitpe.sizes import format_size
from vitpe.transfer.results import FORMAT, Results, Row

FILES = ("results.json", "results.csv", "report.html")


def write_results(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    as_json, as_csv, page = (folder / name for name in FILES)
    as_json.write_text(json.dumps({"format": FORMAT} | asdict(results), indent=2) + "\n")
    rows = [_csv_row(row, results) for row in results.rows]
    with as_csv.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    page.write_text(_page(results), encoding="utf-8", errors="backslashreplace")


def spreadsheet_safe(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _csv_row(row: Row, results: Results) -> dict[str, Any]:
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
    }
    return {name: round(cell, 6) if isinstance(cell, float) else spreadsheet_safe(cell) for name, cell in cells.items()}


def _page(results: Results) -> str:
    images = {}
    for name, draw in (("size_plot", plots.against_size), ("compute_plot", plots.against_compute)):
        axes = plots.new_axes(results)
        draw(results, axes)
        images[name] = "data:image/svg+xml;base64," + b64encode(plots.as_svg(axes)).decode()
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    return templates.get_template("sweep.html.jinja").render(
        results=results,
        layout=layout,
        format_size=format_size,
        preprocessing={row.source: Preprocessing(**row.preprocessing) for row in results.rows},
        **images,
    )
