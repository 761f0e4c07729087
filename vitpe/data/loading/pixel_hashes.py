"""Hashes of decoded pixels, by which two files of one picture are known as copies whatever their formats."""

import hashlib
import io
import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from vitpe.data.images.decode import UnreadableImage
from vitpe.data.images.source import ImageSource
from vitpe.data.loading.workers import load_batches, workers_for_one_pass
from vitpe.errors import UserError
from vitpe.utils.atomic import write_atomically
from vitpe.utils.console import progress_bar
from vitpe.utils.image_record import NO_CONTENT, SIGNATURE
from vitpe.utils.private_paths import user_cache

_CHUNK = 128
# Decoding more images than this takes long enough to keep their hashes on disk for the next job.
_MIN_IMAGES_TO_CACHE = 100_000


def hash_pixels(pixels: np.ndarray) -> int:
    """Return eight bytes that follow from an image's shape and values. Checkpoints store it, so it must not change."""
    digest = hashlib.sha256(f"{pixels.shape}/".encode())
    digest.update(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data)
    return int.from_bytes(digest.digest()[:8], "little")


def hash_images(images: ImageSource, title: str) -> np.ndarray:
    """Return the hash of each image's pixels, or `NO_CONTENT` for one that cannot be decoded."""
    fingerprint = images.fingerprint() if len(images) >= _MIN_IMAGES_TO_CACHE else None
    if fingerprint is None:
        return _decode_and_hash(images, title)
    path = user_cache() / "pixel_hashes" / f"{fingerprint}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path)
    hashes = _decode_and_hash(images, title)
    content = io.BytesIO()
    np.save(content, hashes)
    with suppress(UserError):  # It only saves time.
        write_atomically(path, content.getbuffer())
    return hashes


@dataclass
class _Chunks:
    images: ImageSource

    def __getitem__(self, number: int) -> list[int]:
        hashes = []
        for index in range(number * _CHUNK, min((number + 1) * _CHUNK, len(self.images))):
            try:
                hashes.append(hash_pixels(self.images.stored_pixels(index)))
            except UnreadableImage:  # It is named when a job needs it.
                hashes.append(NO_CONTENT)
        return hashes


def _decode_and_hash(images: ImageSource, title: str) -> np.ndarray:
    count = math.ceil(len(images) / _CHUNK)
    # The workers are forked before the bar starts its thread.
    chunks = load_batches(_Chunks(images), range(count), workers_for_one_pass(len(images)), torch.device("cpu"))
    parts = [np.empty(0, SIGNATURE)]
    with progress_bar() as bar:
        task = bar.add_task(title, total=len(images), detail="images")
        for chunk in chunks:
            parts.append(np.array(chunk, SIGNATURE))
            bar.advance(task, len(chunk))
    return np.concatenate(parts)
