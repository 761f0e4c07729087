"""Making a training batch: a worker decodes and crops it from nothing but its plan, and the device augments it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitpe.data.augment import apply_augmentation, draw_augmentation, draw_crop_boxes
from vitpe.data.cache import ImageCache
from vitpe.data.config import AugmentConfig
from vitpe.data.decode import UnreadableImage
from vitpe.data.resize import resized_crop
from vitpe.data.sampler import BatchPlan
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray
from vitpe.data.user_transform import UserTransform, seed_global_rngs
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size
from vitpe.utils import host
from vitpe.utils.hardware import to_device

# The label that torch's cross-entropy ignores.
IGNORE_INDEX = -100
# Larger images cost more to copy to the device whole than to crop on the host.
_MAX_PIXELS_CROPPED_ON_DEVICE = 128 * 128
_NUM_TRIAL_IMAGES = 8

AugmentFunction = Callable[..., tuple[Tensor, Tensor]]


class RawBatch(NamedTuple):
    """A batch before augmentation, with the `size`, `seed` and `loss_weight` of its plan.

    Attributes:
        images: NHWC pixels, either cropped to `size` already or whole. A user's transform may have normalised them.
        boxes: For whole images, the crops to cut on the device.
        unreadable: A message for each image that was left out.
        is_placeholder: No image could be read. Every rank must take every step, so a black one of no weight stands in.
    """

    images: Tensor
    labels: Tensor
    boxes: Tensor | None
    size: Size
    seed: int
    loss_weight: float
    unreadable: list[str]
    is_placeholder: bool = False


@dataclass
class TrainBatches:
    """A dataset whose keys are `BatchPlan`s, and whose items are whole batches.

    Attributes:
        num_classes: How many classes the labels choose from.
        sizes: The run's training sizes. Only the largest is blurred, and it decides how far a file is shrunk.
        cache: Where decoded images are kept for later epochs.
        transform: Takes the place of the crop and of the augmentation, and so of `config`.
    """

    split: Split
    config: AugmentConfig
    preprocessing: Preprocessing
    num_classes: int
    sizes: Sequence[Size] = ()
    cache: ImageCache | None = None
    transform: UserTransform | None = None

    @property
    def is_decoded(self) -> bool:
        """Whether the images are pixels already, in memory or in a cache on disk."""
        return isinstance(self.split.images, ImageArray)

    @property
    def is_preloaded(self) -> bool:
        """Whether the images are pixels in memory."""
        return isinstance(self.split.images, ImageArray) and not self.split.images.is_memory_mapped

    @property
    def crops_on_device(self) -> bool:
        """Whether whole images are sent to the device, and cropped there."""
        stack = self.split.stacked_images
        if stack is None or self.transform is not None:
            return False
        return stack.is_memory_mapped or math.prod(stack.pixels.shape[1:3]) <= _MAX_PIXELS_CROPPED_ON_DEVICE

    @cached_property
    def min_side(self) -> int | None:
        """The shortest side that a file may be shrunk to as it is decoded, at which no crop has to be enlarged."""
        if not self.sizes or self.transform is not None or self.preprocessing.interpolation == "nearest":
            return None
        longest_side = max(map(max, self.sizes))
        narrowest_crop = math.sqrt(self.config.crop_scale / self.config.crop_ratio)
        # With a factor of two left for the resizing, the cruder filter of the first step does not show.
        return math.ceil(longest_side * max(1 / narrowest_crop, 2))

    def __getitem__(self, plan: BatchPlan) -> RawBatch:
        rng = np.random.default_rng([plan.seed, 0])
        crop_shape = None if self.preprocessing.crop_mode == "squash" else plan.size
        stack = self.split.stacked_images
        if stack and self.crops_on_device:
            boxes = torch.tensor(
                draw_crop_boxes(stack.image_shapes(plan.indices), crop_shape, self.config, rng)
            ).float()
            images = torch.from_numpy(stack.pixels[plan.indices])
            labels = self.split.targets(plan.indices)
            return RawBatch(images, labels, boxes, plan.size, plan.seed, plan.loss_weight, unreadable=[])
        if self.transform is None:
            return self._crop_on_host(plan, crop_shape, rng)
        with seed_global_rngs(plan.seed):
            return self._crop_on_host(plan, crop_shape, rng)

    def check_transform(self, size: Size) -> None:
        """Try any transform on a few images, so that a mistake is one line here, and not a worker's traceback."""
        if self.transform is None:
            return
        readable = self.split.iter_readable(np.arange(len(self.split)), [], self.preprocessing.decoding)
        with seed_global_rngs(0):
            for _, image in itertools.islice(readable, _NUM_TRIAL_IMAGES):
                self.transform.check_scale(self.transform(np.asarray(image), size), self.preprocessing)

    @property
    def _is_normalized_on_host(self) -> bool:
        return self.transform is not None and self.transform.normalizes

    def _crop_on_host(self, plan: BatchPlan, crop_shape: Size | None, rng: np.random.Generator) -> RawBatch:
        image_shape = (*plan.size, self.preprocessing.channels)
        dtype = "float32" if self._is_normalized_on_host else self.preprocessing.decoding.dtype
        pixels = np.empty((len(plan.indices), *image_shape), dtype)
        readable: list[int] = []
        unreadable: list[str] = []
        may_cache = self.cache is not None and not host.is_short_of_memory()
        for index in plan.indices.tolist():
            try:
                image = self._load_image(index, may_cache)
            except UnreadableImage as error:
                unreadable.append(str(error))
                continue
            if self.transform is None:
                box = draw_crop_boxes(np.array([image.shape[:2]]), crop_shape, self.config, rng)[0]
                pixels[len(readable)] = resized_crop(image, box, plan.size, self.preprocessing.interpolation)
            else:
                pixels[len(readable)] = self.transform(image, plan.size)
            readable.append(index)

        if not readable:
            images = torch.zeros(1, *image_shape, dtype=torch.uint8)
            labels = torch.full_like(self.split.targets([0]), 0 if self.split.multi_label else IGNORE_INDEX)
            return RawBatch(images, labels, None, plan.size, plan.seed, 0.0, unreadable, is_placeholder=True)
        images = torch.from_numpy(pixels[: len(readable)])
        if images.is_floating_point() and not self._is_normalized_on_host:
            images.clamp_(0, 255)
        return RawBatch(images, self.split.targets(readable), None, plan.size, plan.seed, plan.loss_weight, unreadable)

    def _load_image(self, index: int, may_cache: bool) -> np.ndarray:
        """Return an image's pixels from the cache, or else decode it."""
        pixels = self.cache.get(index) if self.cache else None
        if pixels is None:
            pixels = self.split.images.open_array(index, self.preprocessing.decoding, self.min_side)
            pixels = pixels.astype(self.preprocessing.decoding.dtype, copy=False)
            if self.cache and may_cache:
                self.cache.add(index, pixels)
        return pixels

    def finish(self, batch: RawBatch, compiled_augment: AugmentFunction | None = None) -> tuple[Tensor, Tensor]:
        """Augment and normalize a batch on the device that it is on, and return its NCHW images and its labels."""
        if self._is_normalized_on_host and not batch.is_placeholder:
            return batch.images.permute(0, 3, 1, 2), batch.labels
        if batch.is_placeholder or self.transform is not None:
            return self.preprocessing.normalize(batch.images.permute(0, 3, 1, 2)), batch.labels
        is_largest_size = all(math.prod(size) <= math.prod(batch.size) for size in self.sizes)
        config = self.config if is_largest_size else replace(self.config, blur=0)
        draws = to_device(draw_augmentation(len(batch.labels), batch.size, config, batch.seed), batch.images.device)
        # An empty tensor carries the output size, so that a compiled graph can treat it as dynamic.
        frame = batch.images.new_empty(*batch.size, 0)
        tensors = (batch.images, batch.labels, batch.boxes, draws, frame)
        if compiled_augment is not None:
            return compiled_augment(*tensors)
        return apply_augmentation(*tensors, config, self.preprocessing, self.num_classes)

    def augment(
        self, pixels: Tensor, labels: Tensor, boxes: Tensor | None, draws: Tensor, frame: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply the random draws, in a form that compiles. An unblurred size draws zeros, and so shares the graph."""
        return apply_augmentation(
            pixels, labels, boxes, draws, frame, self.config, self.preprocessing, self.num_classes
        )
