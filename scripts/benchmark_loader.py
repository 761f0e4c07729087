"""Compare the host's CPU time for each training image in vitpe's loader and timm's, on the same JPEG files.

    python scripts/benchmark_loader.py --data flowers --images 3000

--data has class folders under train/. Each loader has one worker, and makes uint8 batches of random resized crops,
which is all that the host does when a GPU trains. The time is that of the worker and of this process together.
"""

import argparse
import itertools
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from timm.data import create_dataset, create_loader

import vitpe
from vitpe.cli.allocator import keep_freed_memory

CROP_SCALE = 0.08
CROP_RATIO = 4 / 3
BATCH_SIZE = 64
BATCHES_PER_TURN = 8

# A function that returns the next epoch's batches, each of which begins with its images.
EpochLoader = Callable[[], Iterable[Any]]


def main() -> None:
    """Time the loaders on a sample of the files, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3, help="epochs of each loader after its first")
    parser.add_argument("--images", type=int, default=3000, help="how many of the files to use")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # vitpe's commands do this. Here timm's loader gains by it too.
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as sample_dir:
        link_sample(options.data, Path(sample_dir), options.images)
        report(Path(sample_dir), options.size, options.rounds)


def link_sample(data_dir: Path, sample_dir: Path, num_images: int) -> None:
    """Link a seeded sample of the training files into `sample_dir`, with one more as its validation split."""
    files = random.Random(0).sample(sorted(data_dir.glob("train/*/*")), num_images + 1)
    for index, file in enumerate(files):
        split = "val" if index == 0 else "train"
        link = sample_dir / split / file.parent.name / file.name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file.resolve())


def report(data_dir: Path, size: int, rounds: int) -> None:
    """Print each loader's time in its first epoch, and its median over `rounds` later epochs."""
    loaders = {
        "timm": timm_loader(data_dir, size),
        "vitpe, with `data.memory_gb: 0`": vitpe_loader(data_dir, size, memory_gb=0),
        "vitpe, by default": vitpe_loader(data_dir, size),
    }
    first_epoch = time_epoch(loaders)
    later_epochs = [time_epoch(loaders) for _ in range(rounds)]

    print("| Loader | First epoch, ms | Later epochs, ms | Against timm | Range |")
    print("|---|---|---|---|---|")
    for name in loaders:
        milliseconds = [epoch[name] for epoch in later_epochs]
        ratios = [epoch[name] / epoch["timm"] for epoch in later_epochs]
        print(
            f"| {name} | {first_epoch[name]:.2f} | {median(milliseconds):.2f} "
            f"| {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


def timm_loader(data_dir: Path, size: int) -> EpochLoader:
    """Create timm's training loader, without the prefetcher around it, which normalises on the device."""
    prefetcher = create_loader(
        create_dataset("", root=str(data_dir / "train")),
        input_size=(3, size, size),
        batch_size=BATCH_SIZE,
        is_training=True,
        scale=(CROP_SCALE, 1.0),
        ratio=(1 / CROP_RATIO, CROP_RATIO),
        color_jitter=None,
        interpolation="bicubic",
        num_workers=1,
        device=torch.device("cpu"),
    )
    return lambda: prefetcher.loader


def vitpe_loader(data_dir: Path, size: int, **data_settings: Any) -> EpochLoader:
    """Create vitpe's training loader, without the flips and the normalisation, which are done on the device."""
    augment = {"crop_scale": CROP_SCALE, "crop_ratio": CROP_RATIO}
    data = vitpe.ImageDataModule(data_dir, size, BATCH_SIZE, augment=augment, workers=1, **data_settings)
    loader = data.train_dataloader()

    def next_epoch() -> Iterable[Any]:
        yield from loader.raw_batches()
        loader.set_epoch(loader.epoch + 1)

    return next_epoch


def time_epoch(loaders: dict[str, EpochLoader]) -> dict[str, float]:
    """Run one epoch of each loader, and return its CPU milliseconds per image.

    The loaders take turns, so that a machine that slows down weighs on all alike.
    """
    unfinished = {name: iter(next_epoch()) for name, next_epoch in loaders.items()}
    seconds = dict.fromkeys(loaders, 0.0)
    num_images = dict.fromkeys(loaders, 0)
    while unfinished:
        for name in list(unfinished):
            start_seconds = cpu_seconds()
            batch_sizes = [len(batch[0]) for batch in itertools.islice(unfinished[name], BATCHES_PER_TURN)]
            wait_for_idle_workers()
            seconds[name] += cpu_seconds() - start_seconds
            num_images[name] += sum(batch_sizes)
            if len(batch_sizes) < BATCHES_PER_TURN:
                del unfinished[name]
    return {name: 1000 * seconds[name] / num_images[name] for name in loaders}


def cpu_seconds() -> float:
    """Return the CPU time of this process and of its running workers."""
    workers = psutil.Process().children()
    seconds = time.process_time()
    for worker in workers:
        times = worker.cpu_times()
        seconds += times.user + times.system
    return seconds


def wait_for_idle_workers() -> None:
    """Wait until the workers have read ahead as far as they will."""
    while any(worker.status() != psutil.STATUS_SLEEPING for worker in psutil.Process().children()):
        time.sleep(0.05)


if __name__ == "__main__":
    main()
