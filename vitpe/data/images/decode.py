"""An image file to upright pixels from 0 to 255, in the channels that a model takes."""

import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageOps

from vitpe.data.images import deep
from vitpe.data.images.bands import MultiChannelImage, Picture
from vitpe.errors import first_line, import_extra
from vitpe.preprocessing import Decoding, Transparency
from vitpe.sizes import MAX_PIXELS

# Pillow also reads formats that start other programs, such as EPS, so the list is explicit.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif"),
)
# Pillow's weights for turning colour into grey.
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
File = str | os.PathLike[str] | IO[bytes]


class UnreadableImage(Exception):
    """The message names the file and the cause."""


def decode_array(content: bytes, decoding: Decoding, name: object, min_side: int | None = None) -> np.ndarray:
    """Decode an image as `decode` does, but to an `[H, W, C]` array, and as cheaply as training needs.

    With `min_side`, a large image is shrunk by a whole factor that leaves each side at least that long.
    """
    pixels = _decode_plain_jpeg(content, min_side) if decoding.channels == 3 else None
    if pixels is None:
        picture = decode(io.BytesIO(content), decoding, name, min_side)
    elif min_side is None or min(pixels.shape[:2]) < 2 * min_side:
        return pixels
    else:
        picture = Image.fromarray(pixels)
    factor = min(picture.size) // min_side if min_side else 1
    return np.array(picture.reduce(factor) if factor > 1 else picture)


def _decode_plain_jpeg(content: bytes, min_side: int | None) -> np.ndarray | None:
    """Return the pixels of a sound, upright JPEG in colour or grey, and None for any other file.

    They are Pillow's pixels, but decoded straight into an array, which saves a third of the time.
    """
    with suppress(ValueError, UnreadableImage):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        if colours in ("YCbCr", "Gray") and height * width <= MAX_PIXELS and _is_upright(content):
            excess = min(height, width) // min_side if min_side else 1
            # libjpeg is fast at a half, a quarter and an eighth of the size.
            factor = max((each for each in (2, 4, 8) if each <= excess), default=1)
            return simplejpeg.decode_jpeg(
                content, min_height=math.ceil(height / factor), min_width=math.ceil(width / factor)
            )
    return None


def _is_upright(jpeg: bytes) -> bool:
    # An orientation is in an APP1 segment. Looking for its marker is much quicker than having Pillow read the header.
    if b"\xff\xe1" not in jpeg:
        return True
    with _naming_faults(None):
        return Image.open(io.BytesIO(jpeg), formats=("JPEG",)).getexif().get(ExifTags.Base.Orientation, 1) == 1


def decode(file: File, decoding: Decoding = Decoding(), name: object = None, min_side: int | None = None) -> Picture:
    stored, name = read_values(file, decoding, name, min_side), name or file
    if isinstance(stored, np.ndarray):
        stored = _scaled(stored, decoding, name)
        return with_channels(stored, decoding.channels, name)
    if decoding.channels > 3:
        return with_channels(
            np.atleast_3d(np.asarray(stored.convert("RGBA" if stored.has_transparency_data else "RGB"))),
            decoding.channels,
            name,
        )
    colour = _as_rgb(stored, decoding.transparency)
    return colour if decoding.channels == 3 else with_channels(np.asarray(colour), decoding.channels, name)


def stored_pixels(content: bytes) -> np.ndarray:
    """Return every value of a file as `[H, W, C]`, so that two files of one picture give equal arrays.

    An image of 8 bits, in grey or colour, has the pixels that `decode` gives by default.
    """
    pixels = _decode_plain_jpeg(content, None)
    if pixels is not None:
        return pixels
    stored = read_values(io.BytesIO(content), Decoding(), all_bits=True)
    if not isinstance(stored, np.ndarray):
        return np.asarray(_as_rgb(stored))
    return stored.repeat(3, axis=2) if (stored.dtype, stored.shape[2]) == (np.uint8, 1) else stored


def _as_rgb(image: Image.Image, transparency: Transparency = "white") -> Image.Image:
    if image.has_transparency_data and transparency == "ignored":
        image = image.convert("RGBA")
    elif image.has_transparency_data:
        # The colour under a clear pixel is arbitrary. Viewers show white there.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_values(
    file: File, decoding: Decoding, name: object = None, min_side: int | None = None, all_bits: bool = False
) -> Image.Image | np.ndarray:
    """An ordinary image as Pillow holds it, and any other as `[H, W, C]` values of its own type.

    Of 16-bit colour, the lower 8 bits are read only for `all_bits` or a value range, since they need a further library.
    """
    with _naming_faults(name or file), _opened(file) as stream:
        try:
            image = Image.open(stream, formats=_FORMATS)
        except Image.UnidentifiedImageError:
            stream.seek(0)
            start = stream.read(12)
            if deep.is_tiff(start):
                return deep.read_tiff(stream, decoding, MAX_PIXELS)
            if start[4:8] != b"ftyp":
                raise ValueError("empty, or not an image in a known format") from None
            stream.seek(0)
            photo = import_extra("pillow_heif", "images").open_heif(stream)
            _check_size(photo.size)
            return photo.to_pillow()
        _check_size(image.size)
        deep_colour = deep.is_deep_colour(image)
        exact = deep_colour and (all_bits or decoding.value_range is not None)
        if image.format == "TIFF" and (exact or deep.needs_tifffile(image, decoding.channels)):
            return deep.read_tiff(stream, decoding, MAX_PIXELS)
        if exact:
            return deep.read_png(stream, decoding)
        if min_side is not None:
            image.draft(None, (min_side, min_side))
        image.load()
        if decoding.orientation == "upright":
            ImageOps.exif_transpose(image, in_place=True)
        if deep_colour:
            return deep.without_alpha(np.asarray(image).astype(np.uint16) * 257, decoding)
        return np.asarray(image)[..., None] if deep.is_deep_grey(image) else image


def is_ordinary(file: IO[bytes]) -> bool:
    """By its header, whether it has 8 bits and no further bands. A TIFF may hold anything."""
    with _naming_faults(file):
        tiff = deep.is_tiff(file.read(4))
        return not (
            tiff or deep.is_deep_grey(image := Image.open(file, formats=_FORMATS)) or deep.is_deep_colour(image)
        )


def with_channels(pixels: np.ndarray, channels: int, name: object) -> Picture:
    """From uint8 or float32 `[H, W, C]`. Grey and colour stand in for each other, but no band is dropped or made up."""
    held = pixels.shape[2]
    if held != channels and {held, channels} != {1, 3}:
        raise UnreadableImage(f"{name}: it has {held} channels, and the model takes {channels}; see data.channels")
    if pixels.dtype == np.uint8 and 3 in (held, channels):
        colour = _as_rgb(Image.fromarray(pixels if held == 3 else pixels[..., 0]))
        return colour if channels == 3 else MultiChannelImage([colour.convert("L")])
    if (held, channels) == (3, 1):
        pixels = (pixels @ _LUMINANCE)[..., None]
    planes = [Image.fromarray(pixels[..., band]) for band in range(pixels.shape[2])]
    return MultiChannelImage(planes * (channels // len(planes)))


def _scaled(values: np.ndarray, decoding: Decoding, name: object) -> np.ndarray:
    """Return a file's values on a scale of 0 to 255, in the decoding's type."""
    if values.dtype == np.uint8:
        return values
    black, white = decoding.value_range or (0, deep.white_of(values))
    # Each band is made contiguous, so that Pillow need not copy it twice.
    scaled = np.moveaxis(np.moveaxis(values, 2, 0).astype(np.float32, order="C"), 0, 2)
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
    return scaled if decoding.value_range else scaled.round(out=scaled).astype(np.uint8)


def _check_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"{size[0]}x{size[1]} is past the limit of {MAX_PIXELS:,} pixels")


def _opened(file: File) -> Any:
    return Path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file)


@contextmanager
def _naming_faults(name: object) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Four libraries decode, and a damaged file can make each raise nearly anything.
        raise UnreadableImage(f"{name}: {getattr(error, 'strerror', None) or first_line(error)}") from error
