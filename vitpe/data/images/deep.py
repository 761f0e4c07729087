"""Reading the true values of files that hold more than Pillow gives: many bands, floats, or colour beyond 8 bits."""

from typing import IO, Any

import numpy as np
import tifffile
from PIL import Image

from vitpe.extras import import_extra

_BITS_PER_SAMPLE, _DESCRIPTION, _SAMPLES_PER_PIXEL = 258, 270, 277
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def is_tiff(start: bytes) -> bool:
    return start.startswith(_TIFF_STARTS)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def is_deep_colour(image: Any) -> bool:
    """Of such a file, Pillow keeps only the top 8 bits. Ask before it is loaded."""
    if image.format == "TIFF":
        return not is_deep_grey(image) and np.max(image.tag_v2.get(_BITS_PER_SAMPLE, 8)) > 8
    return image.format == "PNG" and not is_deep_grey(image) and ";16" in str(image.tile[0][3])


def hides_bands(image: Any, channels: int) -> bool:
    """Whether Pillow would take a TIFF's first plane or first three bands for the whole image."""
    if image.format != "TIFF":
        return False
    as_an_array = str(image.tag_v2.get(_DESCRIPTION, "")).startswith('{"shape"')
    samples = image.tag_v2.get(_SAMPLES_PER_PIXEL, 1)
    return (
        channels not in (1, 3)
        or samples > max(len(image.getbands()), 4)
        or (samples > 1 and len(image.getbands()) == 1)
        or (as_an_array and image.n_frames > 1)
    )


def read_png(file: IO[bytes]) -> np.ndarray:
    file.seek(0)
    return import_extra("imagecodecs", "images").png_decode(file.read())


def read_tiff(file: IO[bytes], channels: int, most_pixels: int) -> np.ndarray:
    """`[H, W, C]`, whether the bands are stored first, last or as pages."""
    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        series = tiff.series[0]
        shape = [side for side in series.shape if side > 1] if len(series.shape) > 3 else list(series.shape)
        if len(shape) not in (2, 3) or np.prod(shape, dtype=float) > 3 * most_pixels:
            raise ValueError(
                f"its shape, {series.shape}, is not that of one image within the limit of {most_pixels:,} pixels"
            )
        pixels = series.asarray().reshape(shape)
    if pixels.ndim == 2:
        return pixels[..., None]
    # The count that is wanted settles it, and then the rule that an image has fewer bands than rows.
    if series.axes[-1] == "S" or shape[2] == channels or (shape[0] != channels and shape[2] <= shape[0]):
        return pixels
    return np.moveaxis(pixels, 0, -1)
