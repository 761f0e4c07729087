"""Where a split's images are stored: the `ImageSource` protocol, and its implementations.

`ImageFiles` are files under a folder, `TarMembers` lie within tar shards, `ArrowRows` are the rows of a Hugging Face
dataset, and an `ImageArray` is decoded already. `dataset_items` has the one for a torch `Dataset`. A new kind of
storage implements the protocol, and nothing else has to know of it.
"""

import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from vitpe.data.decode import (
    AnyImage,
    UnreadableImage,
    array_to_image,
    decode_array,
    decode_image,
    decode_stored_pixels,
)
from vitpe.data.hashing import hash_content
from vitpe.preprocessing import Decoding


class ImageSource(Protocol):
    """A sequence of images. It must pickle cheaply, since each worker gets a copy.

    An implementation defines the first five methods, and may override the rest.

    Attributes:
        location: The folder or file that holds the images, for messages.
    """

    location: str

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """Return what a user would look for to find an image: a file's path, or else a number."""

    def read(self, index: int) -> bytes:
        """Return an image's bytes, as they are stored."""

    def take(self, indices: np.ndarray) -> Self:
        """Return a source of the images at these indices, in this order."""

    def fingerprint(self) -> str | None:
        """Return a cache key that changes when any image does, or None if only their pixels could tell."""

    @property
    def is_encoded(self) -> bool:
        """Whether `read` gives an image file's bytes, and not pixels."""
        return True

    @property
    def is_known_by_pixels(self) -> bool:
        """Whether an image's content hash is its pixel hash, so that one pass over the images gives both."""
        return False

    @property
    def workers(self) -> int | None:
        """The number of processes that may hash the images, or None for any."""
        return None

    def open(self, index: int, decoding: Decoding = Decoding()) -> AnyImage:
        """Decode an image. Raises `UnreadableImage` for a bad one."""
        return decode_image(io.BytesIO(self._read_or_raise(index)), decoding, self.name(index))

    def open_array(self, index: int, decoding: Decoding, min_side: int | None = None) -> np.ndarray:
        """Decode an image as `open` does, but to `[H, W, C]` pixels, which may be shrunk until a side is `min_side`."""
        return decode_array(self._read_or_raise(index), decoding, self.name(index), min_side)

    def stored_pixels(self, index: int) -> np.ndarray:
        """Return an image's values as `[H, W, C]`, whatever its format. Raises `UnreadableImage` for a bad one."""
        return decode_stored_pixels(self._read_or_raise(index))

    def content_hash(self, index: int) -> int:
        """Return the hash of an image's bytes."""
        content = self.read(index)
        return hash_content(io.BytesIO(content), len(content))

    def holdout_key(self, index: int) -> bytes:
        """Return the bytes that a new holdout is drawn from, which stay the same when other images come and go."""
        return self.read(index)

    def _read_or_raise(self, index: int) -> bytes:
        try:
            return self.read(index)
        except OSError as error:
            raise UnreadableImage(f"{self.name(index)}: {error.strerror}") from error


@dataclass
class ImageFiles(ImageSource):
    """Images that are files under one folder.

    Attributes:
        paths: Relative to `location`, as one array of bytes. A list would be copied into every worker, page by page.
    """

    location: str
    paths: np.ndarray

    @classmethod
    def from_paths(cls, folder: str, paths: Sequence[str]) -> Self:
        """Create a source from paths that are relative to `folder`."""
        return cls(folder, np.array([os.fsencode(path) for path in paths], dtype=np.bytes_))

    def __len__(self) -> int:
        return len(self.paths)

    # These methods run once for each image, where pathlib's cost would show.
    def name(self, index: int) -> str:
        return os.path.join(self.location, os.fsdecode(self.paths[index]))  # noqa: PTH118

    def read(self, index: int) -> bytes:
        with open(self.name(index), "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()

    def content_hash(self, index: int) -> int:
        with open(self.name(index), "rb", buffering=0) as file:  # noqa: PTH123
            return hash_content(file, os.fstat(file.fileno()).st_size)

    def open(self, index: int, decoding: Decoding = Decoding()) -> AnyImage:
        return decode_image(self.name(index), decoding)

    def holdout_key(self, index: int) -> bytes:
        return self.paths[index].tobytes()

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, paths=self.paths[indices])

    def fingerprint(self) -> str:
        selection = os.fsencode(Path(self.location).resolve()) + self.paths.tobytes()
        return fingerprint_files(map(self.name, range(len(self))), selection)


@dataclass
class TarMembers(ImageSource):
    """Images within tar files, at known offsets, so that any one is a single read.

    Attributes:
        shards: The paths of the tar files.
        extents: `[N, 3]`: each image's index into `shards`, and its offset and length in bytes.
        keys: The members' names, as bytes.
    """

    location: str
    shards: list[str]
    extents: np.ndarray
    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.extents)

    def name(self, index: int) -> str:
        shard = self.extents[index, 0]
        return f"{self.shards[shard]}/{os.fsdecode(self.keys[index])}"

    def read(self, index: int) -> bytes:
        shard, offset, length = self.extents[index].tolist()
        # The shard is opened each time, since there can be more of them than a process may hold open.
        with Path(self.shards[shard]).open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(length)

    def content_hash(self, index: int) -> int:
        shard, offset, length = self.extents[index].tolist()
        with Path(self.shards[shard]).open("rb", buffering=0) as file:
            file.seek(offset)
            return hash_content(file, length)

    def holdout_key(self, index: int) -> bytes:
        length = self.extents[index, 2]
        return self.keys[index].tobytes() + length.astype("<i8").tobytes()

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, extents=self.extents[indices], keys=self.keys[indices])

    def fingerprint(self) -> str:
        return fingerprint_files(self.shards, os.fsencode(self.location) + self.extents.tobytes())


@dataclass
class ArrowRows(ImageSource):
    """Images that are rows of a Hugging Face dataset, whose Arrow files are memory-mapped and not read.

    Attributes:
        dataset: A `datasets.Dataset`.
        column: The column whose cells hold an image's bytes, alone or beside its path, or else only the path.
        rows: Each image's row in the dataset's table.
        is_on_disk: Whether the dataset is known to be just what its files hold.
    """

    location: str
    dataset: Any
    column: str
    rows: np.ndarray
    is_on_disk: bool = True

    def __getstate__(self) -> dict[str, Any]:
        """Leave out `_cells`. The dataset pickles as the names of its files, but a column of it would be copied."""
        return {name: value for name, value in vars(self).items() if name != "_cells"}

    @cached_property
    def _cells(self) -> Any:
        return self.dataset.data.column(self.column)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return f"{self.location}, row {self.rows[index]}"

    def read(self, index: int) -> bytes:
        cell = self._cells[int(self.rows[index])].as_py()
        if not isinstance(cell, dict):
            return cell or b""
        if cell.get("bytes"):
            return cell["bytes"]
        if cell.get("path"):
            return Path(cell["path"]).read_bytes()
        return b""

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, rows=self.rows[indices])

    def fingerprint(self) -> str | None:
        if not self.is_on_disk:
            return None
        files = [entry["filename"] for entry in self.dataset.cache_files]
        return fingerprint_files(files, f"{files} {self.column}".encode() + self.rows.tobytes())


@dataclass
class ImageArray(ImageSource):
    """Images that are decoded already: in memory, or memory-mapped from a cache on disk.

    Attributes:
        pixels: From 0 to 255, as uint8 or float32. Either `[N, H, W, C]`, or N arrays of differing shapes.
        original_shapes: `[N, 2]` heights and widths, if the images have been squashed from these to one shape.
        original_indices: Each image's index in the whole split, if these are a part of it.
    """

    pixels: np.ndarray
    original_shapes: np.ndarray | None = None
    original_indices: np.ndarray | None = None
    location = ""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a cache by its file name, so that a spawned worker maps it too, and is not sent every pixel."""
        pixels = _MemmapReference(self.pixels) if self.is_memory_mapped else self.pixels
        return type(self), (pixels, self.original_shapes, self.original_indices)

    @property
    def is_encoded(self) -> bool:
        return False

    @property
    def is_memory_mapped(self) -> bool:
        """Whether the pixels are memory-mapped from a file."""
        return bool(getattr(self.pixels, "filename", None))

    def image_shapes(self, indices: np.ndarray) -> np.ndarray:
        """Return the `[N, 2]` heights and widths that images had before any squashing. `pixels` must be 4-D."""
        if self.original_shapes is None:
            return np.tile(self.pixels.shape[1:3], (len(indices), 1))
        return self.original_shapes[indices]

    def __len__(self) -> int:
        return len(self.pixels)

    def name(self, index: int) -> str:
        if self.original_indices is None:
            return f"image {index}"
        return f"image {self.original_indices[index]}"

    def read(self, index: int) -> bytes:
        return self.pixels[index].tobytes()

    def open(self, index: int, decoding: Decoding = Decoding()) -> AnyImage:
        return array_to_image(self.pixels[index], decoding.channels, self.name(index))

    def open_array(self, index: int, decoding: Decoding, min_side: int | None = None) -> np.ndarray:
        pixels = self.pixels[index]
        if pixels.shape[2] == decoding.channels:
            return pixels
        return np.array(self.open(index, decoding))

    def stored_pixels(self, index: int) -> np.ndarray:
        return self.pixels[index]

    def take(self, indices: np.ndarray) -> Self:
        original_shapes = None if self.original_shapes is None else self.original_shapes[indices]
        original_indices = indices if self.original_indices is None else self.original_indices[indices]
        return type(self)(self.pixels[indices], original_shapes, original_indices)

    def fingerprint(self) -> None:
        return None


@dataclass
class _MemmapReference:
    """A stand-in for an `np.memmap`, which unpickles as a new read-only map of the same file."""

    array: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return np.memmap, (self.array.filename, self.array.dtype, "r", 0, self.array.shape)


def fingerprint_files(files: Iterable[str], selection: bytes) -> str:
    """Return a cache key that changes when a file is added, removed, saved again or made readable.

    Args:
        files: Only their sizes, times and permissions are read.
        selection: Whatever else the cached value depends on, such as which images of the files are used.
    """
    digest = hashlib.sha256(selection)
    for index, file in enumerate(files):
        with suppress(OSError):
            status = Path(file).stat()
            digest.update(f"{index} {status.st_size} {status.st_mtime_ns} {status.st_mode};".encode())
    return digest.hexdigest()[:16]
