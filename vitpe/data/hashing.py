"""An image's identity: two hashes of eight bytes that do not depend on its name or on the container that holds it.

- The content hash is taken of the file's bytes. It is cheap, and equal for exact copies of a file.
- The pixel hash is taken of the decoded values. It is also equal for copies of a picture in other formats.

Checkpoints store both in their `ImageRecord`, so neither may ever change.
"""

import hashlib
import io
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import IO, TYPE_CHECKING

import numpy as np

from vitpe.data.decode import UnreadableImage
from vitpe.data.workers import chunk_indices, map_chunks
from vitpe.errors import UserError
from vitpe.utils.atomic import write_atomically
from vitpe.utils.console import progress_bar
from vitpe.utils.image_record import HASH_DTYPE, NO_HASH
from vitpe.utils.private_paths import user_cache_dir

if TYPE_CHECKING:
    from vitpe.data.storage import ImageSource

_BLOCK_BYTES = 8_192
# The first bytes of a JPEG and of a PNG.
_COMPRESSED_MAGIC = (b"\xff\xd8\xff", b"\x89PNG")

# Threads hide the wait for a cold or remote disk. On files that are cached, they only get in each other's way.
_IMAGES_PER_THREAD = 100_000
_MAX_THREADS = 16
_THREAD_CHUNK_SIZE = 1_024
# Decoding this many images takes long enough to keep their pixel hashes on disk for the next job.
_MIN_IMAGES_TO_CACHE = 100_000


def hash_content(file: IO[bytes], length: int) -> int:
    """Return the content hash of the next `length` bytes of a file, or `NO_HASH` if there are none.

    Two compressed pictures differ nearly everywhere, so a large JPEG or PNG is hashed by three blocks: its start, its
    middle and its end. Any other file is read whole.
    """
    if not length:
        return NO_HASH
    first_block = file.read(min(length, _BLOCK_BYTES))
    digest = hashlib.sha256(b"%d/" % length + first_block)
    if length > 3 * _BLOCK_BYTES and first_block.startswith(_COMPRESSED_MAGIC):
        gap = (length - 3 * _BLOCK_BYTES) // 2
        for _ in range(2):
            file.seek(gap, os.SEEK_CUR)
            digest.update(file.read(_BLOCK_BYTES))
    elif length > _BLOCK_BYTES:
        digest.update(file.read(length - _BLOCK_BYTES))
    return int.from_bytes(digest.digest()[:8], "little")


def hash_pixels(pixels: np.ndarray) -> int:
    """Return the pixel hash of a decoded image, which follows from its shape and its values."""
    digest = hashlib.sha256(f"{pixels.shape}/".encode())
    digest.update(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data)
    return int.from_bytes(digest.digest()[:8], "little")


def compute_content_hashes(images: "ImageSource", title: str) -> np.ndarray:
    """Return each image's content hash, or `NO_HASH` if it cannot be opened. `title` is that of the progress bar."""
    num_threads = min(1 + len(images) // _IMAGES_PER_THREAD, _MAX_THREADS)
    chunks = chunk_indices(len(images), _THREAD_CHUNK_SIZE)
    pool = ThreadPoolExecutor(num_threads)
    try:
        return _collect(pool.map(partial(_content_hashes_of, images), chunks), len(images), title)
    finally:
        # After Ctrl-C, the remaining files are not read.
        pool.shutdown(cancel_futures=True)


def compute_pixel_hashes(images: "ImageSource", title: str) -> np.ndarray:
    """Return each image's pixel hash, or `NO_HASH` if it cannot be decoded. `title` is that of the progress bar.

    The hashes of a large dataset are kept in the user's cache, until any of its files changes.
    """
    fingerprint = images.fingerprint() if len(images) >= _MIN_IMAGES_TO_CACHE else None
    if fingerprint is None:
        return _decode_and_hash(images, title)

    path = user_cache_dir() / "pixel_hashes" / f"{fingerprint}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path)
    hashes = _decode_and_hash(images, title)
    buffer = io.BytesIO()
    np.save(buffer, hashes)
    with suppress(UserError):  # The cache only saves time.
        write_atomically(path, buffer.getbuffer())
    return hashes


def _decode_and_hash(images: "ImageSource", title: str) -> np.ndarray:
    chunks = map_chunks(partial(_pixel_hashes_of, images), len(images), images.workers)
    return _collect(chunks, len(images), title)


def _content_hashes_of(images: "ImageSource", indices: range) -> list[int]:
    hashes = []
    for index in indices:
        try:
            hashes.append(images.content_hash(index))
        except OSError:  # The file is reported when it is decoded.
            hashes.append(NO_HASH)
    return hashes


def _pixel_hashes_of(images: "ImageSource", indices: range) -> list[int]:
    hashes = []
    for index in indices:
        try:
            hashes.append(hash_pixels(images.stored_pixels(index)))
        except UnreadableImage:  # The file is reported when a job needs it.
            hashes.append(NO_HASH)
    return hashes


def _collect(chunks: Iterable[list[int]], num_images: int, title: str) -> np.ndarray:
    """Join chunks of hashes into one array as they arrive, under a progress bar."""
    arrays = [np.empty(0, HASH_DTYPE)]
    with progress_bar() as bar:
        task = bar.add_task(title, total=num_images, detail="images")
        for chunk in chunks:
            arrays.append(np.array(chunk, HASH_DTYPE))
            bar.advance(task, len(chunk))
    return np.concatenate(arrays)
