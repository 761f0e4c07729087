"""The `ImageSource` for a map-style dataset, whose items hold images that are decoded already."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from vitpe.data import high_bit_depth
from vitpe.data.decode import AnyImage, UnreadableImage, convert_raw, raw_to_stored_pixels, reduce_to_array
from vitpe.data.hashing import hash_pixels
from vitpe.data.storage import ImageFiles, ImageSource
from vitpe.errors import UserError, first_line
from vitpe.preprocessing import Decoding

# Grey, colour, and colour with alpha.
_USUAL_CHANNELS = (1, 3, 4)


@dataclass
class DatasetItems(ImageSource):
    """Images that are items of a dataset: alone, first in a tuple, or in a dictionary.

    Attributes:
        dataset: Has `__getitem__`.
        indices: Each image's index in the dataset.
        key: The key of the image, if the items are dictionaries.
        files: The files that the images are made from, if those are known. They then name and identify the images,
            so that a transform which resizes them does not hide that they were trained on.
        workers: `data.workers`, since a user's dataset may not work in a forked process.
    """

    location: str
    dataset: Any
    indices: np.ndarray
    key: str | None = None
    files: ImageFiles | None = None
    workers: int | None = None

    @property
    def is_encoded(self) -> bool:
        return False

    @property
    def is_known_by_pixels(self) -> bool:
        return self.files is None

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, index: int) -> str:
        if self.files is not None:
            return self.files.name(index)
        return f"{self.location}, item {self.indices[index]}"

    def item(self, index: int) -> Any:
        """Return a whole item. An `OSError` means a bad file, and any other error is left to show the dataset's bug."""
        try:
            return self.dataset[int(self.indices[index])]
        except OSError as error:
            raise UnreadableImage(f"{self.name(index)}: {first_line(error)}") from error

    def first_item(self) -> Any:
        """Return the first item that can be read."""
        for index in range(len(self)):
            with suppress(UnreadableImage):
                return self.item(index)
        # This raises the dataset's own error.
        return self.dataset[int(self.indices[0])]

    def read(self, index: int) -> bytes:
        return self.stored_pixels(index).tobytes()

    def open(self, index: int, decoding: Decoding = Decoding()) -> AnyImage:
        return convert_raw(self._read_raw(index, decoding), decoding, self.name(index))

    def open_array(self, index: int, decoding: Decoding, min_side: int | None = None) -> np.ndarray:
        return reduce_to_array(self.open(index, decoding), min_side)

    def stored_pixels(self, index: int) -> np.ndarray:
        return raw_to_stored_pixels(self._read_raw(index, Decoding()))

    def content_hash(self, index: int) -> int:
        if self.files is not None:
            return self.files.content_hash(index)
        return hash_pixels(self.stored_pixels(index))

    def holdout_key(self, index: int) -> bytes:
        if self.files is not None:
            return self.files.holdout_key(index)
        return self.read(index)

    def take(self, indices: np.ndarray) -> Self:
        files = None if self.files is None else self.files.take(indices)
        return replace(self, indices=self.indices[indices], files=files)

    def fingerprint(self) -> None:
        return None

    def _read_raw(self, index: int, decoding: Decoding) -> Image.Image | np.ndarray:
        """Return an item's image as `read_raw` returns a file's, without changing the dataset's own object."""
        image = self.item(index)
        if isinstance(image, Mapping):
            image = image[self.key]
        elif isinstance(image, tuple | list):
            image = image[0]

        if not is_image(image):
            raise UserError(
                f"{self.name(index)} has {_describe(image)} in place of an image. "
                "Pass a dataset of (PIL image or uint8 tensor, label)."
            )
        if not isinstance(image, Image.Image):
            return self._to_channels_last(image)
        if high_bit_depth.is_gray(image):
            raise UserError(f"{self.location} gives images of more than 8 bits. Pass the folder of their files.")
        try:
            image.load()
        except OSError as error:
            raise UnreadableImage(f"{self.name(index)}: {first_line(error)}") from error
        if decoding.orientation == "upright" and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            return ImageOps.exif_transpose(image)
        return image

    def _to_channels_last(self, image: Tensor | np.ndarray) -> np.ndarray:
        """Return uint8 `[H, W, C]`. Where the shape does not tell, a tensor has its channels first, an array last."""
        dtype = str(image.dtype).removeprefix("torch.")
        if dtype != "uint8":
            raise UserError(
                f"{self.location} gives {dtype} images, and vitpe resizes and normalises the pixels itself. "
                "Pass a dataset of PIL images or uint8 tensors, without ToTensor or Normalize, as with transform=None."
            )
        pixels = image.numpy(force=True) if isinstance(image, Tensor) else image
        if pixels.ndim == 2:
            return pixels[..., None]
        has_channels_first = pixels.shape[0] in _USUAL_CHANNELS
        if has_channels_first == (pixels.shape[2] in _USUAL_CHANNELS):
            has_channels_first = isinstance(image, Tensor)
        return np.moveaxis(pixels, 0, 2) if has_channels_first else pixels


def is_image(value: Any) -> bool:
    """Return whether a value is a PIL image, or a tensor or an array in the shape of an image."""
    return isinstance(value, Image.Image) or (isinstance(value, Tensor | np.ndarray) and value.ndim in (2, 3))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"values of shape {list(value.shape)}"
    return f"a value of type {type(value).__name__}"
