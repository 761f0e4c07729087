"""Decoding every image of a split once, on all the cores."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from vitpe.data.images.bands import Picture
from vitpe.data.loading.pixel_hashes import hash_pixels
from vitpe.data.loading.workers import load_batches, workers_for_one_pass
from vitpe.data.split import Split
from vitpe.preprocessing import Decoding
from vitpe.utils.console import progress_bar
from vitpe.utils.image_record import NO_CONTENT

logger = logging.getLogger(__name__)

_CHUNK = 128


class Decoded(NamedTuple):
    """`shape` is the height and width before resizing, like `pixel_hash`, which only the default decoding gives."""

    place: int
    pixels: np.ndarray
    shape: tuple[int, int]
    pixel_hash: int


@dataclass
class _Chunks:
    split: Split
    resize: Callable[[Picture], Picture]
    decoding: Decoding

    def __getitem__(self, number: int) -> tuple[list[Decoded], list[str]]:
        indices, unreadable = np.arange(number * _CHUNK, min((number + 1) * _CHUNK, len(self.split))), list[str]()
        decoded = []
        for index, image in self.split.readable(indices, unreadable, self.decoding):
            resized = self.resize(image)
            pixels = np.array(resized)
            pixel_hash = NO_CONTENT
            if self.decoding == Decoding():
                pixel_hash = hash_pixels(pixels if resized is image else np.asarray(image))
            decoded.append(Decoded(index, pixels, image.size[::-1], pixel_hash))
        return decoded, unreadable


def leave_out(problem: str) -> None:
    logger.info(f"Left out {problem}")


def decode_split(
    split: Split,
    resize: Callable[[Picture], Picture],
    decoding: Decoding,
    workers: int | None,
    on_unreadable: Callable[[str], None] = leave_out,
) -> Iterator[Decoded]:
    """The images that can be read, in the split's order. `resize` must pickle."""
    count = math.ceil(len(split) / _CHUNK)
    if workers is None:
        workers = workers_for_one_pass(len(split))
    # The workers are forked before the bar starts its thread.
    chunks = load_batches(_Chunks(split, resize, decoding), range(count), workers, torch.device("cpu"))
    with progress_bar() as bar:
        task = bar.add_task(f"Decoding {split.name}", total=len(split), detail="")
        for images, problems in chunks:
            for problem in problems:
                on_unreadable(problem)
            yield from images
            bar.advance(task, len(images) + len(problems))
