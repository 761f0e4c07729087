"""Batches of uint8 images. A worker makes a whole batch, from nothing but its plan."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data.transforms_factory import transforms_imagenet_eval
from torch import Tensor
from torch.utils.data import Dataset

from vitpe.console import progress_bar, warn
from vitpe.data.config import AugmentConfig
from vitpe.data.crops import draw_boxes
from vitpe.data.loader import batch_loader
from vitpe.data.split import Split
from vitpe.data.timetable import Plan
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size


class RawBatch(NamedTuple):
    """NHWC training images, either cropped to `size` already or whole, with the `boxes` to cut on the device."""

    images: Tensor
    labels: Tensor
    boxes: Tensor | None
    size: Size
    seed: int
    weight: float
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


class TrainBatches(Dataset[RawBatch]):
    def __init__(self, split: Split, config: AugmentConfig, preprocessing: Preprocessing) -> None:
        self.split, self.config, self.preprocessing = split, config, preprocessing

    def __getitem__(self, plan: Plan) -> RawBatch:
        rng = np.random.default_rng([plan.seed, 0])
        shape = None if self.preprocessing.crop_mode == "squash" else plan.size
        if self.split.stacked and len(plan.indices):
            pixels = self.split.images[plan.indices]
            boxes = torch.tensor(draw_boxes(self.split.shapes_of(plan.indices), shape, self.config, rng))
            labels = torch.from_numpy(self.split.labels[plan.indices])
            return RawBatch(torch.from_numpy(pixels), labels, boxes.float(), plan.size, plan.seed, plan.weight, [])

        kernel = Image.Resampling[self.preprocessing.interpolation.upper()]
        pixels = np.empty((len(plan.indices), *plan.size, 3), np.uint8)
        kept: list[int] = []
        unreadable: list[str] = []
        for index, image in self.split.readable(plan.indices, unreadable):
            box = draw_boxes(np.array([image.size[::-1]]), shape, self.config, rng)[0].reshape(2, 2)
            left, top, right, bottom = (box.cumsum(0).clip(0, 1) * image.size).flat
            pixels[len(kept)] = image.resize(plan.size[::-1], kernel, box=(left, top, right, bottom))
            kept.append(index)
        if not kept:
            # Every rank must take every step, so a blank that counts for nothing stands in.
            blank = torch.zeros(1, *plan.size, 3, dtype=torch.uint8)
            return RawBatch(blank, torch.zeros(1, dtype=torch.long), None, plan.size, plan.seed, 0.0, unreadable)
        images, labels = torch.from_numpy(pixels[: len(kept)]), torch.from_numpy(self.split.labels[kept])
        return RawBatch(images, labels, None, plan.size, plan.seed, plan.weight, unreadable)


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
        for index, image in self.split.readable(indices, unreadable):
            for view, transform in zip(views, self.transforms, strict=True):
                view[len(kept)] = transform(image)
            kept.append(index)
        labels = torch.from_numpy(self.split.labels[kept])
        return ViewBatch([view[: len(kept)] for view in views], labels, torch.tensor(kept).long(), unreadable)


def read_batches(
    batches: ViewBatches,
    title: str,
    workers: int | None,
    device: torch.device,
    unreadable: list[str] | None = None,
    numbers: range | None = None,
) -> Iterator[ViewBatch]:
    """The batches that hold an image, under a progress bar. Bad files are named, and added to `unreadable`.

    With `numbers`, only those batches are read, and it is no error if they hold nothing.
    """
    found, wanted = False, range(len(batches)) if numbers is None else numbers
    with progress_bar() as bar:
        task = bar.add_task(title, total=len(batches.order), detail="images")
        for batch in batch_loader(batches, workers, device, len(wanted), sampler=wanted):
            for problem in batch.unreadable:
                warn(f"Left out {problem}")
            if unreadable is not None:
                unreadable += batch.unreadable
            if len(batch.indices):
                found = True
                yield batch
            bar.advance(task, (len(batch.indices) + len(batch.unreadable)) * wanted.step)
    if not found and numbers is None:
        raise nothing_readable(batches.split)


def nothing_readable(split: Split) -> UserError:
    return UserError(f"No image of '{split.name}' can be read. They are named above.")


def read_view(split: Split, view: View) -> Tensor:
    """All of a small split, as NCHW."""
    batches = read_batches(ViewBatches(split, [view], len(split)), "Reading", 0, torch.device("cpu"))
    return torch.cat([batch.views[0] for batch in batches])
