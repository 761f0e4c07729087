"""Batches of uint8 training images. A worker makes a whole batch, from nothing but its plan."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from vitpe.data.config import AugmentConfig
from vitpe.data.loading.schedule import BatchPlan
from vitpe.data.split import Split
from vitpe.data.transforms.crops import draw_boxes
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


class TrainBatches(Dataset[RawBatch]):
    def __init__(self, split: Split, config: AugmentConfig, preprocessing: Preprocessing) -> None:
        self.split, self.config, self.preprocessing = split, config, preprocessing

    def __getitem__(self, plan: BatchPlan) -> RawBatch:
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
