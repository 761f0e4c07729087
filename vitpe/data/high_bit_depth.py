"""Read the true values of TIFFs and PNGs that hold more than Pillow gives: over 8 bits, floats, or many channels.

A TIFF's channels are also called bands or samples.
"""

from importlib.util import find_spec
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image

from vitpe.errors import import_extra
from vitpe.preprocessing import Decoding
from vitpe.sizes import MAX_PIXELS

_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

# TIFF tags, and some of their values.
_BITS_PER_SAMPLE = 258
_COMPRESSION = 259
_ORIENTATION = 274
_SAMPLES_PER_PIXEL = 277
_PREDICTOR = 317
_SAMPLE_FORMAT = 339
_FLOAT_PREDICTOR = 3
_UNSIGNED_INTEGER = 1
# None, and two names for deflate. tifffile needs imagecodecs for the others.
_BUILT_IN_COMPRESSIONS = (1, 8, 32946)
# The axes to flip for the orientations 1 to 4. The orientations 5 to 8 are the same after a transpose.
_FLIPPED_AXES = ((), (1,), (0, 1), (0,))


def read_tiff(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    """Read a TIFF as upright `[H, W, C]` values, whether its channels are stored first, last or as pages."""
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        page = tiff.pages.first
        if page.imagelength * page.imagewidth > MAX_PIXELS:
            raise ValueError(f"{page.imagewidth}x{page.imagelength} is past the limit of {MAX_PIXELS:,} pixels")
        _check_not_a_stack(tiff, decoding.channels)
        shape = _image_shape(series)
        pixels = np.atleast_3d(series.asarray().reshape(shape))
        orientation = page.tags.valueof(_ORIENTATION, 1)

    if _has_channels_first(shape, series.axes, decoding.channels):
        pixels = np.moveaxis(pixels, 0, -1)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        pixels = _invert(pixels, decoding)
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    pixels = np.flip(pixels, _FLIPPED_AXES[(orientation - 1) % 4])
    if any(page.extrasamples):
        return remove_alpha(pixels, decoding)
    return pixels


def read_png(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    """Read all 16 bits of a colour PNG, as `[H, W, C]`."""
    file.seek(0)
    values = import_extra("imagecodecs", "images").png_decode(file.read())
    return remove_alpha(values, decoding)


def remove_alpha(values: np.ndarray, decoding: Decoding) -> np.ndarray:
    """Remove the last channel of an image whose file calls it opacity, unless it seems to be data.

    Many such channels are near infrared. One is taken for opacity only if it is uniform or reaches opaque, or if the
    decoding ignores transparency. It is always kept for a model that takes that many channels.
    """
    if values.ndim < 3 or values.shape[2] not in (2, 4) or values.shape[2] == decoding.channels:
        return values
    color = values[..., :-1]
    alpha = values[..., -1:]
    if alpha.min() == alpha.max() > 0 or decoding.transparency == "ignored":
        return color
    white = default_white(values)
    if alpha.max() != white:
        return values
    on_white = white + (color - float(white)) * (alpha / white)
    return on_white.astype(values.dtype)


def default_white(values: np.ndarray) -> int:
    """Return the value that is white in an array of this dtype, where no value range is given."""
    if values.dtype.kind in "fb":
        return 1
    if values.dtype == np.uint8:
        return 255
    return 65_535


def is_tiff(header: bytes) -> bool:
    """Return whether a file that starts with these bytes is a TIFF."""
    return header.startswith(_TIFF_MAGIC)


def is_gray(image: Image.Image) -> bool:
    """Return whether an image is grey, with more than 8 bits."""
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def is_color(image: Any) -> bool:
    """Return whether an image is in colour, with more than 8 bits, of which Pillow keeps only the top 8.

    Call this before the image is loaded.
    """
    if image.format not in ("TIFF", "PNG") or is_gray(image):
        return False
    if image.format == "TIFF":
        return np.max(image.tag_v2.get(_BITS_PER_SAMPLE, 8)) > 8
    raw_mode = str(image.tile[0][3])
    return ";16" in raw_mode


def needs_tifffile(image: Any, channels: int) -> bool:
    """Return whether a TIFF that Pillow has opened should be read by `read_tiff`, for a model of so many channels.

    Pillow hides a TIFF's further channels, and misreads some byte orders, signs and layouts of a high bit depth.
    """
    tags = image.tag_v2
    has_hidden_channels = tags.get(_SAMPLES_PER_PIXEL, 1) > len(image.getbands())
    bits = np.max(tags.get(_BITS_PER_SAMPLE, 8))
    if channels not in (1, 3) or has_hidden_channels or _has_equal_pages(image):
        return True

    is_signed_or_float = np.max(tags.get(_SAMPLE_FORMAT, _UNSIGNED_INTEGER)) > _UNSIGNED_INTEGER
    # A fourth channel that the file calls opacity may be near infrared.
    is_unusual = bits > 8 or is_signed_or_float or image.mode == "RGBA"
    needs_imagecodecs = (
        tags.get(_COMPRESSION, 1) not in _BUILT_IN_COMPRESSIONS
        or tags.get(_PREDICTOR) == _FLOAT_PREDICTOR
        or bits % 8 != 0
    )
    return is_unusual and (not needs_imagecodecs or find_spec("imagecodecs") is not None)


def _has_equal_pages(image: Any) -> bool:
    """Return whether a TIFF has a second page of the first one's size. A smaller one is a preview."""
    if not image.is_animated:
        return False
    size = image.size
    image.seek(1)
    is_equal = image.size == size
    image.seek(0)
    return is_equal


def _check_not_a_stack(tiff: Any, channels: int) -> None:
    """Refuse a TIFF of several pages, unless the file or the model's number of channels says that they are channels."""
    series = tiff.series[0]
    num_pages = len(series.pages)
    if num_pages == 1:
        num_pages = sum(page.shape == tiff.pages.first.shape for page in tiff.pages)
    elif channels not in (1, 3) or series.kind == "shaped" or "C" in series.axes:
        return
    if num_pages > 1:
        raise ValueError(
            f"it is a stack of {num_pages} pages. If they are bands, add --data.channels {num_pages}. "
            "If they are slices, save each as a file"
        )


def _image_shape(series: Any) -> list[int]:
    """Return the two or three axes of a TIFF's image, in the order in which they are stored."""
    shape = list(series.shape)
    if len(shape) > 3:
        shape = [length for length in shape if length > 1]
    if len(shape) not in (2, 3) or np.prod(shape, dtype=float) > 3 * MAX_PIXELS:
        raise ValueError(f"its shape, {series.shape}, is not one image's within the limit of {MAX_PIXELS:,} pixels")
    return shape


def _has_channels_first(shape: list[int], axes: str, channels: int) -> bool:
    """Return whether a TIFF's first axis holds its channels. In tifffile's `axes`, they are "S" or "C".

    The model's number of channels settles it, and then the rule that an image has fewer channels than rows.
    """
    if len(shape) != 3 or axes[-1] == "S" or shape[-1] == channels:
        return False
    return shape[0] == channels or shape[0] < shape[2] or axes[0] in "CS"


def _invert(pixels: np.ndarray, decoding: Decoding) -> np.ndarray:
    """Swap black and white, for a file in which the lowest value is white."""
    if pixels.dtype == np.uint8 or not decoding.value_range:
        black, white = 0.0, float(default_white(pixels))
    else:
        black, white = decoding.value_range
    return (black + white - pixels.astype(float).clip(black, white)).astype(pixels.dtype)
