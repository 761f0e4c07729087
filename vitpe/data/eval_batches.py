"""Batches of images as they are scored: through timm's evaluation transform, from 0 to 255, and not yet normalised.

`EvalBatches` decodes each image once and transforms it in several ways, such as to every size of a sweep. Each result
is a view of the image. `read_batches` iterates over the batches, with workers and a progress bar.
"""

import logging
import math
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data.transforms_factory import transforms_imagenet_eval
from torch import Tensor
from torchvision.transforms import Lambda

from vitpe.data.decode import AnyImage, MultiChannelImage, UnreadableImage
from vitpe.data.resize import resize_image
from vitpe.data.split import Split
from vitpe.data.value_range import require_decodable
from vitpe.data.workers import default_workers, load_batches
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, check_pixel_limit
from vitpe.utils.console import progress_bar

logger = logging.getLogger(__name__)

_MAX_BATCH_BYTES = 2**30
# timm resizes a whole image before it crops. Past this many pixels, most of them about to be cut, the crop comes first.
_MAX_RESIZED_PIXELS = 2**24


class EvalTransform(NamedTuple):
    """The size and the preprocessing with which a model sees an image."""

    size: Size
    preprocessing: Preprocessing

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the transformed pixels."""
        return getattr(torch, self.preprocessing.decoding.dtype)

    @property
    def bytes_per_image(self) -> int:
        """The memory that one transformed image takes."""
        return self.preprocessing.channels * math.prod(self.size) * self.dtype.itemsize


class EvalBatch(NamedTuple):
    """The images of one batch that could be read.

    Attributes:
        views: The images as NCHW, once for each transform.
        labels: Their labels, as a loss takes them.
        indices: Their indices in the split.
        unreadable: The error message of each image that was left out.
    """

    views: list[Tensor]
    labels: Tensor
    indices: Tensor
    unreadable: list[str]


class EvalBatches:
    """A dataset whose keys are arrays of indices into a split, and whose items are whole `EvalBatch`es.

    Args:
        split: The images. They are refused if a transform's decoding does not suit them.
        transforms: Each image is decoded once, and goes through all of these.
        batch_size: The images in a batch, which is lowered if a batch would take too much memory.
        order: The indices of the images to read, in order. By default, all of them.
    """

    def __init__(
        self, split: Split, transforms: Sequence[EvalTransform], batch_size: int, order: np.ndarray | None = None
    ) -> None:
        for transform in transforms:
            check_pixel_limit(transform.size)
        by_decoding = {transform.preprocessing.decoding: transform.preprocessing for transform in transforms}
        for preprocessing in by_decoding.values():
            require_decodable(split, preprocessing)
        bytes_per_image = sum(transform.bytes_per_image for transform in transforms)

        self.split = split
        self.transforms = transforms
        self.batch_size = min(batch_size, max(_MAX_BATCH_BYTES // bytes_per_image, 1))
        self.order = np.arange(len(split)) if order is None else order
        self._decodings = list(by_decoding)
        self._timm_transforms = [_TimmTransform(transform.size, transform.preprocessing) for transform in transforms]

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def batch_indices(self, batch_number: int) -> np.ndarray:
        """Return the indices of the images in one batch."""
        start = batch_number * self.batch_size
        return self.order[start : start + self.batch_size]

    def __getitem__(self, indices: np.ndarray) -> EvalBatch:
        views = [
            torch.empty(len(indices), transform.preprocessing.channels, *transform.size, dtype=transform.dtype)
            for transform in self.transforms
        ]
        readable_indices: list[int] = []
        unreadable: list[str] = []
        for index in indices.tolist():
            try:
                images = {decoding: self.split.images.open(index, decoding) for decoding in self._decodings}
            except UnreadableImage as error:
                unreadable.append(str(error))
                continue
            row = len(readable_indices)
            for view, timm_transform in zip(views, self._timm_transforms, strict=True):
                view[row] = timm_transform(images[timm_transform.preprocessing.decoding])
            readable_indices.append(index)
        return EvalBatch(
            views=[view[: len(readable_indices)] for view in views],
            labels=self.split.targets(readable_indices),
            indices=torch.tensor(readable_indices).long(),
            unreadable=unreadable,
        )


def read_batches(
    batches: EvalBatches,
    title: str | None,
    workers: int | None,
    device: torch.device,
    unreadable: MutableSequence[str] | None = None,
    numbers: range | None = None,
) -> Iterator[EvalBatch]:
    """Yield each batch that holds a readable image, on the CPU, and log the images that cannot be read.

    Args:
        batches: What to read.
        title: The title of the progress bar, or None for no bar.
        workers: The number of processes that decode. With None, it follows from the cores and the device.
        device: Where the batches will be used.
        unreadable: The error message of each image that cannot be read is appended to this.
        numbers: Read only these batches. It is then no error if none of them holds a readable image.
    """
    batch_numbers = range(len(batches)) if numbers is None else numbers
    if workers is None:
        workers = default_workers(device, len(batch_numbers))
    has_read_an_image = False
    with progress_bar() as bar:
        task = bar.add_task(title or "", total=len(batches.order), detail="images", visible=title is not None)
        for batch in load_batches(batches, map(batches.batch_indices, batch_numbers), workers, device):
            for problem in batch.unreadable:
                logger.warning(f"Left out {problem}")
            if unreadable is not None:
                unreadable.extend(batch.unreadable)
            if len(batch.indices):
                has_read_an_image = True
                yield copy_from_shared_memory(batch)
            # Where the ranks take turns at the batches, the bar counts the other ranks' images too.
            bar.advance(task, (len(batch.indices) + len(batch.unreadable)) * batch_numbers.step)
    if not has_read_an_image and numbers is None:
        raise batches.split.nothing_readable_error()


def read_all_images(split: Split, transform: EvalTransform) -> Tensor:
    """Return all the readable images of a small split, transformed, as one NCHW tensor."""
    batches = EvalBatches(split, [transform], batch_size=len(split))
    views = [batch.views[0] for batch in read_batches(batches, "Reading", workers=0, device=torch.device("cpu"))]
    return torch.cat(views)


def copy_from_shared_memory(batch: EvalBatch) -> EvalBatch:
    """Return a batch that can be kept. A tensor from a worker holds a file open, and a process may have only 1,024."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.clone() if tensor.is_shared() else tensor

    return EvalBatch([copy(view) for view in batch.views], copy(batch.labels), copy(batch.indices), batch.unreadable)


class _TimmTransform:
    """timm's evaluation transform without its normalisation, for an image of any shape and any number of channels."""

    def __init__(self, size: Size, preprocessing: Preprocessing) -> None:
        self.size = size
        self.preprocessing = preprocessing
        self._rgb_transform = self._create_transform(preprocessing.mean)
        self._channel_transforms = [self._create_transform([mean]) for mean in preprocessing.mean]

    def __call__(self, image: AnyImage) -> Tensor:
        if not isinstance(image, MultiChannelImage):
            return self._rgb_transform(self._prepare_thin_image(image))
        channels = [
            transform(self._prepare_thin_image(channel))
            for transform, channel in zip(self._channel_transforms, image.channels, strict=True)
        ]
        # Pillow does not clip floats, which a filter's overshoot can take out of the range.
        return torch.cat(channels).clamp(0, 255)

    def _create_transform(self, mean: Sequence[float]) -> Callable[[AnyImage], Tensor]:
        """Create timm's transform. It uses `mean` only as the colour of a border."""
        settings = self.preprocessing.timm_fields() | {"mean": mean}
        transform = transforms_imagenet_eval(self.size, normalize=False, **settings)
        if self.preprocessing.crop_rounding == "down":
            # This goes between timm's resize and its crop, which is then left only to pad.
            transform.transforms.insert(1, Lambda(partial(_center_crop_rounding_down, self.size)))
        return transform

    def _prepare_thin_image(self, image: Image.Image) -> AnyImage:
        """Resize or crop an image that is so thin that timm's transform would fail. Return any other unchanged."""
        crop_mode = self.preprocessing.crop_mode
        width, height = image.size
        frame_height, frame_width = self.preprocessing.resized_size(self.size)
        scales = (frame_height / height, frame_width / width)

        if crop_mode == "border":
            scale = min(scales)
            # timm would round the shorter side to no pixels at all.
            if min(height, width) * scale <= 0.5:
                size = (max(round(height * scale), 1), max(round(width * scale), 1))
                return resize_image(image, size, self.preprocessing.interpolation)
        elif crop_mode == "center":
            scale = max(scales)
            if height * width * scale**2 > max(_MAX_RESIZED_PIXELS, 4 * frame_height * frame_width):
                top = max(height - math.ceil(frame_height / scale), 0) // 2
                left = max(width - math.ceil(frame_width / scale), 0) // 2
                return image.crop((left, top, width - left, height - top))
        return image


def _center_crop_rounding_down(size: Size, image: Image.Image) -> Image.Image:
    """Crop the centre as transformers does, where timm would round the offset to the nearest pixel."""
    height = min(size[0], image.height)
    width = min(size[1], image.width)
    top = (image.height - height) // 2
    left = (image.width - width) // 2
    return image.crop((left, top, left + width, top + height))
