"""A quick look for scored images that are also trained on. `vitpe check` looks at every image, and at its pixels."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import numpy as np

from vitpe.data.split import Split

Value = TypeVar("Value")
# Only a training file as long as one of these is read, so fewer keep the look quick on a million files.
_MOST_SCORED = 1_000


def shared_images_warning(train: Split, val: Split) -> list[str]:
    sample = np.unique(np.linspace(0, len(val) - 1, _MOST_SCORED, dtype=int)).tolist()
    scored = dict(_each(val.images.read, sample, lambda content: (len(content), _digest(content))))
    lengths = {length for length, _ in scored.values()}
    alike = [index for index, length in _each(train.images.byte_count, range(len(train)), int) if length in lengths]
    trained = {digest for _, digest in _each(train.images.read, alike, _digest)}
    shared = [index for index, (length, digest) in scored.items() if length and digest in trained]
    if not shared:
        return []
    among = f"the {len(val):,} images" if len(sample) == len(val) else f"{len(sample):,} sampled images"
    return [
        f"Warning: {len(shared):,} of {among} of '{val.name}' are also among the training images, such as "
        f"{val.images.name(shared[0])}, so its scores will be too high. vitpe check lists them."
    ]


def _each(
    read: Callable[[int], object], indices: Iterable[int], then: Callable[..., Value]
) -> Iterator[tuple[int, Value]]:
    for index in indices:
        # A file that cannot be read is named when it is decoded.
        with suppress(OSError):
            yield index, then(read(index))


def _digest(content: bytes) -> bytes:
    return hashlib.sha1(content, usedforsecurity=False).digest()
