"""Time and peak memory of train, eval, predict and finetune, on a data set and on ten times as much.

    python scripts/benchmark_scaling.py --data cifar10

--data holds class folders under train/ and test/. The copies are hard links, made beside it. The fine-tune is onto
made-up classes of two images each, and predict's second turn is on a million files. The model is as small as can be, so
that what grows with the data is not hidden by the compute. Linux only. Run nothing else meanwhile.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRAIN = [
    *("train", "--config", "quickstart.yaml", "--size", "16", "--data.batch_size", "256", "--trainer.max_epochs", "1"),
    *("--model.args", "{patch_size: 8, embed_dim: 32, depth: 1}", "--data.limit_val", "1000", "--sweep.sizes", "[16]"),
    *("--sweep.methods", "[timm]"),
]


def measure(*arguments: str) -> tuple[float, float]:
    """Seconds, and the megabytes of the command's largest process."""
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "vitpe", *arguments], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"vitpe {arguments[0]} failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 2**10


def link_copies(data: Path, folder: Path, copies: range) -> None:
    for path in data.glob("*/*/*"):
        home = folder / path.parent.relative_to(data)
        home.mkdir(parents=True, exist_ok=True)
        for copy in copies:
            os.link(path, f"{home}/{copy}-{path.name}")


def link_classes(data: Path, folder: Path, classes: int) -> None:
    for number, path in enumerate(sorted(data.glob("train/*/*"))[: 2 * classes]):
        home = folder / ("train", "val")[number % 2] / str(number // 2)
        home.mkdir(parents=True)
        os.link(path, home / path.name)


def report(amount: str, *arguments: object) -> None:
    seconds, megabytes = measure(*map(str, arguments))
    print(f"| `{arguments[0]}` | {amount} | {seconds:.0f} | {megabytes:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data.resolve()
    trained, scored = (sum(1 for _ in data.glob(f"{split}/*/*")) for split in ("train", "test"))
    print("| Command | Data | Seconds | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=data.parent) as scratch:
        images = Path(scratch, "images")
        for copies in (range(1), range(1, 10)):
            times = copies.stop
            run, classes = Path(scratch, f"run{times}"), Path(scratch, f"classes{times}")
            link_copies(data, images, copies)
            link_classes(data, classes, 2000 * times)
            report(f"{times * trained:,} images", *TRAIN, "--data.dataset", images, "--out", run)
            flags: tuple[object, ...] = ("--data.limit_val", "null", "--sizes", 16, "--methods", "timm")
            report(f"{times * scored:,} images", "eval", run, *flags, "--out", run / "report")
            flags = ("--data.dataset", classes, "--data.limit_val", "null", "--trainer.max_epochs", 1)
            report(
                f"{2000 * times:,} classes", "finetune", run, *flags, "--sweep.sizes", "[16]", "--out", run / "tuned"
            )
            read = times if times == 1 else max(times, math.ceil(1e6 / (trained + scored)))
            link_copies(data, images, range(times, read))
            flags = ("--out", run / "answers.csv", "--embeddings", run / "features.npz")
            report(f"{read * (trained + scored):,} files", "predict", run, images, *flags)


if __name__ == "__main__":
    main()
