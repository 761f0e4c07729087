"""Images that are decoded already: in memory, or mapped from a cache."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from vitpe.data.images.bands import Picture
from vitpe.data.images.decode import with_channels
from vitpe.data.images.source import ImageSource
from vitpe.preprocessing import Decoding


@dataclass
class ImageArray(ImageSource):
    """Pixels from 0 to 255, as uint8 or float32.

    Attributes:
        pixels: `[N, H, W, C]`, or N arrays of differing shapes.
        shapes: `[N, 2]` heights and widths, if the images have been squashed to one shape from these.
        numbers: Each image's place in the whole split, if these are a part of it.
    """

    pixels: np.ndarray
    shapes: np.ndarray | None = None
    numbers: np.ndarray | None = None
    location = ""

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is spawned maps a cache for itself. Pickled, the array would be copied whole."""
        return type(self), (_Mapped(self.pixels) if self.mapped else self.pixels, self.shapes, self.numbers)

    @property
    def mapped(self) -> bool:
        return bool(getattr(self.pixels, "filename", None))

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, index: int, decoding: Decoding = Decoding()) -> Picture:
        return with_channels(self.pixels[index], decoding.channels, self.name(index))

    def open_array(self, index: int, decoding: Decoding, min_side: int | None = None) -> np.ndarray:
        pixels = self.pixels[index]
        return pixels if pixels.shape[2] == decoding.channels else np.array(self.open(index, decoding))

    def stored_pixels(self, index: int) -> np.ndarray:
        return self.pixels[index]

    def name(self, index: int) -> str:
        return f"image {index if self.numbers is None else self.numbers[index]}"

    def read(self, index: int) -> bytes:
        return self.pixels[index].tobytes()

    def take(self, indices: np.ndarray) -> Self:
        numbers = indices if self.numbers is None else self.numbers[indices]
        return type(self)(self.pixels[indices], None if self.shapes is None else self.shapes[indices], numbers)

    def fingerprint(self) -> None:
        return None

    def shapes_of(self, indices: np.ndarray) -> np.ndarray:
        """For images of one shape."""
        return np.tile(self.pixels.shape[1:3], (len(indices), 1)) if self.shapes is None else self.shapes[indices]


@dataclass
class _Mapped:
    array: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return np.memmap, (self.array.filename, self.array.dtype, "r", 0, self.array.shape)
