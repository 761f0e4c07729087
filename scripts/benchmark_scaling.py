"""Time and peak memory of `vitpe train` and `vitpe eval`, on a data set and on one that holds each image ten times.

    python scripts/benchmark_scaling.py --data cifar10

--data holds class folders under train/ and test/. The copies are hard links, made beside it. The model is as small
as can be, so that what grows with the images is not hidden by the compute. Linux only. Run nothing else meanwhile.
"""

import argparse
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    data = parser.parse_args().data.resolve()
    print("| Command | Images | Seconds | Peak MB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=data.parent) as scratch:
        images = Path(scratch, "images")
        for copies in (range(1), range(1, 10)):
            link_copies(data, images, copies)
            run = f"{scratch}/run{copies.stop}"
            commands = {
                "train": [*TRAIN, "--data.dataset", str(images), "--out", run],
                "test": ["eval", run, "--sizes", "16", "--methods", "timm", "--data.limit_val", "null"],
            }
            commands["test"] += ["--out", f"{run}/report"]
            for split, command in commands.items():
                count, (seconds, megabytes) = sum(1 for _ in images.glob(f"{split}/*/*")), measure(*command)
                print(f"| `{command[0]}` | {count:,} | {seconds:.0f} | {megabytes:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
