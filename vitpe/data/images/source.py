"""The protocol behind every split. A new kind of storage implements it, and nothing else has to know."""

import hashlib
import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from vitpe.data.images.bands import Picture
from vitpe.data.images.decode import UnreadableImage, decode, decode_array, stored_pixels
from vitpe.data.images.signature import signature_of
from vitpe.preprocessing import Decoding


class ImageSource(Protocol):
    """Numbered images. It must pickle cheaply, since each worker gets a copy.

    `location` is the folder or file that holds them, for messages.
    """

    location: str

    def __len__(self) -> int: ...

    def name(self, index: int) -> str:
        """What a user would look for: a file's path, or else a number."""

    def read(self, index: int) -> bytes:
        """The image as it is stored."""

    def take(self, indices: np.ndarray) -> Self: ...

    def fingerprint(self) -> str | None:
        """It changes when any image does. None for images that are decoded already, and so need no copy."""

    def open(self, index: int, decoding: Decoding = Decoding()) -> Picture:
        """Raises `UnreadableImage` for a bad one."""
        return decode(io.BytesIO(self._content(index)), decoding, self.name(index))

    def open_array(self, index: int, decoding: Decoding, min_side: int | None = None) -> np.ndarray:
        """As `open`, but return `[H, W, C]` pixels, which may be shrunk until a side is `min_side`."""
        return decode_array(self._content(index), decoding, self.name(index), min_side)

    def stored_pixels(self, index: int) -> np.ndarray:
        """Return the image's values as `[H, W, C]`, whatever its format. Raises `UnreadableImage` for a bad one."""
        return stored_pixels(self._content(index))

    def _content(self, index: int) -> bytes:
        try:
            return self.read(index)
        except OSError as error:
            raise UnreadableImage(f"{self.name(index)}: {error.strerror}") from error

    def identity(self, index: int) -> bytes:
        """What stays the same about an image when others come and go. A new holdout is drawn from it."""
        return self.read(index)

    def signature(self, index: int) -> int:
        """Follows from the content alone."""
        return signature_of(io.BytesIO(content := self.read(index)), len(content))


def fingerprint_of(files: Iterable[str], selection: bytes) -> str:
    """It changes when a file is added, removed, saved again or made readable."""
    digest = hashlib.sha256(selection)
    for index, file in enumerate(files):
        with suppress(OSError):
            status = Path(file).stat()
            digest.update(f"{index} {status.st_size} {status.st_mtime_ns} {status.st_mode};".encode())
    return digest.hexdigest()[:16]
