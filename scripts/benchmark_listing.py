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
from vitpe.data.storage import ImageFiles
from vitpe.data.train_batches import TrainBatches
from vitpe.preprocessing import Preprocessing

CLASSES = 1000


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=1_000_000)
    files = parser.parse_args().files
    with tempfile.TemporaryDirectory() as root:
        for label in range(CLASSES):
            folder = Path(root, f"n{label:08}")
            folder.mkdir()
            Image.new("RGB", (64, 48)).save(folder / "first.JPEG")
            for index in range(1, files // CLASSES):
                os.link(folder / "first.JPEG", f"{folder}/n{label:08}_{index}.JPEG")

        started = time.perf_counter()
        walked = sum(len(names) for _, _, names in os.walk(root))
        baseline, started = time.perf_counter() - started, time.perf_counter()
        split = read_dataset(DataConfig(dataset=root)).train
        seconds = time.perf_counter() - started
        assert split is not None and isinstance(split.images, ImageFiles) and len(split) == walked
        print(f"Listed {walked:,} files in {seconds:.1f} s, {seconds / baseline:.1f} times as long as os.walk.")
        print(f"Names and labels take {(split.images.paths.nbytes + split.labels.nbytes) / walked:.0f} bytes an image.")

        batches = TrainBatches(split, AugmentConfig(), Preprocessing(), num_classes=0)
        plans = BatchSchedule(walked, SizeSchedule(((64, 64),)), [100], seed=0, max_epochs=1).plans(0)
        streamed = 0
        for count in (20, 180):
            streamed += sum(len(batches[plan].labels) for plan in islice(plans, count))
            print(f"After streaming {streamed:,} images: {resident_megabytes():.0f} MB resident.")


if __name__ == "__main__":
    main()
