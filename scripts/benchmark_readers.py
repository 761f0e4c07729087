"""Reading WebDataset shards and parquet files, beside timm's readers on the same files.

    python scripts/benchmark_readers.py --data imagenette/train

--data holds class folders, which are written out in both formats. Every reader decodes each image once, shuffled, in
one process, and the readers take turns. It needs the dev extra. Run nothing else meanwhile.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import webdataset
from timm.data import create_dataset

from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset


def write_formats(data: str, folder: Path, copies: int) -> int:
    splits = read_dataset(DataConfig(dataset=data))
    assert splits.train is not None
    rows = [(splits.train.images.read(at), int(label)) for at, label in enumerate(splits.train.labels)] * copies
    (folder / "wds").mkdir()
    with webdataset.ShardWriter(str(folder / "wds/train-%04d.tar"), maxcount=1000, verbose=0) as shards:
        for at, (image, label) in enumerate(rows):
            shards.write({"__key__": f"{at:07}", "jpg": image, "cls": label})
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=list(splits.classes))})
    records = [{"image": {"bytes": image, "path": None}, "label": label} for image, label in rows]
    datasets.Dataset.from_list(records, features).to_parquet(folder / "parquet/train-00000.parquet")
    return len(rows)


def ours(folder: Path) -> Iterable[Any]:
    split = read_dataset(DataConfig(dataset=str(folder), root=str(folder.parent))).train
    assert split is not None
    return split.iter_readable(np.random.default_rng(0).permutation(len(split)), [])


def timm_shards(folder: Path, count: int) -> Iterable[Any]:
    pattern = f"train-{{0000..{len(list(folder.iterdir())) - 1:04}}}.tar|{count}"
    return create_dataset("wds/", str(folder), pattern, is_training=True, batch_size=1)


def timm_parquet(folder: Path) -> Iterable[Any]:
    images = create_dataset(f"hfds/{folder}", None, "train")
    return (images[at] for at in np.random.default_rng(0).permutation(len(images)).tolist())


def timed(start: Callable[[], Iterable[Any]]) -> tuple[float, float]:
    """The seconds to open, and the images per second with those counted."""
    started = time.perf_counter()
    images = start()
    opened = time.perf_counter() - started
    return opened, sum(1 for _ in images) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--copies", type=int, default=3, help="of each image")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        datasets.config.HF_DATASETS_CACHE = Path(scratch, "cache")
        shards, parquet = Path(scratch, "wds"), Path(scratch, "parquet")
        count = write_formats(options.data, Path(scratch), options.copies)
        pairs = {
            "WebDataset": (partial(ours, shards), partial(timm_shards, shards, count)),
            "parquet": (partial(ours, parquet), partial(timm_parquet, parquet)),
        }
        print(
            f"{count:,} images\n| Format | vitpe, images/s | timm, images/s | Ratio | vitpe's opening, s |\n"
            + "|---" * 5
            + "|"
        )
        for name, readers in pairs.items():
            rounds = [[timed(reader) for reader in readers] for _ in range(options.rounds)]
            own, theirs = (statistics.median(each[side][1] for each in rounds) for side in (0, 1))
            opening = statistics.median(each[0][0] for each in rounds)
            print(f"| {name} | {own:,.0f} | {theirs:,.0f} | {own / theirs:.2f} | {opening:.2f} |", flush=True)


if __name__ == "__main__":
    main()
