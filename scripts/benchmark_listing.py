"""Time the listing of a large folder of class folders, and measure the memory that streaming it holds.

    python scripts/benchmark_listing.py --files 1000000

The files are hard links to one small image per class, in a temporary folder.
"""

import argparse
import os
import resource
import tempfile
import time
from itertools import islice
from pathlib import Path

from PIL import Image

from vitpe.data.config import AugmentConfig, DataConfig
from vitpe.data.readers.dataset import read_dataset
from vitpe.data.sampler import BatchSchedule, SizeSchedule
from vitpe.data.split import Split
from vitpe.data.storage import ImageFiles
from vitpe.data.train_batches import TrainBatches
from vitpe.preprocessing import Preprocessing

NUM_CLASSES = 1000
SIZE = (64, 64)
BATCH_SIZE = 100
# Memory is read after each of these runs of batches, the second time at ten times the images.
BATCHES_BETWEEN_READINGS = (20, 180)


def main() -> None:
    """Write the files, list them, and stream some."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=1_000_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        write_class_folders(root, options.files)
        split = report_listing(root)
        report_streaming(split)


def write_class_folders(root: str, num_files: int) -> None:
    """Share the files equally among the classes, with names like ImageNet's."""
    for label in range(NUM_CLASSES):
        class_dir = Path(root, f"n{label:08}")
        class_dir.mkdir()
        original = class_dir / "first.JPEG"
        Image.new("RGB", (64, 48)).save(original)
        for index in range(1, num_files // NUM_CLASSES):
            os.link(original, f"{class_dir}/n{label:08}_{index}.JPEG")


def report_listing(root: str) -> Split:
    """Read the dataset, print the time and the memory that its listing takes, and return its only split."""
    start_time = time.perf_counter()
    num_files = sum(len(names) for _, _, names in os.walk(root))
    walk_seconds = time.perf_counter() - start_time

    start_time = time.perf_counter()
    split = read_dataset(DataConfig(dataset=root)).train
    seconds = time.perf_counter() - start_time

    assert split is not None and isinstance(split.images, ImageFiles) and len(split) == num_files
    num_bytes = split.images.paths.nbytes + split.labels.nbytes
    print(f"Listed {num_files:,} files in {seconds:.1f} s, {seconds / walk_seconds:.1f} times as long as os.walk.")
    print(f"Names and labels take {num_bytes / num_files:.0f} bytes an image.")
    return split


def report_streaming(split: Split) -> None:
    """Decode training batches, and print the resident memory along the way."""
    batches = TrainBatches(split, AugmentConfig(), Preprocessing(), num_classes=0)
    schedule = BatchSchedule(len(split), SizeSchedule((SIZE,)), batch_sizes=[BATCH_SIZE], seed=0, max_epochs=1)
    plans = schedule.plans(0)
    num_images = 0
    for num_batches in BATCHES_BETWEEN_READINGS:
        for plan in islice(plans, num_batches):
            num_images += len(batches[plan].labels)
        print(f"After streaming {num_images:,} images: {resident_megabytes():.0f} MB resident.")


def resident_megabytes() -> float:
    """Return this process's resident memory, on Linux."""
    num_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return num_pages * resource.getpagesize() / 2**20


if __name__ == "__main__":
    main()
