"""Keeping a small split in memory."""

import itertools
import math
from dataclasses import replace
from functools import partial

import numpy as np

from vitpe.data.images.arrays import ImageArray
from vitpe.data.images.bands import Picture
from vitpe.data.loading.decode_split import decode_split
from vitpe.data.split import Split
from vitpe.data.transforms.resize import resize_image
from vitpe.preprocessing import Preprocessing

_SAMPLE = 32


def keep_in_memory(
    split: Split,
    gigabytes: float,
    short_side: int | None = None,
    preprocessing: Preprocessing = Preprocessing(),
    workers: int | None = None,
) -> Split:
    """The split as uint8 pixels if they fit, else unchanged. Unreadable files are named and left out.

    Images are shrunk to `short_side`, where it is given, to save the memory for detail that no crop would use.
    """
    decoding, kernel = preprocessing.decoding, preprocessing.interpolation
    if isinstance(split.images, ImageArray):
        if split.images.pixels[0].shape[-1] == decoding.channels:
            return split
        gigabytes = math.inf
    room, shrink = gigabytes * 2**30, partial(_shrunk, short_side=short_side, kernel=kernel)
    spread = np.linspace(0, len(split) - 1, min(len(split), _SAMPLE), dtype=int)
    sample = [np.asarray(shrink(image)) for _, image in split.readable(spread, [], decoding)]
    if sample and np.mean([pixels.nbytes for pixels in sample]) * len(split) > room:
        return split

    # Filled in place, because stacking at the end would hold every pixel twice.
    shapes = {pixels.shape for pixels in sample}
    images = np.empty((len(split), *shapes.pop()), np.uint8) if len(shapes) == 1 else np.empty(len(split), object)
    kept: list[int] = []
    for place, pixels, _ in decode_split(split, shrink, decoding, workers):
        if (room := room - pixels.nbytes) < 0:
            return split
        if images.ndim == 4 and pixels.shape != images.shape[1:]:
            images = np.fromiter(itertools.chain(images[: len(kept)], itertools.repeat(None)), object, len(split))
        images[len(kept)] = pixels
        kept.append(place)
    if not kept:
        raise split.nothing_readable()
    return replace(split, images=ImageArray(images[: len(kept)]), labels=split.labels[kept])


def _shrunk(image: Picture, short_side: int | None, kernel: str) -> Picture:
    if short_side and (factor := short_side / min(image.size)) < 1:
        return resize_image(image, (round(image.size[1] * factor), round(image.size[0] * factor)), kernel)
    return image
