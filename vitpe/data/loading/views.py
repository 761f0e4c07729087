"""Images as they are scored: uint8, through timm's own evaluation transform."""

import math
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from timm.data.transforms_factory import transforms_imagenet_eval
from torch import Tensor

from vitpe.console import progress_bar, warn
from vitpe.data.depth import require_decodable
from vitpe.data.images.bands import Bands
from vitpe.data.images.decode import MAX_PIXELS, UnreadableImage
from vitpe.data.loading.workers import batch_loader
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, format_size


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


class ViewBatches:
    """Each image is decoded once, and goes through timm's own evaluation transform for every view."""

    def __init__(self, split: Split, views: Sequence[View], batch_size: int, order: np.ndarray | None = None) -> None:
        for size in (view.size for view in views if math.prod(view.size) > MAX_PIXELS):
            raise UserError(f"Size {format_size(size)} is past the limit of {MAX_PIXELS:,} pixels. Use a smaller one.")
        for preprocessing in {view.preprocessing.decoding: view.preprocessing for view in views}.values():
            require_decodable(split, preprocessing)
        self.split, self.views, self.batch_size = split, views, batch_size
        self.order = np.arange(len(split)) if order is None else order
        self.transforms = [_timm_transform(view) for view in views]

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def indices(self, number: int) -> np.ndarray:
        return self.order[number * self.batch_size : (number + 1) * self.batch_size]

    def __getitem__(self, indices: np.ndarray) -> ViewBatch:
        views = [
            torch.empty(len(indices), view.preprocessing.channels, *view.size, dtype=torch.uint8) for view in self.views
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


def _timm_transform(view: View) -> Callable[[Any], Tensor]:
    settings = view.preprocessing.for_timm()
    if view.preprocessing.channels == 3:
        return transforms_imagenet_eval(view.size, normalize=False, **settings)
    # The mean is the colour of a border.
    each = [
        transforms_imagenet_eval(view.size, normalize=False, **settings | {"mean": (mean,)})
        for mean in settings["mean"]
    ]
    return partial(_band_by_band, each)


def _band_by_band(transforms: list[Any], image: Bands) -> Tensor:
    return torch.cat([transform(plane) for transform, plane in zip(transforms, image.planes, strict=True)])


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
    with progress_bar() as bar:
        task = bar.add_task(title or "", total=len(batches.order), detail="images", visible=title is not None)
        for batch in batch_loader(
            batches, workers, device, len(wanted), [batches.indices(number) for number in wanted]
        ):
            for problem in batch.unreadable:
                warn(f"Left out {problem}")
            if unreadable is not None:
                unreadable.extend(batch.unreadable)
            if len(batch.indices):
                found = True
                yield unshared(batch)
            bar.advance(task, (len(batch.indices) + len(batch.unreadable)) * wanted.step)
    if not found and numbers is None:
        raise batches.split.nothing_readable()


def read_view(split: Split, view: View) -> Tensor:
    """All of a small split, as NCHW."""
    batches = read_batches(ViewBatches(split, [view], len(split)), "Reading", 0, torch.device("cpu"))
    return torch.cat([batch.views[0] for batch in batches])
