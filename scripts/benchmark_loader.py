"""The host's CPU time for each training image: vitpe's loader beside timm's `create_loader`, on the same JPEG files.

    python scripts/benchmark_loader.py --data flowers --images 3000

--data has class folders under train/. Each loader has one worker, and makes uint8 batches of random resized crops,
which is all that the host does when a GPU trains. The time is that of the worker and of this process together.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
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
Epoch = Callable[[], Iterable[Any]]


def timm_epochs(data: Path, size: int) -> Epoch:
    loader = create_loader(
        create_dataset("", root=str(data / "train")),
        (3, size, size),
        BATCH_SIZE,
        is_training=True,
        scale=(CROP_SCALE, 1.0),
        ratio=(1 / CROP_RATIO, CROP_RATIO),
        color_jitter=None,
        interpolation="bicubic",
        num_workers=1,
        device=torch.device("cpu"),
    )
    # Without the prefetcher around it, which normalises on the device.
    return lambda: loader.loader


def vitpe_epochs(data: Path, size: int, **keys: Any) -> Epoch:
    augment = {"crop_scale": CROP_SCALE, "crop_ratio": CROP_RATIO}
    loader = vitpe.ImageDataModule(data, size, BATCH_SIZE, augment=augment, workers=1, **keys).train_dataloader()

    def next_epoch() -> Iterable[Any]:
        # Without the flips and the normalisation, which are done on the device.
        yield from loader.raw_batches()
        loader.set_epoch(loader.epoch + 1)

    return next_epoch


def cpu_seconds() -> float:
    """Return the CPU time of this process and of its running workers."""
    workers = psutil.Process().children()
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


def idle_cpu_seconds() -> float:
    """Return `cpu_seconds` once the workers have read ahead as far as they will."""
    while any(worker.status() != psutil.STATUS_SLEEPING for worker in psutil.Process().children()):
        time.sleep(0.05)
    return cpu_seconds()


def milliseconds_per_image(loaders: dict[str, Epoch]) -> dict[str, float]:
    """Time one epoch of each loader. They take turns, so that a machine that slows down weighs on all alike."""
    epochs = {name: iter(epoch()) for name, epoch in loaders.items()}
    seconds = dict.fromkeys(loaders, 0.0)
    images = dict.fromkeys(loaders, 0)
    while epochs:
        for name in list(epochs):
            started = cpu_seconds()
            counts = [len(batch[0]) for batch in itertools.islice(epochs[name], BATCHES_PER_TURN)]
            seconds[name] += idle_cpu_seconds() - started
            images[name] += sum(counts)
            if len(counts) < BATCHES_PER_TURN:
                del epochs[name]
    return {name: 1000 * seconds[name] / images[name] for name in loaders}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=3, help="epochs of each loader after its first")
    parser.add_argument("--images", type=int, default=3000, help="how many of the files to use")
    options = parser.parse_args()
    torch.set_num_threads(1)
    # vitpe's commands do this. Here timm's loader gains by it too.
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        link_sample(options.data, Path(folder), options.images)
        report(Path(folder), options.size, options.rounds)


def link_sample(data: Path, folder: Path, count: int) -> None:
    """Link a seeded sample of the training files into `folder`, with one more as its validation split."""
    first, *files = random.Random(0).sample(sorted(data.glob("train/*/*")), count + 1)
    for split, own in (("val", [first]), ("train", files)):
        for file in own:
            link = folder / split / file.parent.name / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())


def report(data: Path, size: int, rounds: int) -> None:
    loaders = {
        "timm": timm_epochs(data, size),
        "vitpe, with `data.memory_gb: 0`": vitpe_epochs(data, size, memory_gb=0),
        "vitpe, by default": vitpe_epochs(data, size),
    }
    first, *later = (milliseconds_per_image(loaders) for _ in range(1 + rounds))
    print("| Loader | First epoch, ms | Later epochs, ms | Against timm | Range |\n|---|---|---|---|---|")
    for name in loaders:
        ratios = [epoch[name] / epoch["timm"] for epoch in later]
        print(
            f"| {name} | {first[name]:.2f} | {statistics.median(epoch[name] for epoch in later):.2f} "
            f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


if __name__ == "__main__":
    main()
