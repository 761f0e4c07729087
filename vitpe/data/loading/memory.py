"""Decoded images in memory: a small split before the first step, and a larger one as the first epoch reads it."""

import itertools
import math
import mmap
from functools import partial
from typing import Self

import numpy as np
from torch.utils.data import get_worker_info

from vitpe.data.images.arrays import ImageArray
from vitpe.data.images.bands import Picture
from vitpe.data.loading.decode_split import decode_split
from vitpe.data.loading.workers import WORKERS_ARE_FORKED
from vitpe.data.split import Split
from vitpe.data.transforms.resize import resize_image
from vitpe.preprocessing import Decoding, Preprocessing
from vitpe.utils import host
from vitpe.utils.image_record import NO_CONTENT, SIGNATURE

_SAMPLE = 32
_PRELOAD_BYTES = 2 * host.GB
# For the model, its activations on a CPU, the workers and the batches that they have ready.
_RESERVED_BYTES = 16 * host.GB


def cache_bytes(memory_gb: float | None) -> int:
    """Return the memory for decoded training images. Unset, that is 84 GB of 128, 12 of 32, and 2 of 8 to 18."""
    if memory_gb is not None:
        return int(min(memory_gb * host.GB, 2**62))
    memory = host.memory()
    return max((memory - _RESERVED_BYTES) * 3 // 4, min(_PRELOAD_BYTES, memory // 4))


def preload_bytes(memory_gb: float | None) -> int:
    """Return the size of the largest split that is decoded whole, and kept.

    Preloading shrinks the images and leaves out unreadable ones, so it must not depend on the host.
    """
    if memory_gb is not None:
        return cache_bytes(memory_gb)
    return _PRELOAD_BYTES


def keep_in_memory(
    split: Split,
    room: float,
    short_side: int | None = None,
    preprocessing: Preprocessing = Preprocessing(),
    workers: int | None = None,
) -> Split:
    """The split as pixels if they fit in `room` bytes, else unchanged.

    Unreadable files are named and left out.
    Images are shrunk to `short_side`, where it is given, to save the memory for detail that no crop would use.
    """
    decoding, kernel = preprocessing.decoding, preprocessing.interpolation
    if isinstance(split.images, ImageArray):
        if split.images.pixels[0].shape[-1] == decoding.channels:
            return split
        room = math.inf
    shrink = partial(_shrunk, short_side=short_side, kernel=kernel)
    spread = np.linspace(0, len(split) - 1, min(len(split), _SAMPLE), dtype=int)
    sample = [np.asarray(shrink(image)) for _, image in split.readable(spread, [], decoding)]
    if sample and np.mean([pixels.nbytes for pixels in sample]) * len(split) > room:
        return split

    # Filled in place, because stacking at the end would hold every pixel twice.
    shapes = {pixels.shape for pixels in sample}
    images = np.empty(len(split), object)
    if len(shapes) == 1:
        images = np.empty((len(split), *shapes.pop()), decoding.dtype)
    kept: list[int] = []
    hashes = np.full(len(split), NO_CONTENT, SIGNATURE)
    for place, pixels, _, pixel_hash in decode_split(split, shrink, decoding, workers):
        if (room := room - pixels.nbytes) < 0:
            return split
        if images.ndim == 4 and pixels.shape != images.shape[1:]:
            images = np.fromiter(itertools.chain(images[: len(kept)], itertools.repeat(None)), object, len(split))
        images[len(kept)] = pixels
        kept.append(place)
        hashes[place] = pixel_hash
    if not kept:
        raise split.nothing_readable()
    if decoding == Decoding():
        split.remember_pixel_hashes(hashes)
    return Split(split.name, ImageArray(images[: len(kept)]), split.labels[kept])


def _shrunk(image: Picture, short_side: int | None, kernel: str) -> Picture:
    if short_side and (factor := short_side / min(image.size)) < 1:
        return resize_image(image, (round(image.size[1] * factor), round(image.size[0] * factor)), kernel)
    return image


class ImageCache:
    """Decoded images of any shape, which all the workers of one loader read and add to.

    It returns exactly what it was given, so a run's result does not depend on how much of the split fits. Each worker
    fills a region of its own, so there is no lock for a worker to die with. Memory is taken only as it is filled.
    """

    def __init__(self, num_images: int, capacity: int, workers: int, dtype: str = "uint8") -> None:
        self.workers = workers
        capacity = max(capacity // np.dtype(dtype).itemsize, 1)
        regions = max(workers, 1)
        shared = workers > 0
        self._region_size = capacity // regions
        self._pixels = _zeros((capacity,), dtype, shared)
        self._used = _zeros((regions,), np.int64, shared)
        self._shapes = _zeros((num_images, 3), np.int64, shared)
        # Where each image's pixels end. An image that is not held has 0.
        self._ends = _zeros((num_images,), np.int64, shared)

    @classmethod
    def create(cls, num_images: int, capacity: int, workers: int, dtype: str = "uint8") -> Self | None:
        """Return a cache, or None if there is no memory that the workers can share."""
        if not capacity or (workers and not WORKERS_ARE_FORKED):
            return None
        try:
            return cls(num_images, min(capacity, host.memory()), workers, dtype)
        except (MemoryError, OSError):  # The address space is limited, as by ulimit -v.
            return None

    def get(self, index: int) -> np.ndarray | None:
        end = self._ends[index]
        if not end:
            return None
        shape = self._shapes[index].tolist()
        return self._pixels[end - math.prod(shape) : end].reshape(shape)

    def add(self, index: int, pixels: np.ndarray) -> None:
        """Store an image's `[H, W, C]` pixels, if there is room."""
        worker = get_worker_info()
        region = 0 if worker is None else worker.id
        used = self._used[region] + pixels.size
        if used > self._region_size:
            return
        end = region * self._region_size + used
        self._pixels[end - pixels.size : end] = pixels.ravel()
        self._used[region] = used
        self._shapes[index] = pixels.shape
        # Last, since another worker may read the image as soon as this is set.
        self._ends[index] = end


def _zeros(shape: tuple[int, ...], dtype: type | str, shared: bool) -> np.ndarray:
    """Return an array that forked processes share, if asked. Unlike torch's, it takes no room in /dev/shm."""
    if not shared:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize))
