"""Decode an image file to upright pixels from 0 to 255, in the channels that a model takes.

`decode_image` is the general path. `decode_array` gives the same pixels faster, for training.
"""

import io
import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from vitpe.data import high_bit_depth
from vitpe.errors import first_line, import_extra
from vitpe.preprocessing import Decoding, Transparency
from vitpe.sizes import MAX_PIXELS

IMAGE_EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".pbm",
    ".avif",
    ".jp2",
    ".heic",
    ".heif",
)
# Pillow also reads formats that start other programs, such as EPS, so the list is explicit.
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
# Pillow's weights for turning colour into grey.
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
# libjpeg is fast at a half, a quarter and an eighth of the size.
_JPEG_SHRINK_FACTORS = (2, 4, 8)
# The JPEG segment that holds the orientation, if there is one.
_APP1_MARKER = b"\xff\xe1"
# 255 times this is 65,535.
_8_TO_16_BITS = 257


class UnreadableImage(Exception):
    """An image cannot be decoded. The message names the file and the cause."""


@dataclass
class MultiChannelImage:
    """An image that is not 8-bit RGB, with the few members of Pillow's image that vitpe uses.

    Pillow has no mode for most such images, so each channel is held as a separate grey image.
    """

    channels: list[Image.Image]

    @property
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.channels[0].size

    def reduce(self, factor: int) -> Self:
        """Shrink every channel by a whole factor."""
        return type(self)([channel.reduce(factor) for channel in self.channels])

    def resize(self, *args: Any, **kwargs: Any) -> Self:
        """Resize every channel, with the arguments of Pillow's `resize`."""
        return type(self)([channel.resize(*args, **kwargs) for channel in self.channels])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.stack([np.asarray(channel, dtype) for channel in self.channels], axis=-1)


AnyImage = Image.Image | MultiChannelImage
PathOrFile = str | os.PathLike[str] | IO[bytes]


def decode_image(
    file: PathOrFile, decoding: Decoding = Decoding(), name: object = None, min_side: int | None = None
) -> AnyImage:
    """Decode a file to an image with values from 0 to 255.

    Args:
        file: A path, or an open binary file.
        decoding: The channels, the value range, and what to do with orientation and transparency.
        name: What an error calls the file. By default, `file` itself.
        min_side: Lets a JPEG be decoded at a smaller size, with each side at least this long.

    Raises:
        UnreadableImage: The file is damaged, or its values or channels do not suit `decoding`.
    """
    name = name or file
    return convert_raw(read_raw(file, decoding, name, min_side), decoding, name)


def convert_raw(raw: Image.Image | np.ndarray, decoding: Decoding, name: object) -> AnyImage:
    """Turn what `read_raw` returns into an image with values from 0 to 255, in the decoding's channels."""
    if isinstance(raw, np.ndarray):
        return array_to_image(_scale_to_255(raw, decoding, name), decoding.channels, name)
    if decoding.channels > 3:
        mode = "RGBA" if raw.has_transparency_data else "RGB"
        return array_to_image(np.asarray(raw.convert(mode)), decoding.channels, name)
    rgb = _to_rgb(raw, decoding.transparency)
    if decoding.channels == 3:
        return rgb
    return array_to_image(np.asarray(rgb), decoding.channels, name)


def decode_array(content: bytes, decoding: Decoding, name: object, min_side: int | None = None) -> np.ndarray:
    """Decode a file's bytes as `decode_image` does, but to an `[H, W, C]` array, and as cheaply as training needs.

    With `min_side`, a large image is shrunk by a whole factor that leaves each side at least that long.
    """
    pixels = _decode_plain_jpeg(content, min_side) if decoding.channels == 3 else None
    if pixels is None:
        image = decode_image(io.BytesIO(content), decoding, name, min_side)
    elif min_side is None or min(pixels.shape[:2]) < 2 * min_side:
        return pixels
    else:
        image = Image.fromarray(pixels)
    return reduce_to_array(image, min_side)


def reduce_to_array(image: AnyImage, min_side: int | None) -> np.ndarray:
    """Return an image as `[H, W, C]`, shrunk by a whole factor that leaves each side at least `min_side` long."""
    factor = min(image.size) // min_side if min_side else 1
    if factor > 1:
        image = image.reduce(factor)
    return np.array(image)


def decode_stored_pixels(content: bytes) -> np.ndarray:
    """Return every value of a file as `[H, W, C]`, so that two files of one picture give equal arrays.

    An image of 8 bits, in grey or colour, has the pixels that `decode_image` gives by default.
    """
    pixels = _decode_plain_jpeg(content, min_side=None)
    if pixels is not None:
        return pixels
    return raw_to_stored_pixels(read_raw(io.BytesIO(content), Decoding(), all_bits=True))


def raw_to_stored_pixels(raw: Image.Image | np.ndarray) -> np.ndarray:
    """Turn what `read_raw` returns into the array that `decode_stored_pixels` describes."""
    if not isinstance(raw, np.ndarray):
        return np.asarray(_to_rgb(raw))
    if raw.dtype == np.uint8 and raw.shape[2] == 1:
        return raw.repeat(3, axis=2)
    return raw


def array_to_image(pixels: np.ndarray, channels: int, name: object) -> AnyImage:
    """Turn an array into an image with the given number of channels.

    Args:
        pixels: uint8 or float32 `[H, W, C]`.
        channels: Grey and colour are converted to each other, but no other channel is dropped or made up.
        name: What an error calls the image.
    """
    stored_channels = pixels.shape[2]
    if not can_convert_channels(stored_channels, channels):
        raise UnreadableImage(
            f"{name}: it has {stored_channels} channels, and the model takes {channels}; see data.channels"
        )
    if pixels.dtype == np.uint8 and 3 in (stored_channels, channels):
        rgb = _to_rgb(Image.fromarray(pixels if stored_channels == 3 else pixels[..., 0]))
        if channels == 3:
            return rgb
        return MultiChannelImage([rgb.convert("L")])

    if stored_channels == 3 and channels == 1:
        pixels = (pixels @ _LUMINANCE)[..., None]
    planes = [Image.fromarray(pixels[..., channel]) for channel in range(pixels.shape[2])]
    if stored_channels == 1 and channels == 3:
        planes *= 3
    return MultiChannelImage(planes)


def can_convert_channels(stored_channels: int, channels: int) -> bool:
    """Return whether an image that has `stored_channels` can be decoded to `channels`."""
    return stored_channels == channels or {stored_channels, channels} == {1, 3}


def read_raw(
    file: PathOrFile, decoding: Decoding, name: object = None, min_side: int | None = None, all_bits: bool = False
) -> Image.Image | np.ndarray:
    """Read a file without scaling its values or converting its channels.

    Args:
        file: A path, or an open binary file.
        decoding: What to do with orientation and transparency, and which channels to expect of a TIFF.
        name: What an error calls the file. By default, `file` itself.
        min_side: Lets a JPEG be decoded at a smaller size, with each side at least this long.
        all_bits: Read the lower 8 bits of 16-bit colour. They need a further library, so they are otherwise read only
            if `decoding` has a value range.

    Returns:
        An ordinary 8-bit image as Pillow holds it, and any other as `[H, W, C]` values of the file's dtype.
    """
    with _raise_as_unreadable(name or file), _open_binary(file) as stream:
        try:
            image = Image.open(stream, formats=_PILLOW_FORMATS)
        except Image.UnidentifiedImageError:
            return _read_without_pillow(stream, decoding)
        _check_size(image.size)

        is_high_bit_depth_color = high_bit_depth.is_color(image)
        needs_all_bits = is_high_bit_depth_color and (all_bits or decoding.value_range is not None)
        if image.format == "TIFF" and (needs_all_bits or high_bit_depth.needs_tifffile(image, decoding.channels)):
            return high_bit_depth.read_tiff(stream, decoding)
        if needs_all_bits:
            return high_bit_depth.read_png(stream, decoding)

        if min_side is not None:
            image.draft(None, (min_side, min_side))
        image.load()
        if decoding.orientation == "upright":
            ImageOps.exif_transpose(image, in_place=True)
        if is_high_bit_depth_color:
            return high_bit_depth.remove_alpha(np.asarray(image).astype(np.uint16) * _8_TO_16_BITS, decoding)
        if high_bit_depth.is_gray(image):
            return np.asarray(image)[..., None]
        return image


def is_plain_8_bit(file: IO[bytes]) -> bool:
    """Return whether a file's header shows 8 bits and no further channels. No TIFF counts: it may hold anything."""
    with _raise_as_unreadable(file):
        if high_bit_depth.is_tiff(file.read(4)):
            return False
        image = Image.open(file, formats=_PILLOW_FORMATS)
        return not (high_bit_depth.is_gray(image) or high_bit_depth.is_color(image))


def _read_without_pillow(stream: IO[bytes], decoding: Decoding) -> Image.Image | np.ndarray:
    """Read a file that Pillow does not recognise: an unusual TIFF, or a phone's HEIF photo."""
    stream.seek(0)
    header = stream.read(12)
    if high_bit_depth.is_tiff(header):
        return high_bit_depth.read_tiff(stream, decoding)
    is_heif = header[4:8] == b"ftyp"
    if not is_heif:
        raise ValueError("empty, or not an image in a known format") from None
    stream.seek(0)
    photo = import_extra("pillow_heif", "images").open_heif(stream)
    _check_size(photo.size)
    return photo.to_pillow()


def _decode_plain_jpeg(content: bytes, min_side: int | None) -> np.ndarray | None:
    """Return the pixels of a sound, upright JPEG in colour or grey, and None for any other file.

    They are Pillow's pixels, but decoded straight into an array, which saves a third of the time.
    """
    with suppress(ValueError, UnreadableImage):
        height, width, color_space, _ = simplejpeg.decode_jpeg_header(content)
        if color_space in ("YCbCr", "Gray") and height * width <= MAX_PIXELS and _is_upright(content):
            max_factor = min(height, width) // min_side if min_side else 1
            factor = max((factor for factor in _JPEG_SHRINK_FACTORS if factor <= max_factor), default=1)
            return simplejpeg.decode_jpeg(
                content, min_height=math.ceil(height / factor), min_width=math.ceil(width / factor)
            )
    return None


def _is_upright(jpeg: bytes) -> bool:
    # Looking for the marker is much quicker than having Pillow read the header.
    if _APP1_MARKER not in jpeg:
        return True
    with _raise_as_unreadable(name=None):
        exif = Image.open(io.BytesIO(jpeg), formats=("JPEG",)).getexif()
        return exif.get(ExifTags.Base.Orientation, 1) == 1


def _to_rgb(image: Image.Image, transparency: Transparency = "white") -> Image.Image:
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if transparency != "ignored":
            # The colour under a clear pixel is arbitrary. Viewers show white there.
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_to_255(values: np.ndarray, decoding: Decoding, name: object) -> np.ndarray:
    """Return a file's values on a scale of 0 to 255: as float32 if the decoding has a value range, else as uint8."""
    if values.dtype == np.uint8:
        return values
    black, white = decoding.value_range or (0, high_bit_depth.default_white(values))
    # Each channel is made contiguous, so that Pillow need not copy it twice.
    channels_first = np.moveaxis(values, 2, 0).astype(np.float32, order="C")
    scaled = np.moveaxis(channels_first, 0, 2)
    if values.dtype.kind == "f":
        # Satellite images mark a pixel with no data as NaN.
        np.nan_to_num(scaled, copy=False, nan=black)
    if decoding.value_range is None and not 0 <= scaled.min() <= scaled.max() <= white:
        raise UnreadableImage(
            f"{name}: its values are outside 0 to {white}, so their scale is unknown; see data.value_range"
        )
    scaled -= black
    scaled /= white - black
    scaled *= 255
    scaled.clip(0, 255, out=scaled)
    if decoding.value_range:
        return scaled
    return scaled.round(out=scaled).astype(np.uint8)


def _check_size(size: tuple[int, int]) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise ValueError(f"{width}x{height} is past the limit of {MAX_PIXELS:,} pixels")


def _open_binary(file: PathOrFile) -> AbstractContextManager[IO[bytes]]:
    """Open a path. A file that is open already is passed through, and left open."""
    if isinstance(file, str | os.PathLike):
        return Path(file).open("rb")
    return nullcontext(file)


@contextmanager
def _raise_as_unreadable(name: object) -> Iterator[None]:
    """Turn any error but a lack of memory into an `UnreadableImage` that names the file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Four libraries decode, and a damaged file can make each raise nearly anything.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise UnreadableImage(f"{name}: {cause}") from error
