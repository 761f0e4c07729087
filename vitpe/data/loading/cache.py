"""A resized, uncompressed copy of a large split on disk, so that no epoch has to decode it.

Each image is squashed whole into a square, and its own shape is kept, so a crop has the box that the file would give.
"""

import io
import logging
import math
import shutil
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from vitpe.data.images.arrays import ImageArray
from vitpe.data.loading.decode_split import decode_split, leave_out
from vitpe.data.split import Split
from vitpe.data.transforms.resize import resize_image
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing
from vitpe.utils.atomic import atomic_open, cannot_write, write_atomically

logger = logging.getLogger(__name__)


def cached(
    split: Split, folder: Path, side: int, preprocessing: Preprocessing = Preprocessing(), workers: int | None = None
) -> Split:
    """The split as pixels that are mapped from a file in `folder`. The file is made if it is not there."""
    if (fingerprint := split.images.fingerprint()) is None:
        return split
    shape = (side, side, preprocessing.channels)
    # Defaults add nothing to the name, under which earlier releases wrote their copies.
    way: tuple[object, ...] = (preprocessing.interpolation, preprocessing.channels, preprocessing.value_range)
    if preprocessing != preprocessing.with_default_decoding():
        way += (preprocessing.orientation, preprocessing.transparency)
    suffix = "" if way == ("bicubic", 3, None) else f"-{zlib.crc32(repr(way).encode()):08x}"
    stem = folder / f"{side}px-{fingerprint}{suffix}"
    pixels, index = stem.with_suffix(".pixels"), stem.with_suffix(".npz")
    image_bytes = math.prod(shape) * np.dtype(preprocessing.decoding.dtype).itemsize
    if not (reused := _is_whole(pixels, index, image_bytes)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(stem.with_suffix(".lock")):
                if not (reused := _is_whole(pixels, index, image_bytes)):  # Another job may have made it meanwhile.
                    _write(split, side, preprocessing, workers, pixels, index)
        except OSError as error:
            raise cannot_write(folder, error) from error
    with np.load(index) as stored:
        kept, shapes = stored["kept"], stored["shapes"]
        for problem in stored["unreadable"] if reused else ():
            leave_out(problem)
    images = np.memmap(pixels, preprocessing.decoding.dtype, "r", shape=(len(kept), *shape))
    return Split(split.name, ImageArray(images, shapes), split.labels[kept])


def _is_whole(pixels: Path, index: Path, image_bytes: int) -> bool:
    with suppress(OSError, EOFError, ValueError, KeyError, BadZipFile), np.load(index) as stored:
        return pixels.stat().st_size == len(dict(stored)["kept"]) * image_bytes
    return False


def _write(
    split: Split, side: int, preprocessing: Preprocessing, workers: int | None, pixels: Path, index: Path
) -> None:
    dtype = np.dtype(preprocessing.decoding.dtype)
    needed = len(split) * side * side * preprocessing.channels * dtype.itemsize / 1e9
    free = shutil.disk_usage(pixels.parent).free / 1e9
    if needed > free:
        raise UserError(
            f"A copy of the training images needs {needed:,.1f} GB, and {pixels.parent} has {free:,.1f} GB free. "
            "Give data.cache another folder, or null to read the files themselves."
        )
    logger.info(
        f"Writing a {needed:,.1f} GB copy of the training images to {pixels}. Later runs at this size reuse it."
    )
    kept, shapes, unreadable = [], [], list[str]()
    squash = partial(resize_image, size=(side, side), kernel=preprocessing.interpolation)
    with atomic_open(pixels) as file:
        for image in decode_split(split, squash, preprocessing.decoding, workers, unreadable.append):
            file.write(image.pixels.astype(dtype, copy=False).tobytes())
            kept.append(image.place)
            shapes.append(image.shape)
        for problem in unreadable:
            leave_out(problem)
        if not kept:
            raise split.nothing_readable()
    buffer = io.BytesIO()
    np.savez(buffer, kept=kept, shapes=shapes, unreadable=np.array(unreadable, str))
    write_atomically(index, buffer.getbuffer())
