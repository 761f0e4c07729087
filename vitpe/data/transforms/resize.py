"""Every resizing of pixels, by Pillow's kernels: one image on the host, or a batch on any device.

Only the images that are scored go another way, through timm's own transform.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vitpe.data.images.bands import Picture
from vitpe.data.images.decode import with_channels
from vitpe.sizes import Size

_TORCH_KERNELS = ("bilinear", "bicubic")
# In a smaller crop, rounding the box to whole pixels would show, and torch is no faster than Pillow.
_MIN_ROUNDED_CROP = 64


def _bicubic(offset: Tensor) -> Tensor:
    far = offset.abs().clamp_max(2)
    return torch.where(far < 1, (1.5 * far - 2.5) * far * far + 1, ((2.5 - 0.5 * far) * far - 4) * far + 2)


_KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "bicubic": _bicubic,
    "bilinear": lambda offset: (1 - offset.abs()).clamp_min(0),
    "box": lambda offset: ((offset > -0.5) & (offset <= 0.5)).float(),
    "hamming": lambda offset: offset.sinc() * (0.54 + 0.46 * (math.pi * offset).cos()) * (offset.abs() < 1),
    "lanczos": lambda offset: offset.sinc() * (offset / 3).sinc() * (offset.abs() < 3),
}


def resize_image(
    image: Picture, size: Size, kernel: str, box: tuple[float, float, float, float] | None = None
) -> Picture:
    """`box` is the part to take: its left, top, right and bottom, in pixels."""
    return image.resize(size[::-1], Image.Resampling[kernel.upper()], box=box)


def resized_crop(pixels: np.ndarray, box: np.ndarray, size: Size, kernel: str) -> np.ndarray:
    """Cut a box out of one image and resize it.

    Args:
        pixels: uint8 or float32 `[H, W, C]`, like the result.
        box: The left, top, width and height, as shares of the image's sides.
        size: The height and width of the result.
        kernel: The name of a Pillow filter.
    """
    height, width, channels = pixels.shape
    corners = (box.reshape(2, 2).cumsum(0).clip(0, 1) * (width, height)).ravel().tolist()
    left, top, right, bottom = map(round, corners)
    # torch's antialiasing is wrong for a result that is one pixel wide.
    if kernel not in _TORCH_KERNELS or min(right - left, bottom - top) < _MIN_ROUNDED_CROP or size[1] == 1:
        return np.asarray(resize_image(with_channels(pixels, channels, name=None), size, kernel, tuple(corners)))
    # For uint8 with the channels last, torch has Pillow's algorithm in vector instructions, four times as fast.
    crop = torch.from_numpy(pixels[top:bottom, left:right]).unsqueeze(0).permute(0, 3, 1, 2)
    return F.interpolate(crop, size, mode=kernel, antialias=True).permute(0, 2, 3, 1).numpy()[0]


def resize_batch(images: Tensor, size: Size, kernel: str) -> Tensor:
    """NCHW, on any scale, to float32."""
    if kernel in _TORCH_KERNELS:
        return F.interpolate(images.float(), size, mode=kernel, antialias=True)
    whole = F.pad(torch.ones(len(images), 2, device=images.device), (2, 0))
    return crop_batch(images.float(), whole, size, kernel)


def crop_batch(images: Tensor, boxes: Tensor, size: Size, kernel: str) -> Tensor:
    """Cut each image's box (left, top, width and height, as shares of its sides) and resize it.

    torch's `grid_sample` does not antialias, and its `interpolate` has one box for a whole batch.
    """
    left, top, width, height = boxes.unbind(1)
    down = _axis_weights(top, height, images.shape[2], size[0], kernel)
    across = _axis_weights(left, width, images.shape[3], size[1], kernel)
    return torch.einsum("nciw,njw->ncij", torch.einsum("nih,nchw->nciw", down, images), across)


def _axis_weights(start: Tensor, extent: Tensor, old: int, new: int, kernel: str) -> Tensor:
    """`[N, new, old]`. The kernel widens where the box shrinks."""
    step = (extent * old / new)[:, None, None]
    centres = old * start[:, None, None] + step * (torch.arange(new, device=start.device)[:, None] + 0.5)
    pixels = torch.arange(old, device=start.device)
    if kernel == "nearest":
        return (pixels == centres.floor().clamp(0, old - 1)).float()
    weights = _KERNELS[kernel]((pixels + 0.5 - centres) / step.clamp_min(1))
    return weights / weights.sum(-1, keepdim=True)
