"""Where the boxes of random resized crops fall."""

import numpy as np

from vitpe.data.config import AugmentConfig
from vitpe.sizes import Size


def draw_boxes(shapes: np.ndarray, size: Size | None, config: AugmentConfig, rng: np.random.Generator) -> np.ndarray:
    """One box (left, top, width, height) per image, as shares of its sides.

    Args:
        shapes: `[N, 2]` heights and widths.
        size: Boxes have this shape, give or take `crop_ratio`. None, for squashed images, means each image's own.
    """
    area, stretch, left, top = rng.random((4, len(shapes)))
    area = config.crop_scale + area * (1 - config.crop_scale)
    aspect = config.crop_ratio ** (2 * stretch - 1)
    if size is not None:
        aspect = aspect * (size[1] / size[0]) / (shapes[:, 1] / shapes[:, 0])
    width, height = np.sqrt(area * aspect), np.sqrt(area / aspect)
    excess = np.maximum(np.maximum(width, height), 1)
    width, height = width / excess, height / excess
    return np.stack([left * (1 - width), top * (1 - height), width, height], axis=1)
