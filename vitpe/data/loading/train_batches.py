"""Training batches. A worker makes a whole one in uint8, from nothing but its plan, and the device finishes it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitpe.data.config import AugmentConfig
from vitpe.data.loading.schedule import BatchPlan
from vitpe.data.split import Split
from vitpe.data.transforms.augment import apply_draws, draw_augmentation
from vitpe.data.transforms.crops import draw_boxes
from vitpe.data.transforms.resize import resize_image
from vitpe.hardware import to_device
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size

# The label that torch's cross-entropy passes over.
IGNORED = -100


class RawBatch(NamedTuple):
    """NHWC images, either cropped to `size` already or whole, with the `boxes` to cut on the device.

    Every rank must take every step, so where no image can be read, a `blank` that counts for nothing stands in.
    """

    images: Tensor
    labels: Tensor
    boxes: Tensor | None
    size: Size
    seed: int
    weight: float
    unreadable: list[str]
    blank: bool = False


@dataclass
class TrainBatches:
    """`classes` is how many the labels choose from. Only images of `largest` pixels or more are blurred."""

    split: Split
    config: AugmentConfig
    preprocessing: Preprocessing
    classes: int
    largest: int = 0

    def __getitem__(self, plan: BatchPlan) -> RawBatch:
        rng = np.random.default_rng([plan.seed, 0])
        shape = None if self.preprocessing.crop_mode == "squash" else plan.size
        if stack := self.split.stack:
            boxes = torch.tensor(draw_boxes(stack.shapes_of(plan.indices), shape, self.config, rng)).float()
            whole, own = torch.from_numpy(stack.pixels[plan.indices]), self.split.targets(plan.indices)
            return RawBatch(whole, own, boxes, plan.size, plan.seed, plan.weight, [])

        pixels = np.zeros((len(plan.indices), *plan.size, self.preprocessing.channels), np.uint8)
        kept: list[int] = []
        unreadable: list[str] = []
        for index, image in self.split.readable(plan.indices, unreadable, self.preprocessing.decoding):
            box = draw_boxes(np.array([image.size[::-1]]), shape, self.config, rng)[0].reshape(2, 2)
            corners = tuple((box.cumsum(0).clip(0, 1) * image.size).flat)
            pixels[len(kept)] = np.asarray(resize_image(image, plan.size, self.preprocessing.interpolation, corners))
            kept.append(index)
        images, own = torch.from_numpy(pixels[: len(kept) or 1]), self.split.targets(kept or [0])
        own, weight = (own, plan.weight) if kept else (torch.full_like(own, 0 if own.ndim == 2 else IGNORED), 0.0)
        return RawBatch(images, own, None, plan.size, plan.seed, weight, unreadable, blank=not kept)

    def finish(
        self, batch: RawBatch, compiled: Callable[..., tuple[Tensor, Tensor]] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Augment and normalise, on the device that the batch is on. `compiled` is `apply`, compiled."""
        if batch.blank:
            return self.preprocessing.normalise(batch.images.permute(0, 3, 1, 2)), batch.labels
        config = self.config if batch.size[0] * batch.size[1] >= self.largest else replace(self.config, blur=0)
        draws = to_device(draw_augmentation(len(batch.labels), batch.size, config, batch.seed), batch.images.device)
        tensors = (batch.images, batch.labels, batch.boxes, draws, batch.images.new_empty(*batch.size, 0))
        return compiled(*tensors) if compiled else apply_draws(*tensors, config, self.preprocessing, self.classes)

    def apply(
        self, pixels: Tensor, labels: Tensor, boxes: Tensor | None, draws: Tensor, frame: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What is compiled. A size that is not blurred draws strengths of zero, and so shares the graph."""
        return apply_draws(pixels, labels, boxes, draws, frame, self.config, self.preprocessing, self.classes)
