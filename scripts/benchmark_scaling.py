"""Measure the time and peak memory of train, eval, predict and finetune, on a dataset and on ten times as much.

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
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile

TRAIN_FLAGS = shlex.split(
    """
    --config quickstart.yaml --size 16 --model.args '{patch_size: 8, embed_dim: 32, depth: 1}'
    --data.batch_size 256 --data.limit_val 1000 --trainer.max_epochs 1 --sweep.sizes [16] --sweep.methods [timm]
    """
)
EVAL_FLAGS = ["--data.limit_val", "null", "--sizes", "16", "--methods", "timm"]
FINETUNE_FLAGS = ["--data.limit_val", "null", "--trainer.max_epochs", "1", "--sweep.sizes", "[16]"]
FINETUNE_CLASSES_PER_COPY = 2000
MIN_FILES_IN_LARGE_PREDICT = 1_000_000
# In the multi-label dataset, one image of this many is for validation.
VAL_EVERY = 5
# Squares of 5 and of 50 megapixels.
HIGH_BIT_DEPTH_SIDES = (2_236, 7_071)


def main() -> None:
    """Run the parts that the command line asks for, each of which prints rows of one table."""
    parts = {"images": scale_images, "labels": scale_labels, "depth": scale_16_bit_images}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    options = parser.parse_args()
    data_dir = options.data.resolve()

    print("| Command | Data | Seconds | Peak MB |")
    print("|---|---|---|---|")
    for name in options.only:
        # A hard link has to be on the file system of its target.
        with tempfile.TemporaryDirectory(dir=data_dir.parent) as scratch:
            parts[name](data_dir, Path(scratch))


def scale_images(data_dir: Path, scratch: Path) -> None:
    """Measure all four commands on one copy of the dataset, and on ten."""
    num_train = sum(1 for _ in data_dir.glob("train/*/*"))
    num_test = sum(1 for _ in data_dir.glob("test/*/*"))
    num_files = num_train + num_test
    images_dir = scratch / "images"
    num_linked = 0
    for num_copies in (1, 10):
        run_dir = scratch / f"run{num_copies}"
        classes_dir = scratch / f"classes{num_copies}"
        num_classes = FINETUNE_CLASSES_PER_COPY * num_copies
        link_copies(data_dir, images_dir, range(num_linked, num_copies))
        link_two_image_classes(data_dir, classes_dir, num_classes)
        num_linked = num_copies

        flags = [*TRAIN_FLAGS, "--data.dataset", images_dir, "--out", run_dir]
        measure("train", flags, f"{num_copies * num_train:,} images")
        measure("eval", [run_dir, *EVAL_FLAGS, "--out", run_dir / "report"], f"{num_copies * num_test:,} images")
        flags = [run_dir, *FINETUNE_FLAGS, "--data.dataset", classes_dir, "--out", run_dir / "tuned"]
        measure("finetune", flags, f"{num_classes:,} classes")

        if num_copies > 1:
            num_linked = max(num_copies, math.ceil(MIN_FILES_IN_LARGE_PREDICT / num_files))
            link_copies(data_dir, images_dir, range(num_copies, num_linked))
        flags = [run_dir, images_dir, "--out", run_dir / "predictions.csv", "--embeddings", run_dir / "features.npz"]
        measure("predict", flags, f"{num_linked * num_files:,} files")


def scale_labels(data_dir: Path, scratch: Path) -> None:
    """Measure train and eval on a multi-label dataset, and on one with ten times the images and the labels."""
    for num_images, num_classes in ((5_000, 500), (50_000, 5_000)):
        dataset_dir = scratch / f"labels{num_classes}"
        run_dir = scratch / f"labels_run{num_classes}"
        link_multi_label_dataset(data_dir, dataset_dir, num_images, num_classes)
        description = f"{num_images:,} images, with several of {num_classes:,} labels"
        flags = [*TRAIN_FLAGS, "--data.dataset", dataset_dir, "--data.label_separator", " ", "--out", run_dir]
        measure("train", flags, description)
        measure("eval", [run_dir, *EVAL_FLAGS, "--out", run_dir / "report"], description)


def scale_16_bit_images(data_dir: Path, scratch: Path) -> None:
    """Measure train on large 16-bit images, and on ten times the pixels. It writes its own, and reads no `data_dir`."""
    for side in HIGH_BIT_DEPTH_SIDES:
        dataset_dir = scratch / f"tiffs{side}"
        write_16_bit_images(dataset_dir, side)
        flags = [*TRAIN_FLAGS, "--data.dataset", dataset_dir, "--out", scratch / f"tiffs_run{side}"]
        measure("train", flags, f"16-bit colour images of {side**2 / 1e6:.0f} megapixels")


def measure(command: str, arguments: list[object], description: str) -> None:
    """Run a vitpe command, and print a row with its seconds and the peak memory of its largest process."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "vitpe", command, *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start_time
    if status != 0:
        sys.exit(f"vitpe {command} failed.")
    # Linux gives kilobytes.
    megabytes = usage.ru_maxrss / 2**10
    print(f"| `{command}` | {description} | {seconds:.0f} | {megabytes:,.0f} |", flush=True)


def link_copies(data_dir: Path, dataset_dir: Path, copy_numbers: range) -> None:
    """Link every image into the same split and class of `dataset_dir`, once for each of `copy_numbers`."""
    for path in data_dir.glob("*/*/*"):
        class_dir = dataset_dir / path.parent.relative_to(data_dir)
        class_dir.mkdir(parents=True, exist_ok=True)
        for number in copy_numbers:
            os.link(path, f"{class_dir}/{number}-{path.name}")


def link_two_image_classes(data_dir: Path, dataset_dir: Path, num_classes: int) -> None:
    """Link training images into made-up classes, each with one image in train/ and one in val/."""
    paths = sorted(data_dir.glob("train/*/*"))[: 2 * num_classes]
    for index, path in enumerate(paths):
        split = "train" if index % 2 == 0 else "val"
        class_dir = dataset_dir / split / str(index // 2)
        class_dir.mkdir(parents=True)
        os.link(path, class_dir / path.name)


def link_multi_label_dataset(data_dir: Path, dataset_dir: Path, num_images: int, num_classes: int) -> None:
    """Link that many training images, with a label file that gives each three made-up classes."""
    rng = np.random.default_rng(0)
    dataset_dir.mkdir()
    rows = ["file,label,split"]
    for index, path in enumerate(sorted(data_dir.glob("train/*/*"))[:num_images]):
        os.link(path, dataset_dir / f"{index}.png")
        split = "val" if index % VAL_EVERY == 0 else "train"
        # The first label puts every class in both splits.
        labels = [(index // VAL_EVERY) % num_classes, *rng.integers(num_classes, size=2)]
        class_names = " ".join(f"c{label}" for label in labels)
        rows.append(f"{index}.png,{class_names},{split}")
    (dataset_dir / "labels.csv").write_text("\n".join(rows))


def write_16_bit_images(dataset_dir: Path, side: int) -> None:
    """Write eight 16-bit colour TIFFs of noise, in two splits and two classes."""
    rng = np.random.default_rng(0)
    for split, class_name, number in itertools.product(("train", "val"), ("a", "b"), range(2)):
        class_dir = dataset_dir / split / class_name
        class_dir.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(2**16, size=(side, side, 3), dtype=np.uint16)
        tifffile.imwrite(class_dir / f"{number}.tif", pixels, photometric="rgb")


if __name__ == "__main__":
    main()
