"""Random resized crops: where the boxes fall, and cutting them from a whole batch at once."""

import numpy as np
import torch
from torch import Tensor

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


def crop_batch(images: Tensor, boxes: Tensor, size: Size, interpolation: str) -> Tensor:
    """Cut each image's box and resize it, as Pillow does. Takes and gives float pixels from 0 to 255.

    torch's `grid_sample` does not antialias, and its `interpolate` has one box for a whole batch.
    """
    left, top, width, height = boxes.unbind(1)
    down = _axis_weights(top, height, images.shape[2], size[0], interpolation)
    across = _axis_weights(left, width, images.shape[3], size[1], interpolation)
    return torch.einsum("nciw,njw->ncij", torch.einsum("nih,nchw->nciw", down, images), across).clamp_(0, 255)


def _axis_weights(start: Tensor, extent: Tensor, old: int, new: int, interpolation: str) -> Tensor:
    """`[N, new, old]`. The kernel widens where the box shrinks."""
    step = (extent * old / new)[:, None, None]
    centres = old * start[:, None, None] + step * (torch.arange(new, device=start.device)[:, None] + 0.5)
    far = (torch.arange(old, device=start.device) + 0.5 - centres).abs() / step.clamp_min(1)
    if interpolation == "bilinear":
        weights = (1 - far).clamp_min(0)
    else:
        far = far.clamp_max(2)
        weights = torch.where(far < 1, (1.5 * far - 2.5) * far * far + 1, ((2.5 - 0.5 * far) * far - 4) * far + 2)
    return weights / weights.sum(-1, keepdim=True)
