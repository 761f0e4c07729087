"""Time and peak memory of train, eval, predict and finetune, on a data set and on ten times as much.

    python scripts/benchmark_scaling.py --data cifar10

--data holds class folders under train/ and test/. The copies are hard links, made beside it. The fine-tune is onto
made-up classes of two images each, and predict's second turn is on a million files. The model is as small as can be, so
that what grows with the data is not hidden by the compute. Two more parts scale the number of labels, where an
image has several, and the size of 16-bit images. Linux only. Run nothing else meanwhile.
"""

import argparse
import itertools
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

TRAIN = [
    *("train", "--config", "quickstart.yaml", "--size", "16", "--data.batch_size", "256", "--trainer.max_epochs", "1"),
    *("--model.args", "{patch_size: 8, embed_dim: 32, depth: 1}", "--data.limit_val", "1000", "--sweep.sizes", "[16]"),
    *("--sweep.methods", "[timm]"),
]
EVAL = ("--data.limit_val", "null", "--sizes", "16", "--methods", "timm")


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


def link_several_labels(data: Path, folder: Path, images: int, classes: int) -> None:
    """Link that many training images, with a label file that gives each three made-up classes."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    rows = ["file,label,split"]
    for number, path in enumerate(sorted(data.glob("train/*/*"))[:images]):
        os.link(path, folder / f"{number}.png")
        labels = " ".join(f"c{label}" for label in (number // 5 % classes, *rng.integers(classes, size=2)))
        rows.append(f"{number}.png,{labels},{'train' if number % 5 else 'val'}")
    (folder / "labels.csv").write_text("\n".join(rows))


def write_deep_images(folder: Path, side: int) -> None:
    """Write eight 16-bit colour TIFFs of noise, in two splits and two classes."""
    rng = np.random.default_rng(0)
    for split, name, number in itertools.product(("train", "val"), "ab", range(2)):
        (folder / split / name).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(2**16, size=(side, side, 3), dtype=np.uint16)
        tifffile.imwrite(folder / split / name / f"{number}.tif", pixels, photometric="rgb")


def report(amount: str, *arguments: object) -> None:
    seconds, megabytes = measure(*map(str, arguments))
    print(f"| `{arguments[0]}` | {amount} | {seconds:.0f} | {megabytes:,.0f} |", flush=True)


def scale_images(data: Path, scratch: Path) -> None:
    trained, scored = (sum(1 for _ in data.glob(f"{split}/*/*")) for split in ("train", "test"))
    images = scratch / "images"
    for copies in (range(1), range(1, 10)):
        times = copies.stop
        run, classes = scratch / f"run{times}", scratch / f"classes{times}"
        link_copies(data, images, copies)
        link_classes(data, classes, 2000 * times)
        report(f"{times * trained:,} images", *TRAIN, "--data.dataset", images, "--out", run)
        report(f"{times * scored:,} images", "eval", run, *EVAL, "--out", run / "report")
        flags: tuple[object, ...] = ("--data.dataset", classes, "--data.limit_val", "null", "--trainer.max_epochs", 1)
        report(f"{2000 * times:,} classes", "finetune", run, *flags, "--sweep.sizes", "[16]", "--out", run / "tuned")
        read = times if times == 1 else max(times, math.ceil(1e6 / (trained + scored)))
        link_copies(data, images, range(times, read))
        flags = ("--out", run / "answers.csv", "--embeddings", run / "features.npz")
        report(f"{read * (trained + scored):,} files", "predict", run, images, *flags)


def scale_labels(data: Path, scratch: Path) -> None:
    for images, classes in ((5_000, 500), (50_000, 5_000)):
        folder, run = scratch / f"labels{classes}", scratch / f"labels_run{classes}"
        link_several_labels(data, folder, images, classes)
        amount = f"{images:,} images, with several of {classes:,} labels"
        report(amount, *TRAIN, "--data.dataset", folder, "--data.label_separator", " ", "--out", run)
        report(amount, "eval", run, *EVAL, "--out", run / "report")


def scale_depth(data: Path, scratch: Path) -> None:
    for side in (2_236, 7_071):
        folder = scratch / f"deep{side}"
        write_deep_images(folder, side)
        amount = f"16-bit colour images of {side**2 / 1e6:.0f} megapixels"
        report(amount, *TRAIN, "--data.dataset", folder, "--out", scratch / f"deep_run{side}")


PARTS = {"images": scale_images, "labels": scale_labels, "depth": scale_depth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    options = parser.parse_args()
    data = options.data.resolve()
    print("| Command | Data | Seconds | Peak MB |\n|---|---|---|---|")
    for part in options.only:
        with tempfile.TemporaryDirectory(dir=data.parent) as scratch:
            PARTS[part](data, Path(scratch))


if __name__ == "__main__":
    main()
