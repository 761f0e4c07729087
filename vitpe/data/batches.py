"""Batches of uint8 images. A worker makes a whole batch, from nothing but its plan."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data.transforms_factory import transforms_imagenet_eval
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from vitpe.console import note, progress_bar
from vitpe.data.config import AugmentConfig
from vitpe.data.crops import draw_boxes
from vitpe.data.decode import UnreadableImage
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size


class Plan(NamedTuple):
    indices: np.ndarray
    size: Size
    seed: int


class RawBatch(NamedTuple):
    """NHWC training images, either cropped to `size` already or whole, with the `boxes` to cut on the device."""

    images: Tensor
    labels: Tensor
    boxes: Tensor | None
    size: Size
    seed: int
    unreadable: list[str]


class View(NamedTuple):
    """One way to show an image to a model."""

    size: Size
    preprocessing: Preprocessing


class ViewBatch(NamedTuple):
    """The same images, as NCHW, in each view."""

    views: list[Tensor]
    labels: Tensor
    indices: Tensor
    unreadable: list[str]


class EpochPlans(Sampler[Plan]):
    """An epoch's batches, which depend on the seed and the epoch alone, so that a resumed run repeats them."""

    def __init__(self, count: int, batch_size: int, size: Size, seed: int) -> None:
        self.count, self.batch_size, self.size, self.seed = count, batch_size, size, seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def __iter__(self) -> Iterator[Plan]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = rng.permutation(self.count)
        for start in range(0, self.count, self.batch_size):
            yield Plan(order[start : start + self.batch_size], self.size, int(rng.integers(2**62)))


class TrainBatches(Dataset[RawBatch]):
    def __init__(self, split: Split, config: AugmentConfig, preprocessing: Preprocessing) -> None:
        self.split, self.config, self.preprocessing = split, config, preprocessing

    def __getitem__(self, plan: Plan) -> RawBatch:
        rng = np.random.default_rng([plan.seed, 0])
        shape = None if self.preprocessing.crop_mode == "squash" else plan.size
        if self.split.stacked:
            pixels = self.split.images[plan.indices]
            boxes = draw_boxes(np.tile(pixels.shape[1:3], (len(pixels), 1)), shape, self.config, rng)
            labels = torch.from_numpy(self.split.labels[plan.indices])
            return RawBatch(torch.from_numpy(pixels), labels, torch.tensor(boxes).float(), plan.size, plan.seed, [])

        kernel = Image.Resampling[self.preprocessing.interpolation.upper()]
        pixels = np.empty((len(plan.indices), *plan.size, 3), np.uint8)
        kept: list[int] = []
        unreadable: list[str] = []
        for index, image in _readable(self.split, plan.indices, unreadable):
            box = draw_boxes(np.array([image.size[::-1]]), shape, self.config, rng)[0].reshape(2, 2)
            left, top, right, bottom = (box.cumsum(0).clip(0, 1) * image.size).flat
            pixels[len(kept)] = image.resize(plan.size[::-1], kernel, box=(left, top, right, bottom))
            kept.append(index)
        labels = torch.from_numpy(self.split.labels[kept])
        return RawBatch(torch.from_numpy(pixels[: len(kept)]), labels, None, plan.size, plan.seed, unreadable)


class ViewBatches(Dataset[ViewBatch]):
    """Each image is decoded once, and goes through timm's own evaluation transform for every view."""

    def __init__(self, split: Split, views: Sequence[View], batch_size: int, order: np.ndarray | None = None) -> None:
        self.split, self.views, self.batch_size = split, views, batch_size
        self.order = np.arange(len(split)) if order is None else order
        self.transforms = [
            transforms_imagenet_eval(size, normalize=False, **asdict(preprocessing)) for size, preprocessing in views
        ]

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def __getitem__(self, number: int) -> ViewBatch:
        indices = self.order[number * self.batch_size : (number + 1) * self.batch_size]
        views = [torch.empty(len(indices), 3, *view.size, dtype=torch.uint8) for view in self.views]
        kept: list[int] = []
        unreadable: list[str] = []
        for index, image in _readable(self.split, indices, unreadable):
            for view, transform in zip(views, self.transforms, strict=True):
                view[len(kept)] = transform(image)
            kept.append(index)
        labels = torch.from_numpy(self.split.labels[kept])
        return ViewBatch([view[: len(kept)] for view in views], labels, torch.tensor(kept).long(), unreadable)


def read_batches(
    batches: ViewBatches, title: str, workers: int | None, device: torch.device, unreadable: list[str] | None = None
) -> Iterator[ViewBatch]:
    """The batches that hold an image, under a progress bar. Bad files are named, and added to `unreadable`."""
    found = False
    with progress_bar() as bar:
        task = bar.add_task(title, total=len(batches.order), detail="images")
        for batch in batch_loader(batches, workers, device):
            for problem in batch.unreadable:
                note(f"Left out {problem}")
            if unreadable is not None:
                unreadable += batch.unreadable
            if len(batch.indices):
                found = True
                yield batch
            bar.advance(task, len(batch.indices) + len(batch.unreadable))
    if not found:
        raise UserError(f"No image of '{batches.split.name}' can be read. They are named above.")


def read_view(split: Split, view: View) -> Tensor:
    """All of a small split, as NCHW."""
    batches = read_batches(ViewBatches(split, [view], len(split)), "Reading", 0, torch.device("cpu"))
    return torch.cat([batch.views[0] for batch in batches])


def _readable(split: Split, indices: np.ndarray, unreadable: list[str]) -> Iterator[tuple[int, Image.Image]]:
    for index in indices.tolist():
        try:
            yield index, split.image(index)
        except UnreadableImage as error:
            unreadable.append(str(error))


def batch_loader(batches: Any, workers: int | None, device: torch.device, **options: Any) -> DataLoader[Any]:
    """With `workers` unset: none on a CPU, whose cores the model needs, and else nearly one per core."""
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = 0 if device.type == "cpu" else min(cores - 1, 16, len(options.get("sampler", batches)) // 4)
    return DataLoader(
        batches,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
        # A loader without a generator of its own draws from the global one, and so shifts dropout's draws.
        generator=torch.Generator(),
        **options,
    )


def _unchanged(batch: Any) -> Any:
    return batch
