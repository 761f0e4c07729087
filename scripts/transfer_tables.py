"""Reproduce a resolution-transfer table of docs/results.md: timm's interpolation, auto, adapt and rescale.

    python scripts/transfer_tables.py google/vit-base-patch16-224 --sizes 64 96 128 \\
        --unlabelled photos --data imagenet-val --out reports/vit_b

It writes table.md and plot.svg. A size that is adapted already in --out is not adapted again.
"""

import argparse
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from vitpe.evaluation.evaluate import evaluate
from vitpe.evaluation.report import summary
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.results import list_sizes
from vitpe.report.page import as_svg
from vitpe.sizes import format_size
from vitpe.utils.atomic import unused_folder

COLUMN_ORDER = ("timm", "auto", "adapt", "rescale")


def main() -> None:
    """Adapt the source to each size, score every method, and write the comparison."""
    options = parse_args()
    adapted_folders = {size: adapt_once(options, size) for size in options.sizes}
    adapted_rows = []
    for size, folder in adapted_folders.items():
        row = run_evaluation(options, str(folder), sizes=[size], methods=["timm"]).native
        adapted_rows.append(replace(row, source=options.source, method="adapt"))
    results = run_evaluation(options, options.source, sizes=options.sizes, methods=["timm", "auto", "rescale"])
    results.rows = sorted(results.rows + adapted_rows, key=lambda row: COLUMN_ORDER.index(row.method))

    markdown = format_markdown(results)
    (options.out / "table.md").write_text(markdown)
    (options.out / "plot.svg").write_bytes(as_svg(summary.sweep_plots(results)[0].figure))
    print(markdown)


def parse_args() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--sizes", nargs="+", required=True)
    parser.add_argument("--unlabelled", required=True, help="images to calibrate and adapt on")
    parser.add_argument("--data", required=True, help="labelled images to score")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", help="adapt's budget for each size")
    parser.add_argument("--limit_val", type=int)
    parser.add_argument("--limit_train", type=int, help="the size of the k-NN bank")
    return parser.parse_args()


def adapt_once(options: argparse.Namespace, size: str) -> Path:
    """Adapt the source to a size unless that has been done, and return the adapted model's folder.

    It runs in a process of its own, so that the time includes everything that a user waits for.
    """
    folder = options.out / f"adapted_{size}"
    if folder.exists():
        return folder
    command = [sys.executable, "-m", "vitpe", "adapt", options.source, "--size", size, "--out", str(folder)]
    command += ["--data.dataset", options.unlabelled]
    if options.minutes:
        command += ["--minutes", options.minutes]
    start_time = time.monotonic()
    subprocess.run(command, check=True)
    print(f"adapt to {size} took {time.monotonic() - start_time:.0f} s", flush=True)
    return folder


def run_evaluation(options: argparse.Namespace, source: str, sizes: list[str], methods: list[str]) -> Results:
    """Score a source on the labelled images, and write its report to a new folder under --out."""
    data = {"dataset": options.data, "limit_val": options.limit_val, "limit_train": options.limit_train}
    out = unused_folder(str(options.out / "sweep"))
    return evaluate([source], sizes=sizes, methods=methods, out=str(out), data=data, calibration=options.unlabelled)


def format_markdown(results: Results) -> str:
    """Format the scores with a row for each size and a column for each method."""
    rows_by_method = summary.group_into_series(results)
    num_columns = len(rows_by_method) + 3
    lines = [
        f"{summary.describe_metric(results)} on {summary.describe_images(results)}; {results.hardware}. "
        "GFLOPs are in brackets.",
        f"At {format_size(results.native.size)}: {results.native.score:.1f} ({results.native.gflops:.3g}).\n",
        f"| Size | {' | '.join(rows_by_method)} | auto over timm | auto's choice |",
        "|---" * num_columns + "|",
    ]
    for size in list_sizes(results):
        cells = [format_size(size)]
        for rows_by_size in rows_by_method.values():
            row = rows_by_size.get(size)
            cells.append("" if row is None else f"{row.score:.1f} ({row.gflops:.3g})")
        auto_row = rows_by_method["auto"][size]
        cells.append(str(auto_row.versus_baseline or "the same"))
        cells.append(summary.format_settings(auto_row))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    main()
