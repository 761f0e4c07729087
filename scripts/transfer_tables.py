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
from vitpe.evaluation.report import layout, plots
from vitpe.evaluation.report.results import Results
from vitpe.report.page import as_svg
from vitpe.sizes import format_size
from vitpe.utils.atomic import unused_folder


def adapt_once(options: argparse.Namespace, size: str) -> Path:
    """In a process of its own, so that the time includes everything that a user waits for."""
    folder = options.out / f"adapted_{size}"
    if not folder.exists():
        command = [sys.executable, "-m", "vitpe", "adapt", options.source, "--size", size, "--out", str(folder)]
        command += ["--data.dataset", options.unlabelled, *(["--minutes", options.minutes] if options.minutes else [])]
        started = time.monotonic()
        subprocess.run(command, check=True)
        print(f"adapt to {size} took {time.monotonic() - started:.0f} s", flush=True)
    return folder


def sweep(options: argparse.Namespace, source: str, sizes: list[str], methods: list[str]) -> Results:
    data = {"dataset": options.data, "limit_val": options.limit_val, "limit_train": options.limit_train}
    out = unused_folder(str(options.out / "sweep"))
    return evaluate([source], sizes=sizes, methods=methods, out=str(out), data=data, calibration=options.unlabelled)


def markdown(results: Results) -> str:
    series = layout.series(results)
    lines = [
        f"{layout.measure(results)} on {layout.scope(results)}; {results.hardware}. GFLOPs are in brackets.",
        f"At {format_size(results.native.size)}: {results.native.score:.1f} ({results.native.gflops:.3g}).\n",
        f"| Size | {' | '.join(series)} | auto over timm | auto's choice |",
        "|---" * (len(series) + 3) + "|",
    ]
    for size in layout.sizes(results):
        cells = [f"{by[size].score:.1f} ({by[size].gflops:.3g})" if size in by else "" for by in series.values()]
        auto = series["auto"][size]
        cells += [layout.difference(auto.versus_baseline) or "the same", layout.settings(auto)]
        lines.append(f"| {format_size(size)} | {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--sizes", nargs="+", required=True)
    parser.add_argument("--unlabelled", required=True, help="images to calibrate and adapt on")
    parser.add_argument("--data", required=True, help="labelled images to score")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--minutes", help="adapt's budget for each size")
    parser.add_argument("--limit_val", type=int)
    parser.add_argument("--limit_train", type=int, help="the size of the k-NN bank")
    options = parser.parse_args()

    folders = {size: adapt_once(options, size) for size in options.sizes}
    adapted = [sweep(options, str(folder), [size], ["timm"]).native for size, folder in folders.items()]
    results = sweep(options, options.source, options.sizes, ["timm", "auto", "rescale"])
    rows = results.rows + [replace(row, source=options.source, method="adapt") for row in adapted]
    order = ["timm", "auto", "adapt", "rescale"]
    results.rows = sorted(rows, key=lambda row: order.index(row.method))

    table = markdown(results)
    (options.out / "table.md").write_text(table)
    (options.out / "plot.svg").write_bytes(as_svg(plots.sweep_plots(results)[0].figure))
    print(table)


if __name__ == "__main__":
    main()
