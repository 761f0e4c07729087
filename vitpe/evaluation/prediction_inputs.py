"""The images that `predict` takes: files, folders, PIL images, tensors and arrays, gathered into one split."""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vitpe.data.decode import AnyImage, UnreadableImage, array_to_image, can_convert_channels, decode_image
from vitpe.data.readers.folders import list_images
from vitpe.data.split import NO_LABEL, Split
from vitpe.data.storage import ImageSource
from vitpe.errors import UserError, first_line
from vitpe.preprocessing import Decoding

ImageLike = str | os.PathLike[str] | Image.Image | Tensor | np.ndarray
# A file's path, a PIL image, or `[H, W, C]` uint8 pixels.
_Image = str | Image.Image | np.ndarray

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def collect_images(images: ImageLike | Iterable[ImageLike]) -> Split:
    """Return the images as a split with no labels, in the order given. A folder's are in the order of their names."""
    inputs: Any = images
    if isinstance(images, str | bytes | Tensor | np.ndarray) or not isinstance(images, Iterable):
        inputs = [images]
    collected = [image for value in inputs for image in _expand(value)]
    if not collected:
        raise UserError("There are no images to predict. Give at least one.")
    paths = [image for image in collected if isinstance(image, str)]
    if len(paths) == len(collected):
        return Split.from_files("images", "", paths)
    return Split("images", MixedImages(collected), np.full(len(collected), NO_LABEL))


def list_paths(split: Split) -> list[str | None]:
    """Return the path of each image that `collect_images` gave, and None for one in memory."""
    if isinstance(split.images, MixedImages):
        return [image if isinstance(image, str) else None for image in split.images.images]
    return [split.images.name(index) for index in range(len(split))]


@dataclass
class MixedImages(ImageSource):
    """Images of which some are in memory, and the others files."""

    images: list[_Image]
    location = ""

    def __len__(self) -> int:
        return len(self.images)

    def name(self, index: int) -> str:
        image = self.images[index]
        return image if isinstance(image, str) else f"image {index}"

    def read(self, index: int) -> bytes:
        image = self.images[index]
        if isinstance(image, str):
            return Path(image).read_bytes()
        if isinstance(image, np.ndarray):
            return image.tobytes()
        with _raise_as_unreadable(self.name(index)):
            return image.tobytes() if _is_plain_rgb(image) else _encode(image)

    def open(self, index: int, decoding: Decoding = Decoding()) -> AnyImage:
        image = self.images[index]
        name = self.name(index)
        if isinstance(image, str):
            return decode_image(image, decoding)
        if isinstance(image, np.ndarray):
            _require_channels(image, decoding.channels, name)
            return array_to_image(image, decoding.channels, name)
        with _raise_as_unreadable(name):
            return _decode_pil_image(image, decoding, name)

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, images=[self.images[index] for index in indices])

    def fingerprint(self) -> None:
        return None


def _require_channels(pixels: np.ndarray, channels: int, name: str) -> None:
    """Refuse pixels with the wrong number of channels, which is most often the wrong order of dimensions."""
    if not can_convert_channels(pixels.shape[2], channels):
        raise UserError(
            f"The pixels of {name} have {pixels.shape[2]} channels, and the model takes {channels}. "
            "A tensor is read as [C, H, W], and an array as [H, W, C]."
        )


@contextmanager
def _raise_as_unreadable(name: str) -> Iterator[None]:
    """Name the image whose file is damaged or closed. Pillow reads a file only when its pixels are first needed."""
    try:
        yield
    except (OSError, ValueError, SyntaxError, AssertionError, AttributeError) as error:
        raise UnreadableImage(f"{name}: {first_line(error)}") from error


def _decode_pil_image(image: Image.Image, decoding: Decoding, name: str) -> AnyImage:
    """Treat a PIL image's orientation, transparency, mode and values as those of a file are treated."""
    if decoding.orientation == "upright":
        image = ImageOps.exif_transpose(image)
    if _is_plain_rgb(image):
        return array_to_image(np.asarray(image), decoding.channels, name)
    return decode_image(io.BytesIO(_encode(image)), decoding, name)


def _is_plain_rgb(image: Image.Image) -> bool:
    return image.mode == "RGB" and not image.has_transparency_data


def _encode(image: Image.Image) -> bytes:
    """Return an uncompressed file of an image's pixels, without its orientation."""
    buffer = io.BytesIO()
    if image.mode in _PNG_MODES:
        image.copy().save(buffer, "PNG", compress_level=0)
    else:
        image.copy().save(buffer, "TIFF", compression="raw")
    return buffer.getvalue()


def _expand(value: ImageLike) -> Iterable[_Image]:
    """Return the images that one input stands for."""
    if isinstance(value, str | os.PathLike):
        return _list_files(Path(value).expanduser())
    if isinstance(value, Image.Image):
        return [value]
    if isinstance(value, Tensor | np.ndarray):
        return _split_pixels(value)
    raise UserError(
        f"An image is a path, a PIL image, or a uint8 tensor or array, not a {type(value).__name__}. "
        "Give one of those, or a list of them."
    )


def _list_files(path: Path) -> list[str]:
    """Return a file itself, or the images under a folder."""
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        raise UserError(f"There is no file or folder {path}. Give images, or folders of them.")
    names = list_images(path)
    if not names:
        raise UserError(f"There are no images in {path}. Give images, or folders of them.")
    return [str(path / name) for name in names]


def _split_pixels(pixels: Tensor | np.ndarray) -> list[np.ndarray]:
    """Return one image or a batch as `[H, W, C]` arrays. A tensor has its channels first, and an array last."""
    if pixels.dtype not in (torch.uint8, np.dtype(np.uint8)):
        raise UserError(
            f"The pixels are {pixels.dtype}, so their scale and normalisation are unknown. Give uint8 values from 0 to "
            "255. For a batch that is normalised already, call the model itself."
        )
    shape = list(pixels.shape)
    if len(shape) == 2:
        pixels = pixels[None] if isinstance(pixels, Tensor) else pixels[..., None]
    if isinstance(pixels, Tensor) and pixels.ndim >= 3:
        pixels = pixels.movedim(-3, -1).cpu()
    if pixels.ndim not in (3, 4) or 0 in shape:
        raise UserError(
            f"Pixels of shape {shape} are no image. A tensor is [C, H, W] and an array [H, W, C], and either may "
            "have a batch dimension first."
        )
    array = np.asarray(pixels)
    return list(array) if array.ndim == 4 else [array]
