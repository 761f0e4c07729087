"""A resized, uncompressed copy of a large split on disk, so that no epoch has to decode it.

Each image is squashed whole into a square, and its own shape is kept, so a crop has the box that the file would give.
"""

import io
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from vitpe.atomic import cannot_write, write_atomically, writing_atomically
from vitpe.console import note
from vitpe.data.images.arrays import ImageArray
from vitpe.data.loading.decode_split import decode_split, leave_out
from vitpe.data.split import Split
from vitpe.data.transforms.resize import resize_image
from vitpe.errors import UserError


def cached(split: Split, folder: Path, side: int, kernel: str = "bicubic", workers: int | None = None) -> Split:
    """The split as pixels that are mapped from a file in `folder`. The file is made if it is not there."""
    if (fingerprint := split.images.fingerprint()) is None:
        return split
    stem = folder / f"{side}px-{fingerprint}{'' if kernel == 'bicubic' else f'-{kernel}'}"
    pixels, index = stem.with_suffix(".pixels"), stem.with_suffix(".npz")
    if not (reused := _is_whole(pixels, index, side)):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(stem.with_suffix(".lock")):
                if not (reused := _is_whole(pixels, index, side)):  # Another job may have made it meanwhile.
                    _write(split, side, kernel, workers, pixels, index)
        except OSError as error:
            raise cannot_write(folder, error) from error
    with np.load(index) as stored:
        kept, shapes = stored["kept"], stored["shapes"]
        for problem in stored["unreadable"] if reused else ():
            leave_out(problem)
    images = np.memmap(pixels, np.uint8, "r", shape=(len(kept), side, side, 3))
    return replace(split, images=ImageArray(images, shapes), labels=split.labels[kept])


def _is_whole(pixels: Path, index: Path, side: int) -> bool:
    if not (pixels.is_file() and index.is_file()):
        return False
    with np.load(index) as stored:
        return pixels.stat().st_size == len(stored["kept"]) * side * side * 3


def _write(split: Split, side: int, kernel: str, workers: int | None, pixels: Path, index: Path) -> None:
    needed, free = len(split) * side * side * 3 / 1e9, shutil.disk_usage(pixels.parent).free / 1e9
    if needed > free:
        raise UserError(
            f"A copy of the training images needs {needed:,.1f} GB, and {pixels.parent} has {free:,.1f} GB free. "
            "Give data.cache another folder, or null to read the files themselves."
        )
    note(f"Writing a {needed:,.1f} GB copy of the training images to {pixels}. Later runs at this size reuse it.")
    kept, shapes, unreadable = [], [], list[str]()
    squash = partial(resize_image, size=(side, side), kernel=kernel)
    with writing_atomically(pixels) as file:
        for image in decode_split(split, squash, workers, unreadable.append):
            file.write(image.pixels.tobytes())
            kept.append(image.place)
            shapes.append(image.shape)
        for problem in unreadable:
            leave_out(problem)
        if not kept:
            raise split.nothing_readable()
    buffer = io.BytesIO()
    np.savez(buffer, kept=kept, shapes=shapes, unreadable=np.array(unreadable, str))
    write_atomically(index, buffer.getbuffer())
