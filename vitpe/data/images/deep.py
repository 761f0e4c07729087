"""The true values of files that hold more than Pillow gives: many bands, floats, or more than 8 bits."""

from importlib.util import find_spec
from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image

from vitpe.errors import import_extra
from vitpe.preprocessing import Decoding

_BITS = 258
_COMPRESSION = 259
_ORIENTATION = 274
_SAMPLES = 277
_PREDICTOR = 317
_SAMPLE_FORMAT = 339
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# None, and two names for deflate. tifffile needs imagecodecs for the others.
_BUILT_IN_COMPRESSIONS = (1, 8, 32946)


def is_tiff(start: bytes) -> bool:
    return start.startswith(_TIFF_STARTS)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def is_deep_colour(image: Any) -> bool:
    """Of such a file, Pillow keeps only the top 8 bits. Ask before it is loaded."""
    if image.format == "TIFF":
        return not is_deep_grey(image) and np.max(image.tag_v2.get(_BITS, 8)) > 8
    return image.format == "PNG" and not is_deep_grey(image) and ";16" in str(image.tile[0][3])


def white_of(values: np.ndarray) -> int:
    """Where no range is given."""
    return 1 if values.dtype.kind in "fb" else 255 if values.dtype == np.uint8 else 65_535


def needs_tifffile(image: Any, channels: int) -> bool:
    """Pillow hides a TIFF's further bands, and misreads some byte orders, signs and layouts of deep ones."""
    tags, bands = image.tag_v2, len(image.getbands())
    samples, bits = tags.get(_SAMPLES, 1), np.max(tags.get(_BITS, 8))
    if channels not in (1, 3) or samples > bands or _has_equal_pages(image):
        return True
    built_in = tags.get(_COMPRESSION, 1) in _BUILT_IN_COMPRESSIONS and tags.get(_PREDICTOR) != 3 and bits % 8 == 0
    # A fourth band that the file calls opacity may be near infrared.
    is_unusual = bits > 8 or np.max(tags.get(_SAMPLE_FORMAT, 1)) > 1 or image.mode == "RGBA"
    return is_unusual and (built_in or find_spec("imagecodecs") is not None)


def _has_equal_pages(image: Any) -> bool:
    """Return whether a TIFF has a second page of the first one's size. A smaller one is a preview."""
    if not image.is_animated:
        return False
    size = image.size
    image.seek(1)
    is_equal = image.size == size
    image.seek(0)
    return is_equal


def read_png(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    file.seek(0)
    return without_alpha(import_extra("imagecodecs", "images").png_decode(file.read()), decoding)


def read_tiff(file: IO[bytes], decoding: Decoding, most_pixels: int) -> np.ndarray:
    """Upright `[H, W, C]`, whether the bands are stored first, last or as pages."""
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        stack, page = tiff.series[0], tiff.pages.first
        if page.imagelength * page.imagewidth > most_pixels:
            raise ValueError(f"{page.imagewidth}x{page.imagelength} is past the limit of {most_pixels:,} pixels")
        pages = sum(other.shape == page.shape for other in tiff.pages) if len(stack.pages) == 1 else len(stack.pages)
        are_bands = len(stack.pages) > 1 and (
            decoding.channels not in (1, 3) or stack.kind == "shaped" or "C" in stack.axes
        )
        if pages > 1 and not are_bands:
            raise ValueError(
                f"it is a stack of {pages} pages. If they are bands, add --data.channels {pages}. "
                "If they are slices, save each as a file"
            )
        shape = [side for side in stack.shape if side > 1] if len(stack.shape) > 3 else list(stack.shape)
        if len(shape) not in (2, 3) or np.prod(shape, dtype=float) > 3 * most_pixels:
            raise ValueError(f"its shape, {stack.shape}, is not one image's within the limit of {most_pixels:,} pixels")
        pixels, orientation = np.atleast_3d(stack.asarray().reshape(shape)), page.tags.valueof(_ORIENTATION, 1)
    # The count that is wanted settles it, and then the rule that an image has fewer bands than rows.
    last = stack.axes[-1] == "S" or shape[-1] == decoding.channels
    if len(shape) == 3 and not last and (shape[0] == decoding.channels or shape[0] < shape[2] or stack.axes[0] in "CS"):
        pixels = np.moveaxis(pixels, 0, -1)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        ends = (0, 255) if pixels.dtype == np.uint8 else decoding.value_range or (0, white_of(pixels))
        pixels = (sum(ends) - pixels.astype(float).clip(*ends)).astype(pixels.dtype)
    pixels = np.flip(
        pixels.swapaxes(0, 1) if orientation > 4 else pixels, ((), (1,), (0, 1), (0,))[(orientation - 1) % 4]
    )
    return without_alpha(pixels, decoding) if any(page.extrasamples) else pixels


def without_alpha(values: np.ndarray, decoding: Decoding) -> np.ndarray:
    """A last band that a file calls opacity is that only if it is even or reaches opaque. Many are near infrared."""
    if values.ndim < 3 or values.shape[2] not in (2, 4) or values.shape[2] == decoding.channels:
        return values
    colour, alpha, white = values[..., :-1], values[..., -1:], white_of(values)
    if alpha.min() == alpha.max() > 0 or decoding.transparency == "ignored":
        return colour
    return (white + (colour - float(white)) * (alpha / white)).astype(values.dtype) if alpha.max() == white else values
