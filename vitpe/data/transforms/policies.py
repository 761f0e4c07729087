"""RandAugment and TrivialAugment on a batch, with an operation and a strength of its own for each image.

torchvision's transforms give a whole batch one draw. The operations and their ranges are torchvision's.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from vitpe.data.config import AugmentConfig

GEOMETRIC = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
PHOTOMETRIC = ("brightness", "colour", "contrast", "sharpness", "posterize", "solarize", "autocontrast", "equalize")
_OPERATIONS = (*GEOMETRIC, *PHOTOMETRIC, "identity")
# The amount at full strength, in the order of _OPERATIONS. A translation is a share of the side.
_FULL_STRENGTH = {
    "rand": np.array([0.3, 0.3, 0.45, 0.45, 30, 0.9, 0.9, 0.9, 0.9, 4, 1, 0, 0, 0]),
    "trivial": np.array([0.99, 0.99, 0.5, 0.5, 135, 0.99, 0.99, 0.99, 0.99, 6, 1, 0, 0, 0]),
}


def draw_operations(count: int, config: AugmentConfig, rng: np.random.Generator) -> list[np.ndarray]:
    """For each round of the policy, two arrays: every image's operation, and its amount."""
    draws = []
    for _ in range({"none": 0, "trivial": 1, "rand": config.operations}[config.policy]):
        chosen = rng.integers(len(_OPERATIONS), size=count)
        strength = config.magnitude / 30 if config.policy == "rand" else rng.random(count)
        draws += [chosen, _FULL_STRENGTH[config.policy][chosen] * strength * rng.choice([-1, 1], count)]
    return draws


def apply_operations(images: Tensor, chosen: Tensor, amounts: Tensor) -> Tensor:
    """Apply operation number `chosen[i]` to image `i`. Takes and gives float pixels from 0 to 255.

    Every image goes through every operation, all but one of which leave it as it is. So no shape depends on the draws.
    """
    chosen, amounts = torch.as_tensor(chosen).view(-1, 1, 1, 1), torch.as_tensor(amounts).float().view(-1, 1, 1, 1)
    choices = chosen == torch.arange(len(_OPERATIONS), device=images.device).view(-1, 1, 1, 1, 1)
    applies = dict(zip(_OPERATIONS, choices.unbind(), strict=True))
    amount = dict(zip(_OPERATIONS, (choices * amounts).unbind(), strict=True))

    changed = _blend(images, applies["autocontrast"], amount)
    step = 2 ** amount["posterize"].abs().round()
    changed = torch.where(applies["posterize"], (images / step).floor() * step, changed)
    inverted = applies["solarize"] & (images >= 255 * (1 - amount["solarize"].abs()))
    changed = torch.where(inverted, 255 - images, changed)
    changed = torch.where(applies["equalize"], _equalize(images), changed)
    return torch.where(chosen < len(GEOMETRIC), _warp(images, *(amount[name][:, 0] for name in GEOMETRIC)), changed)


def _blend(images: Tensor, autocontrast: Tensor, amount: dict[str, Tensor]) -> Tensor:
    """The five operations that are linear in the pixels."""
    grey = TF.rgb_to_grayscale(images) if images.shape[1] == 3 else images.mean(1, keepdim=True)
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    stretch = torch.where(autocontrast & (high > low), 255 / (high - low), 0)
    gain = torch.where(stretch > 0, stretch, 1 + amount["brightness"] + amount["colour"] + amount["contrast"])
    offset = low * stretch + amount["contrast"] * grey.mean((2, 3), keepdim=True)
    blended = images * gain - (offset + amount["colour"] * grey)
    rows = images[:, :, :-2] + images[:, :, 1:-1] + images[:, :, 2:]
    around = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    blended[:, :, 1:-1, 1:-1] += amount["sharpness"] / 13 * (9 * images[:, :, 1:-1, 1:-1] - around)
    return blended.clamp_(0, 255)


def _equalize(images: Tensor) -> Tensor:
    levels = images.round().long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add(2, levels, levels.new_ones(()).expand_as(levels))
    below = counts.cumsum(2) - counts
    step = below.gather(2, levels.amax(2, keepdim=True)) // 255
    spread = ((below + step // 2) // step.clamp_min(1)).clamp_max(255)
    lookup = torch.where(step > 0, spread, torch.arange(256, device=images.device))
    return lookup.float().gather(2, levels).view_as(images)


def _warp(images: Tensor, shear_x: Tensor, shear_y: Tensor, right: Tensor, down: Tensor, degrees: Tensor) -> Tensor:
    height, width = images.shape[2:]
    y = torch.arange(height, device=images.device)[:, None] + 0.5 - height / 2
    x = torch.arange(width, device=images.device) + 0.5 - width / 2
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    # The sampling grid runs from -1 to 1 on both axes.
    columns = cos * x / width - right + (shear_x - sin) * y / width
    rows = cos * y / height - down + (shear_y + sin) * x / height
    return F.grid_sample(images - 128, 2 * torch.stack([columns, rows], dim=-1), align_corners=False) + 128
