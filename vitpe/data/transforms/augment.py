"""Augmentation of a batch: random draws on the host, sent in one copy, and applied on the device.

The device's part has no branch or shape that depends on the draws, so it never waits and compiles to one graph.
"""

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from vitpe.data.config import AugmentConfig
from vitpe.data.transforms.policies import apply_operations, draw_operations
from vitpe.data.transforms.resize import crop_batch
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size

_BLUR_KERNEL = 5
# The columns of the draws: flip, blur, the erased rectangle, the pasted rectangle and the blend. The policy's follow.
_COLUMNS = (1, 1, 4, 4, 1)


def apply_draws(
    pixels: Tensor,
    labels: Tensor,
    boxes: Tensor | None,
    draws: Tensor,
    frame: Tensor,
    config: AugmentConfig,
    preprocessing: Preprocessing,
    classes: int,
) -> tuple[Tensor, Tensor]:
    """Normalised images and their labels, which under mixing are `[N, classes]` shares.

    `pixels` are NHWC. `frame` is `[H, W, 0]`: a compiler lets a shape vary, but not a number.
    """
    flips, blurs, erased, pasted, blends = draws[:, : sum(_COLUMNS), None, None].split(list(_COLUMNS), dim=1)
    images = pixels.permute(0, 3, 1, 2).float()
    if boxes is not None:
        images = crop_batch(images, boxes, (frame.shape[0], frame.shape[1]), preprocessing.interpolation).clamp_(0, 255)
    if config.flip:
        images = torch.where(flips > 0, images.flip(3), images)
    for column in range(sum(_COLUMNS), draws.shape[1], 2):
        images = apply_operations(images, draws[:, column], draws[:, column + 1])
    if config.blur and images.shape[2] > _BLUR_KERNEL // 2 and images.shape[3] > _BLUR_KERNEL // 2:
        images = images.lerp(TF.gaussian_blur(images, [_BLUR_KERNEL] * 2, [1.0] * 2), blurs)
    images = preprocessing.normalize(images)
    if config.erase:
        images = images * ~_inside(erased, images)
    if not (config.mixup or config.cutmix):
        return images, labels
    # Each image is mixed with the one before it, which works for a batch of any length.
    weights = _inside(pasted, images) + blends
    own = labels if labels.ndim == 2 else (labels[:, None] == torch.arange(classes, device=labels.device)).float()
    return images.lerp(images.roll(1, 0), weights), own.lerp(own.roll(1, 0), weights.mean((2, 3)))


def draw_augmentation(count: int, size: Size, config: AugmentConfig, seed: int) -> Tensor:
    """A row for each image. Stored runs resume on these draws, so their order is fixed."""
    rng = np.random.default_rng([seed, 1])
    flips = blurs = blends = np.zeros(count)
    erased = pasted = np.zeros((count, 4))
    if config.flip:
        flips = (rng.random(count) < config.flip).astype(float)
    operations = draw_operations(count, config, rng)
    if config.blur and min(size) > _BLUR_KERNEL // 2:
        blurs = rng.random(count) * (rng.random(count) < config.blur)
    if config.erase:
        areas = rng.uniform(0.02, 1 / 3, count) * (rng.random(count) < config.erase)
        erased = _rectangles(size, areas, 3.3 ** rng.uniform(-1, 1, count), rng)
    if config.mixup or config.cutmix:
        cut = rng.random(count) < (0.5 if config.mixup and config.cutmix else bool(config.cutmix))
        alphas = np.where(cut, config.cutmix, config.mixup)
        taken = rng.beta(alphas, alphas) * (rng.random(count) < config.mix_prob)
        pasted, blends = _rectangles(size, taken * cut, np.ones(count), rng), taken * ~cut
    return torch.from_numpy(np.column_stack([flips, blurs, erased, pasted, blends, *operations])).float()


def _rectangles(size: Size, areas: np.ndarray, aspects: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`[N, 4]`: the top, bottom, left and right of one rectangle per image, of that share of its area."""
    edges = []
    for shares, side in zip((np.sqrt(areas * aspects), np.sqrt(areas / aspects)), size, strict=True):
        lengths = (np.minimum(shares, 1) * side).round()
        starts = rng.integers(side - lengths + 1)
        edges += [starts, starts + lengths]
    return np.column_stack(edges)


def _inside(rectangles: Tensor, images: Tensor) -> Tensor:
    """A boolean `[N, 1, H, W]` mask."""
    top, bottom, left, right = rectangles.split(1, dim=1)
    rows, columns = (torch.arange(side, device=images.device) for side in images.shape[2:])
    return ((rows[:, None] >= top) & (rows[:, None] < bottom)) & ((columns >= left) & (columns < right))
