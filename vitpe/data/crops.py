"""Random resized crops: where the boxes fall, and cutting them from a whole batch at once."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.data.config import AugmentConfig
from vitpe.sizes import Size

# Sampling at points does not antialias, so an image that is more than this times the size is first shrunk to that.
HEADROOM = 1.25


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


def crop_batch(images: Tensor, boxes: Tensor, size: Size, interpolation: str) -> Tensor:
    """Cut each image's box and resize it. Takes and gives float pixels from 0 to 255."""
    mode = "bilinear" if interpolation == "bilinear" else "bicubic"
    near = [min(side, round(HEADROOM * wanted)) for side, wanted in zip(images.shape[-2:], size, strict=True)]
    if near != list(images.shape[-2:]):
        images = F.interpolate(images, near, mode=mode, antialias=True)

    def centres(start: Tensor, extent: Tensor, count: int) -> Tensor:
        steps = (torch.arange(count, device=images.device) + 0.5) / count
        return 2 * (start[:, None] + extent[:, None] * steps) - 1

    left, top, width, height = boxes.unbind(1)
    across, down = centres(left, width, size[1])[:, None, :], centres(top, height, size[0])[:, :, None]
    grid = torch.stack(torch.broadcast_tensors(across, down), dim=-1)
    return F.grid_sample(images, grid, mode=mode, padding_mode="border", align_corners=False).clamp_(0, 255)
