"""Images as they are scored: from 0 to 255, through timm's own evaluation transform."""

import logging
import math
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data.transforms_factory import transforms_imagenet_eval
from torch import Tensor
from torchvision.transforms import Lambda

from vitpe.data.depth import require_decodable
from vitpe.data.images.bands import MultiChannelImage, Picture
from vitpe.data.images.decode import UnreadableImage
from vitpe.data.loading.workers import default_workers, load_batches
from vitpe.data.split import Split
from vitpe.data.transforms.resize import resize_image
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, check_pixels
from vitpe.utils.console import progress_bar

logger = logging.getLogger(__name__)

_BATCH_BYTES = 2**30
# timm resizes a whole image before it crops. Past this many pixels, most of them about to be cut, the crop comes first.
_MOST_RESIZED = 2**24


class EvalTransform(NamedTuple):
    """One way to show an image to a model."""

    size: Size
    preprocessing: Preprocessing

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.preprocessing.decoding.dtype)

    @property
    def bytes_per_image(self) -> int:
        return self.preprocessing.channels * math.prod(self.size) * self.dtype.itemsize


class ViewBatch(NamedTuple):
    """The same images, as NCHW, in each view."""

    views: list[Tensor]
    labels: Tensor
    indices: Tensor
    unreadable: list[str]


class ViewBatches:
    """Each image is decoded once, and goes through timm's own evaluation transform for every view."""

    def __init__(
        self, split: Split, views: Sequence[EvalTransform], batch_size: int, order: np.ndarray | None = None
    ) -> None:
        for view in views:
            check_pixels(view.size)
        for preprocessing in {view.preprocessing.decoding: view.preprocessing for view in views}.values():
            require_decodable(split, preprocessing)
        each = sum(view.bytes_per_image for view in views)
        self.split, self.views, self.batch_size = split, views, min(batch_size, max(_BATCH_BYTES // each, 1))
        self.order = np.arange(len(split)) if order is None else order
        self.transforms = [_timm_transform(view) for view in views]

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def indices(self, number: int) -> np.ndarray:
        return self.order[number * self.batch_size : (number + 1) * self.batch_size]

    def __getitem__(self, indices: np.ndarray) -> ViewBatch:
        views = [
            torch.empty(len(indices), view.preprocessing.channels, *view.size, dtype=view.dtype) for view in self.views
        ]
        decodings = dict.fromkeys(view.preprocessing.decoding for view in self.views)
        kept: list[int] = []
        unreadable: list[str] = []
        for index in indices.tolist():
            try:
                images = {decoding: self.split.images.open(index, decoding) for decoding in decodings}
            except UnreadableImage as error:
                unreadable.append(str(error))
                continue
            for pixels, view, transform in zip(views, self.views, self.transforms, strict=True):
                pixels[len(kept)] = transform(images[view.preprocessing.decoding])
            kept.append(index)
        return ViewBatch(
            [view[: len(kept)] for view in views], self.split.targets(kept), torch.tensor(kept).long(), unreadable
        )


def _timm_transform(view: EvalTransform) -> Callable[[Picture], Tensor]:
    settings = view.preprocessing.for_timm()

    def transform(mean: Sequence[float]) -> Callable[[Image.Image], Tensor]:
        # The mean is the colour of a border.
        timm_transform = transforms_imagenet_eval(view.size, normalize=False, **settings | {"mean": mean})
        if view.preprocessing.crop_rounding == "down":
            # Before timm's crop, which is then left only to pad.
            timm_transform.transforms.insert(1, Lambda(partial(_crop_rounding_down, view.size)))
        return partial(_however_thin, view, timm_transform)

    return partial(_whole_or_by_band, transform(settings["mean"]), [transform([mean]) for mean in settings["mean"]])


def _crop_rounding_down(size: Size, image: Image.Image) -> Image.Image:
    height = min(size[0], image.height)
    width = min(size[1], image.width)
    top = (image.height - height) // 2
    left = (image.width - width) // 2
    return image.crop((left, top, left + width, top + height))


def _however_thin(view: EvalTransform, transform: Callable[[Any], Tensor], image: Image.Image) -> Tensor:
    """Only an image on which timm's transform would fail is changed first."""
    how, sides = view.preprocessing, image.size[::-1]
    frame = how.resized_size(view.size)
    scales = [wanted / side for wanted, side in zip(frame, sides, strict=True)]
    if how.crop_mode == "border" and min(sides) * min(scales) <= 0.5:
        height, width = (max(round(side * min(scales)), 1) for side in sides)
        return transform(resize_image(image, (height, width), how.interpolation))
    if how.crop_mode == "center" and math.prod(sides) * max(scales) ** 2 > max(_MOST_RESIZED, 4 * math.prod(frame)):
        kept = (math.ceil(wanted / max(scales)) for wanted in frame)
        top, left = (max(side - own, 0) // 2 for side, own in zip(sides, kept, strict=True))
        return transform(image.crop((left, top, sides[1] - left, sides[0] - top)))
    return transform(image)


def _whole_or_by_band(whole: Any, by_band: list[Any], image: Picture) -> Tensor:
    if not isinstance(image, MultiChannelImage):
        return whole(image)
    # Pillow does not clip floats, which a kernel's overshoot can take out of the range.
    return torch.cat([transform(plane) for transform, plane in zip(by_band, image.planes, strict=True)]).clamp(0, 255)


def unshared(batch: ViewBatch) -> ViewBatch:
    """A batch that can be kept. Each tensor from a worker holds a file open, and a process may have only 1,024."""
    labels, indices, *views = (
        tensor.clone() if tensor.is_shared() else tensor for tensor in (batch.labels, batch.indices, *batch.views)
    )
    return ViewBatch(views, labels, indices, batch.unreadable)


def read_batches(
    batches: ViewBatches,
    title: str | None,
    workers: int | None,
    device: torch.device,
    unreadable: MutableSequence[str] | None = None,
    numbers: range | None = None,
) -> Iterator[ViewBatch]:
    """The batches that hold an image, under a bar with that title. Bad files are named, and added to `unreadable`.

    With `numbers`, only those batches are read, and it is no error if they hold nothing.
    """
    found, wanted = False, range(len(batches)) if numbers is None else numbers
    if workers is None:
        workers = default_workers(device, len(wanted))
    with progress_bar() as bar:
        task = bar.add_task(title or "", total=len(batches.order), detail="images", visible=title is not None)
        for batch in load_batches(batches, map(batches.indices, wanted), workers, device):
            for problem in batch.unreadable:
                logger.warning(f"Left out {problem}")
            if unreadable is not None:
                unreadable.extend(batch.unreadable)
            if len(batch.indices):
                found = True
                yield unshared(batch)
            bar.advance(task, (len(batch.indices) + len(batch.unreadable)) * wanted.step)
    if not found and numbers is None:
        raise batches.split.nothing_readable()


def read_view(split: Split, view: EvalTransform) -> Tensor:
    """All of a small split, as NCHW."""
    batches = read_batches(ViewBatches(split, [view], len(split)), "Reading", 0, torch.device("cpu"))
    return torch.cat([batch.views[0] for batch in batches])
