"""Keep decoded training images, so that an epoch need not decode them again. There are three ways:

- `preload_split` decodes a small split into memory before the first step.
- `ImageCache` holds as much of a larger one as fits, and is filled as the first epoch reads it.
- `cache_on_disk` writes a resized, uncompressed copy of it (`data.cache`), which later runs reuse.
"""

import hashlib
import io
import itertools
import logging
import math
import mmap
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock
from torch.utils.data import get_worker_info

from vitpe.data.decode import AnyImage
from vitpe.data.hashing import hash_pixels
from vitpe.data.resize import resize_image
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray
from vitpe.data.workers import WORKERS_ARE_FORKED, map_chunks
from vitpe.errors import UserError
from vitpe.preprocessing import Decoding, Preprocessing
from vitpe.utils import host
from vitpe.utils.atomic import atomic_open, write_atomically, write_error
from vitpe.utils.console import progress_bar
from vitpe.utils.image_record import HASH_DTYPE, NO_HASH

logger = logging.getLogger(__name__)

# How many images are decoded to estimate the memory that a whole split needs.
_SAMPLE_SIZE = 32
_PRELOAD_BYTES = 2 * host.GB
# For the model, its activations on a CPU, the workers and the batches that they have ready.
_RESERVED_BYTES = 16 * host.GB
# Keeps an infinite `data.memory_gb` within an int64.
_MAX_BYTES = 2**62


# ---- In memory ----


def preload_split(
    split: Split,
    max_bytes: float,
    short_side: int | None = None,
    preprocessing: Preprocessing = Preprocessing(),
    workers: int | None = None,
) -> Split:
    """Return the split decoded into memory if it fits, and else unchanged. Unreadable files are logged and left out.

    Args:
        split: The images.
        max_bytes: The memory that their pixels may take.
        short_side: Shrink each larger image to this, which saves the memory for detail that no crop would use.
        preprocessing: Gives the decoding and the interpolation.
        workers: The number of processes that decode. By default, it follows from the cores.
    """
    decoding = preprocessing.decoding
    if isinstance(split.images, ImageArray):
        if split.images.pixels[0].shape[-1] == decoding.channels:
            return split
        # It is in memory already, and only its channels have to be converted.
        max_bytes = math.inf
    shrink = partial(_shrink, short_side=short_side, interpolation=preprocessing.interpolation)
    sample_indices = np.linspace(0, len(split) - 1, min(len(split), _SAMPLE_SIZE), dtype=int)
    sample = [np.asarray(shrink(image)) for _, image in split.iter_readable(sample_indices, [], decoding)]
    if sample and np.mean([pixels.nbytes for pixels in sample]) * len(split) > max_bytes:
        return split

    # The array is filled in place, because stacking at the end would hold every pixel twice.
    if len({pixels.shape for pixels in sample}) == 1:
        images = np.empty((len(split), *sample[0].shape), decoding.dtype)
    else:
        images = np.empty(len(split), object)
    readable_indices: list[int] = []
    pixel_hashes = np.full(len(split), NO_HASH, HASH_DTYPE)
    used_bytes = 0
    for image in decode_split(split, shrink, decoding, workers):
        used_bytes += image.pixels.nbytes
        if used_bytes > max_bytes:
            return split
        row = len(readable_indices)
        if images.ndim == 4 and image.pixels.shape != images.shape[1:]:
            # The shapes differ after all, so go on with an array of separate images.
            images = np.fromiter(itertools.chain(images[:row], itertools.repeat(None)), object, len(split))
        images[row] = image.pixels
        readable_indices.append(image.image_index)
        pixel_hashes[image.image_index] = image.pixel_hash

    if not readable_indices:
        raise split.nothing_readable_error()
    if decoding == Decoding():
        split.remember_pixel_hashes(pixel_hashes)
    return Split(split.name, ImageArray(images[: len(readable_indices)]), split.labels[readable_indices])


def _shrink(image: AnyImage, short_side: int | None, interpolation: str) -> AnyImage:
    """Resize an image so that its shorter side is `short_side`, unless that would enlarge it."""
    if not short_side or min(image.size) <= short_side:
        return image
    width, height = image.size
    scale = short_side / min(width, height)
    return resize_image(image, (round(height * scale), round(width * scale)), interpolation)


def preload_bytes(memory_gb: float | None) -> int:
    """Return the size of the largest split that is decoded whole and kept, for a value of `data.memory_gb`.

    Preloading shrinks the images and leaves out unreadable ones, so it must not depend on the host.
    """
    if memory_gb is not None:
        return cache_bytes(memory_gb)
    return _PRELOAD_BYTES


def cache_bytes(memory_gb: float | None) -> int:
    """Return the capacity of an `ImageCache`, for a value of `data.memory_gb`.

    Unset, it follows from the host's memory: 84 GB of 128, 12 of 32, and 2 of 8 to 18.
    """
    if memory_gb is not None:
        return int(min(memory_gb * host.GB, _MAX_BYTES))
    memory = host.memory()
    on_a_large_host = (memory - _RESERVED_BYTES) * 3 // 4
    on_a_small_host = min(_PRELOAD_BYTES, memory // 4)
    return max(on_a_large_host, on_a_small_host)


class ImageCache:
    """Decoded images of any shape, which all the workers of one loader read and add to.

    It returns exactly what it was given, so a run's result does not depend on how much of the split fits. Each worker
    fills a separate region, so there is no lock for a worker to die with. Memory is taken only as it is filled.

    Args:
        num_images: The length of the split.
        capacity: The most bytes of pixels to hold.
        workers: The number of forked workers that will share it, or 0.
        dtype: The dtype of the pixels.
    """

    def __init__(self, num_images: int, capacity: int, workers: int, dtype: str = "uint8") -> None:
        self.workers = workers
        num_values = max(capacity // np.dtype(dtype).itemsize, 1)
        num_regions = max(workers, 1)
        shared = workers > 0
        self._region_size = num_values // num_regions
        self._pixels = _zeros((num_values,), dtype, shared)
        self._used_by_region = _zeros((num_regions,), np.int64, shared)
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
        """Return an image's `[H, W, C]` pixels, or None if the cache does not hold them."""
        end = self._ends[index]
        if not end:
            return None
        shape = self._shapes[index].tolist()
        return self._pixels[end - math.prod(shape) : end].reshape(shape)

    def add(self, index: int, pixels: np.ndarray) -> None:
        """Store an image's `[H, W, C]` pixels, if there is room."""
        worker = get_worker_info()
        region = 0 if worker is None else worker.id
        used = self._used_by_region[region] + pixels.size
        if used > self._region_size:
            return
        end = region * self._region_size + used
        self._pixels[end - pixels.size : end] = pixels.ravel()
        self._used_by_region[region] = used
        self._shapes[index] = pixels.shape
        # This comes last, since another worker may read the image as soon as it is set.
        self._ends[index] = end


def _zeros(shape: tuple[int, ...], dtype: type | str, shared: bool) -> np.ndarray:
    """Return an array of zeros, which forked processes share if asked. Unlike torch's, it takes no room in /dev/shm."""
    if not shared:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize))


# ---- On disk ----


def cache_on_disk(
    split: Split, folder: Path, side: int, preprocessing: Preprocessing = Preprocessing(), workers: int | None = None
) -> Split:
    """Return the split as pixels that are memory-mapped from a file, which is written first if it does not exist.

    Each image is squashed whole into a square. Its original shape is kept, so that a crop has the box that the image's
    file would give. A split that is decoded already is returned unchanged.

    Args:
        split: The images.
        folder: Where the copy is kept.
        side: The height and width of each image in the copy.
        preprocessing: Gives the decoding and the interpolation.
        workers: The number of processes that decode. By default, it follows from the cores.
    """
    if isinstance(split.images, ImageArray):
        return split
    fingerprint = split.images.fingerprint() or hashlib.sha256(split.pixel_hashes.tobytes()).hexdigest()[:16]
    cache = _DiskCache(folder, fingerprint, side, preprocessing)
    if not cache.is_complete():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(cache.lock_path):
                # Another job may have written it while this one waited.
                if not cache.is_complete():
                    cache.write(split, workers)
        except OSError as error:
            raise write_error(folder, error) from error
    return cache.read(split)


class _DiskCache:
    """The two files of a split's copy: the raw pixels, and an index of the images that they hold.

    The files' names and the index's keys are a stored format, so that the copies of earlier releases are reused.
    """

    def __init__(self, folder: Path, fingerprint: str, side: int, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.image_shape = (side, side, preprocessing.channels)
        self.dtype = np.dtype(preprocessing.decoding.dtype)
        self.bytes_per_image = math.prod(self.image_shape) * self.dtype.itemsize
        stem = folder / f"{side}px-{fingerprint}{_settings_suffix(preprocessing)}"
        self.pixels_path = stem.with_suffix(".pixels")
        self.index_path = stem.with_suffix(".npz")
        self.lock_path = stem.with_suffix(".lock")

    def is_complete(self) -> bool:
        """Return whether both files exist, and neither is cut short."""
        with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile), np.load(self.index_path) as index:
            # Every array is read, so that damage to any of them shows.
            arrays = dict(index)
            return self.pixels_path.stat().st_size == len(arrays["kept"]) * self.bytes_per_image
        return False

    def read(self, split: Split) -> Split:
        """Map the pixels of `split`, and log the images that were left out of the copy."""
        with np.load(self.index_path) as index:
            readable_indices = index["kept"]
            original_shapes = index["shapes"]
            for problem in index["unreadable"]:
                _log_left_out(problem)
        pixels = np.memmap(self.pixels_path, self.dtype, "r", shape=(len(readable_indices), *self.image_shape))
        return Split(split.name, ImageArray(pixels, original_shapes), split.labels[readable_indices])

    def write(self, split: Split, workers: int | None) -> None:
        """Decode and resize every image of `split`, and write both files."""
        needed_gb = len(split) * self.bytes_per_image / 1e9
        self._require_free_space(needed_gb)
        logger.info(
            f"Writing a {needed_gb:,.1f} GB copy of the training images to {self.pixels_path}. "
            "Later runs at this size reuse it."
        )
        readable_indices = []
        original_shapes = []
        unreadable: list[str] = []
        squash = partial(resize_image, size=self.image_shape[:2], interpolation=self.preprocessing.interpolation)
        with atomic_open(self.pixels_path) as file:
            for image in decode_split(split, squash, self.preprocessing.decoding, workers, unreadable.append):
                file.write(image.pixels.astype(self.dtype, copy=False).tobytes())
                readable_indices.append(image.image_index)
                original_shapes.append(image.original_shape)
            if not readable_indices:
                for problem in unreadable:
                    _log_left_out(problem)
                raise split.nothing_readable_error()
        buffer = io.BytesIO()
        np.savez(buffer, kept=readable_indices, shapes=original_shapes, unreadable=np.array(unreadable, str))
        write_atomically(self.index_path, buffer.getbuffer())

    def _require_free_space(self, needed_gb: float) -> None:
        folder = self.pixels_path.parent
        free_gb = shutil.disk_usage(folder).free / 1e9
        if needed_gb > free_gb:
            raise UserError(
                f"A copy of the training images needs {needed_gb:,.1f} GB, and {folder} has {free_gb:,.1f} GB free. "
                "Give data.cache another folder, or null to read the files themselves."
            )


def _settings_suffix(preprocessing: Preprocessing) -> str:
    """Return the end of a copy's file name, a hash of the settings that change its pixels. Defaults add nothing."""
    settings: tuple[object, ...] = (preprocessing.interpolation, preprocessing.channels, preprocessing.value_range)
    if preprocessing != preprocessing.with_default_decoding():
        settings += (preprocessing.orientation, preprocessing.transparency)
    if settings == ("bicubic", 3, None):
        return ""
    return f"-{zlib.crc32(repr(settings).encode()):08x}"


# ---- Decoding a whole split ----


class DecodedImage(NamedTuple):
    """One image from `decode_split`.

    Attributes:
        image_index: Its index in the split.
        pixels: `[H, W, C]`, after resizing.
        original_shape: Its height and width before resizing.
        pixel_hash: Of the image before resizing. Only the default decoding gives one, and any other `NO_HASH`.
    """

    image_index: int
    pixels: np.ndarray
    original_shape: tuple[int, int]
    pixel_hash: int


def _log_left_out(problem: str) -> None:
    logger.info(f"Left out {problem}")


def decode_split(
    split: Split,
    resize: Callable[[AnyImage], AnyImage],
    decoding: Decoding,
    workers: int | None = None,
    on_unreadable: Callable[[str], None] = _log_left_out,
) -> Iterator[DecodedImage]:
    """Decode every image of a split once, and yield those that can be read, in the split's order.

    Args:
        split: The images.
        resize: Applied to each image, in the worker. It must pickle.
        decoding: How to decode them.
        workers: The number of processes. By default one for each core, if the split is large enough.
        on_unreadable: Called with the error message of each image that cannot be read.
    """
    chunks = map_chunks(partial(_decode_chunk, split, resize, decoding), len(split), workers)
    with progress_bar() as bar:
        task = bar.add_task(f"Decoding {split.name}", total=len(split), detail="")
        for images, unreadable in chunks:
            for problem in unreadable:
                on_unreadable(problem)
            yield from images
            bar.advance(task, len(images) + len(unreadable))


def _decode_chunk(
    split: Split, resize: Callable[[AnyImage], AnyImage], decoding: Decoding, indices: range
) -> tuple[list[DecodedImage], list[str]]:
    """Return the images that can be read, and the error messages of the others."""
    is_default_decoding = decoding == Decoding()
    images = []
    unreadable: list[str] = []
    for index, image in split.iter_readable(np.array(indices), unreadable, decoding):
        resized = resize(image)
        pixels = np.array(resized)
        pixel_hash = NO_HASH
        if is_default_decoding:
            pixel_hash = hash_pixels(pixels if resized is image else np.asarray(image))
        width, height = image.size
        images.append(DecodedImage(index, pixels, (height, width), pixel_hash))
    return images, unreadable
