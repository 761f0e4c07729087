"""An image file to upright RGB."""

import os

import numpy as np
from PIL import Image, ImageOps

from vitpe.errors import first_line

MAX_PIXELS = 150_000_000
# Pillow also reads formats that start other programs, such as EPS, so the list is explicit.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2"),
    # Listed although Pillow cannot read them, so that a phone's photos are named instead of passed over.
    *(".heic", ".heif"),
)


class UnreadableImage(Exception):
    """The message names the file and the cause."""


def decode(path: str | os.PathLike[str]) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"{image.width}x{image.height} is past the limit of {MAX_PIXELS:,} pixels")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage(f"{path}: empty, or not an image in a known format") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"{path}: {first_line(error)}") from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which turns a deep image white.
        pixels, white = np.asarray(image), 1 if image.mode == "F" else 65_535
        if not 0 <= pixels.min() <= pixels.max() <= white:
            raise ValueError(f"its values are outside 0 to {white}, so their scale is unknown; save it with 8 bits")
        image = Image.fromarray((pixels / white * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        # The colour under a clear pixel is arbitrary. Viewers show white there.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
