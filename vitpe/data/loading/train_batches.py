"""Training batches. A worker makes a whole one, from nothing but its plan, and the device finishes it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitpe.data.config import AugmentConfig
from vitpe.data.images.arrays import ImageArray
from vitpe.data.images.decode import UnreadableImage
from vitpe.data.loading.memory import ImageCache
from vitpe.data.loading.schedule import BatchPlan
from vitpe.data.split import Split
from vitpe.data.transforms.augment import apply_draws, draw_augmentation
from vitpe.data.transforms.crops import draw_boxes
from vitpe.data.transforms.resize import resized_crop
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size
from vitpe.utils import host
from vitpe.utils.hardware import to_device

# The label that torch's cross-entropy passes over.
IGNORED = -100
# Larger images cost more to copy to the device whole than to crop on the host.
_MAX_PIXELS_CROPPED_ON_DEVICE = 128 * 128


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
    """A data set whose keys are `BatchPlan`s, and whose items are whole batches.

    Attributes:
        classes: How many classes the labels choose from.
        sizes: The run's training sizes. Only the largest is blurred, and it decides how far a file is shrunk.
        cache: Where decoded images are kept for later epochs.
    """

    split: Split
    config: AugmentConfig
    preprocessing: Preprocessing
    classes: int
    sizes: Sequence[Size] = ()
    cache: ImageCache | None = None

    @property
    def is_decoded(self) -> bool:
        return isinstance(self.split.images, ImageArray)

    @property
    def is_preloaded(self) -> bool:
        return isinstance(self.split.images, ImageArray) and not self.split.images.mapped

    @property
    def crops_on_device(self) -> bool:
        stack = self.split.stack
        if stack is None:
            return False
        return stack.mapped or math.prod(stack.pixels.shape[1:3]) <= _MAX_PIXELS_CROPPED_ON_DEVICE

    @cached_property
    def min_side(self) -> int | None:
        """The least side that a file may be shrunk to as it is decoded, at which no crop has to be enlarged."""
        if not self.sizes or self.preprocessing.interpolation == "nearest":
            return None
        narrowest_crop = math.sqrt(self.config.crop_scale / self.config.crop_ratio)
        # With a factor of two left for the resizing, the cruder filter of the first step does not show.
        return math.ceil(max(map(max, self.sizes)) * max(1 / narrowest_crop, 2))

    def __getitem__(self, plan: BatchPlan) -> RawBatch:
        rng = np.random.default_rng([plan.seed, 0])
        shape = None if self.preprocessing.crop_mode == "squash" else plan.size
        stack = self.split.stack
        if stack and self.crops_on_device:
            boxes = torch.tensor(draw_boxes(stack.shapes_of(plan.indices), shape, self.config, rng)).float()
            whole = torch.from_numpy(stack.pixels[plan.indices])
            return RawBatch(whole, self.split.targets(plan.indices), boxes, plan.size, plan.seed, plan.weight, [])

        pixels = np.empty(
            (len(plan.indices), *plan.size, self.preprocessing.channels), self.preprocessing.decoding.dtype
        )
        kept: list[int] = []
        unreadable: list[str] = []
        may_cache = self.cache is not None and not host.is_short_of_memory()
        for index in plan.indices.tolist():
            try:
                image = self._open(index, may_cache)
            except UnreadableImage as error:
                unreadable.append(str(error))
                continue
            box = draw_boxes(np.array([image.shape[:2]]), shape, self.config, rng)[0]
            pixels[len(kept)] = resized_crop(image, box, plan.size, self.preprocessing.interpolation)
            kept.append(index)
        if kept:
            images = torch.from_numpy(pixels[: len(kept)])
            if images.is_floating_point():
                images.clamp_(0, 255)
            return RawBatch(images, self.split.targets(kept), None, plan.size, plan.seed, plan.weight, unreadable)
        labels = torch.full_like(self.split.targets([0]), 0 if self.split.multi_label else IGNORED)
        images = torch.zeros(1, *pixels.shape[1:], dtype=torch.uint8)
        return RawBatch(images, labels, None, plan.size, plan.seed, 0.0, unreadable, blank=True)

    def _open(self, index: int, may_cache: bool) -> np.ndarray:
        """Return an image's pixels from the cache, or else decode it."""
        pixels = self.cache.get(index) if self.cache else None
        if pixels is None:
            pixels = self.split.images.open_array(index, self.preprocessing.decoding, self.min_side)
            pixels = pixels.astype(self.preprocessing.decoding.dtype, copy=False)
            if self.cache and may_cache:
                self.cache.add(index, pixels)
        return pixels

    def finish(
        self, batch: RawBatch, compiled: Callable[..., tuple[Tensor, Tensor]] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Augment and normalise, on the device that the batch is on. `compiled` is `apply`, compiled."""
        if batch.blank:
            return self.preprocessing.normalize(batch.images.permute(0, 3, 1, 2)), batch.labels
        is_largest = all(math.prod(size) <= math.prod(batch.size) for size in self.sizes)
        config = self.config if is_largest else replace(self.config, blur=0)
        draws = to_device(draw_augmentation(len(batch.labels), batch.size, config, batch.seed), batch.images.device)
        tensors = (batch.images, batch.labels, batch.boxes, draws, batch.images.new_empty(*batch.size, 0))
        return compiled(*tensors) if compiled else apply_draws(*tensors, config, self.preprocessing, self.classes)

    def apply(
        self, pixels: Tensor, labels: Tensor, boxes: Tensor | None, draws: Tensor, frame: Tensor
    ) -> tuple[Tensor, Tensor]:
        """What is compiled. A size that is not blurred draws strengths of zero, and so shares the graph."""
        return apply_draws(pixels, labels, boxes, draws, frame, self.config, self.preprocessing, self.classes)
