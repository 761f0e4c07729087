"""RandAugment and TrivialAugment on a batch, with an operation and a strength of its own for each image.

torchvision's transforms give a whole batch one draw. The operations and their ranges are torchvision's.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from vitpe.data.config import AugmentConfig

GEOMETRIC = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")


def _blend(images: Tensor, neutral: Tensor | float, change: Tensor) -> Tensor:
    return (images + change * (images - neutral)).clamp_(0, 255)


def _posterize(images: Tensor, dropped_bits: Tensor) -> Tensor:
    step = 2 ** dropped_bits.abs().round()
    return (images / step).floor() * step


# Each takes float pixels from 0 to 255, and an amount of shape [N, 1, 1, 1].
PHOTOMETRIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "brightness": lambda images, amount: _blend(images, 0.0, amount),
    "colour": lambda images, amount: _blend(images, TF.rgb_to_grayscale(images), amount),
    "contrast": lambda images, amount: _blend(images, TF.rgb_to_grayscale(images).mean((2, 3), keepdim=True), amount),
    "sharpness": lambda images, amount: _blend(images, TF.adjust_sharpness(images / 255, 0.0) * 255, amount),
    "posterize": _posterize,
    "solarize": lambda images, amount: torch.where(images >= 255 * (1 - amount.abs()), 255 - images, images),
    "autocontrast": lambda images, amount: TF.autocontrast(images / 255) * 255,
    "equalize": lambda images, amount: TF.equalize(images.round().byte()).float(),
}
_OPERATIONS = (*GEOMETRIC, *PHOTOMETRIC, "identity")
# The amount at full strength, in the order of _OPERATIONS. A translation is a share of the side.
_FULL_STRENGTH = {
    "rand": np.array([0.3, 0.3, 0.45, 0.45, 30, 0.9, 0.9, 0.9, 0.9, 4, 1, 0, 0, 0]),
    "trivial": np.array([0.99, 0.99, 0.5, 0.5, 135, 0.99, 0.99, 0.99, 0.99, 6, 1, 0, 0, 0]),
}


def apply_policy(images: Tensor, config: AugmentConfig, rng: np.random.Generator) -> Tensor:
    """Takes and gives float pixels from 0 to 255. The draws are made on the host, so no step waits for the device."""
    count = len(images)
    for _ in range(config.operations if config.policy == "rand" else 1):
        chosen = rng.integers(len(_OPERATIONS), size=count)
        strength = config.magnitude / 30 if config.policy == "rand" else rng.random(count)
        amounts = _FULL_STRENGTH[config.policy][chosen] * strength * rng.choice([-1, 1], count)
        images = apply_operations(images, chosen, amounts)
    return images


def apply_operations(images: Tensor, chosen: np.ndarray, amounts: np.ndarray) -> Tensor:
    """Apply operation number `chosen[i]` to image `i`. Sorting makes each operation's images one slice."""
    order = np.argsort(chosen, kind="stable")
    chosen, amounts = chosen[order], amounts[order]
    starts = np.searchsorted(chosen, np.arange(len(_OPERATIONS)))
    places = to_device(order, images)
    grouped, on_device = images[places], to_device(amounts, images).view(-1, 1, 1, 1)
    if moved := starts[len(GEOMETRIC)]:
        grouped[:moved] = _warp(grouped[:moved], chosen[:moved], amounts[:moved])
    for number, operation in enumerate(PHOTOMETRIC.values(), start=len(GEOMETRIC)):
        if (part := slice(starts[number], starts[number + 1])).stop > part.start:
            grouped[part] = operation(grouped[part], on_device[part])
    return torch.empty_like(grouped).index_put_((places,), grouped)


def to_device(values: np.ndarray, beside: Tensor) -> Tensor:
    tensor = torch.from_numpy(values.astype(np.float32) if values.dtype.kind == "f" else values)
    return tensor.to(beside.device, non_blocking=True)


def _warp(images: Tensor, chosen: np.ndarray, amounts: np.ndarray) -> Tensor:
    shear_x, shear_y, shift_x, shift_y, degrees = (amounts * (chosen == number) for number in range(len(GEOMETRIC)))
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    # The sampling grid runs from -1 to 1 on both axes, so the cross terms carry the image's shape.
    tall = images.shape[2] / images.shape[3]
    matrices = np.stack([cos, (shear_x - sin) * tall, -2 * shift_x, (shear_y + sin) / tall, cos, -2 * shift_y], axis=1)
    grid = F.affine_grid(to_device(matrices, images).view(-1, 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(images - 128, grid, align_corners=False) + 128
