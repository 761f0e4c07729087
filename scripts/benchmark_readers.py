"""Time vitpe's readers of WebDataset shards and parquet files, beside timm's readers on the same files.

    python scripts/benchmark_readers.py --data imagenette/train

--data holds class folders, which are written out in both formats. Every reader decodes each image once, shuffled, in
one process, and the readers take turns. It needs the dev extra. Run nothing else meanwhile.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import datasets
import numpy as np
import webdataset
from timm.data import create_dataset

from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset

IMAGES_PER_SHARD = 1000

# An image's encoded bytes, and its label.
Sample = tuple[bytes, int]
# A function that opens a dataset, and returns its images, which are decoded as they are iterated over.
Reader = Callable[[], Iterable[Any]]


class ReaderTiming(NamedTuple):
    """The time to open a dataset, and the speed of one pass over it, with the opening counted."""

    open_seconds: float
    images_per_second: float


def main() -> None:
    """Write both formats, and print a row for each."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--copies", type=int, default=3, help="of each image")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        datasets.config.HF_DATASETS_CACHE = Path(scratch, "cache")
        shards_dir = Path(scratch, "wds")
        parquet_dir = Path(scratch, "parquet")
        num_images = write_both_formats(options.data, options.copies, shards_dir, parquet_dir)

        print(f"{num_images:,} images")
        print("| Format | vitpe, images/s | timm, images/s | Ratio | vitpe's opening, s |")
        print("|---|---|---|---|---|")
        timm_shards = partial(open_shards_in_timm, shards_dir, num_images)
        timm_parquet = partial(open_parquet_in_timm, parquet_dir)
        compare_readers("WebDataset", partial(open_in_vitpe, shards_dir), timm_shards, options.rounds)
        compare_readers("parquet", partial(open_in_vitpe, parquet_dir), timm_parquet, options.rounds)


def compare_readers(name: str, vitpe_reader: Reader, timm_reader: Reader, rounds: int) -> None:
    """Time the two readers in turn, and print the row of their medians."""
    vitpe_timings = []
    timm_timings = []
    for _ in range(rounds):
        vitpe_timings.append(time_reader(vitpe_reader))
        timm_timings.append(time_reader(timm_reader))
    vitpe_speed = median(timing.images_per_second for timing in vitpe_timings)
    timm_speed = median(timing.images_per_second for timing in timm_timings)
    open_seconds = median(timing.open_seconds for timing in vitpe_timings)
    speeds = f"{vitpe_speed:,.0f} | {timm_speed:,.0f} | {vitpe_speed / timm_speed:.2f}"
    print(f"| {name} | {speeds} | {open_seconds:.2f} |", flush=True)


def time_reader(reader: Reader) -> ReaderTiming:
    """Open a dataset and decode all of its images."""
    start_time = time.perf_counter()
    images = reader()
    open_seconds = time.perf_counter() - start_time
    num_images = sum(1 for _ in images)
    return ReaderTiming(open_seconds, num_images / (time.perf_counter() - start_time))


def open_in_vitpe(folder: Path) -> Iterable[Any]:
    """Open either format with vitpe's reader."""
    split = read_dataset(DataConfig(dataset=str(folder), root=str(folder.parent))).train
    assert split is not None
    return split.iter_readable(shuffled_indices(len(split)), unreadable=[])


def open_shards_in_timm(folder: Path, num_images: int) -> Iterable[Any]:
    """Open WebDataset shards with timm's reader, which shuffles them itself."""
    last_shard = len(list(folder.iterdir())) - 1
    split = f"train-{{0000..{last_shard:04}}}.tar|{num_images}"
    return create_dataset("wds/", root=str(folder), split=split, is_training=True, batch_size=1)


def open_parquet_in_timm(folder: Path) -> Iterable[Any]:
    """Open parquet files with timm's reader."""
    dataset = create_dataset(f"hfds/{folder}", root=None, split="train")
    return (dataset[index] for index in shuffled_indices(len(dataset)).tolist())


def shuffled_indices(count: int) -> np.ndarray:
    """Return the same permutation for every reader."""
    return np.random.default_rng(0).permutation(count)


def write_both_formats(data_dir: str, copies: int, shards_dir: Path, parquet_dir: Path) -> int:
    """Write `copies` of each image in `data_dir` as shards and as parquet, and return the number of images in each."""
    splits = read_dataset(DataConfig(dataset=data_dir))
    assert splits.train is not None
    originals = [(splits.train.images.read(index), int(label)) for index, label in enumerate(splits.train.labels)]
    samples = originals * copies
    write_shards(samples, shards_dir)
    write_parquet(samples, splits.classes, parquet_dir)
    return len(samples)


def write_shards(samples: list[Sample], folder: Path) -> None:
    """Write a training split of WebDataset shards."""
    folder.mkdir()
    with webdataset.ShardWriter(str(folder / "train-%04d.tar"), maxcount=IMAGES_PER_SHARD, verbose=0) as writer:
        for index, (image, label) in enumerate(samples):
            writer.write({"__key__": f"{index:07}", "jpg": image, "cls": label})


def write_parquet(samples: list[Sample], classes: Sequence[str], folder: Path) -> None:
    """Write a training split as one parquet file, in Hugging Face's layout."""
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list(classes))})
    records = [{"image": {"bytes": image, "path": None}, "label": label} for image, label in samples]
    datasets.Dataset.from_list(records, features).to_parquet(folder / "train-00000.parquet")


if __name__ == "__main__":
    main()
