"""Resize and crop pixels with Pillow's filters: one image on the host, or a batch on any device.

Every resizing of pixels is here, except that of the images that are scored, which go through timm's transform in
`eval_batches`. A size is a height and a width. An `interpolation` is the name of a Pillow filter, in lower case.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vitpe.data.decode import AnyImage, array_to_image
from vitpe.sizes import Size

# The filters for which torch's antialiased `interpolate` gives Pillow's result.
_TORCH_INTERPOLATIONS = ("bilinear", "bicubic")
# In a smaller crop, rounding the box to whole pixels would show, and torch is no faster than Pillow.
_MIN_ROUNDED_CROP_SIDE = 64


def resize_image(
    image: AnyImage, size: Size, interpolation: str, box: tuple[float, float, float, float] | None = None
) -> AnyImage:
    """Resize one image with Pillow.

    Args:
        image: The image.
        size: The height and width of the result.
        interpolation: The filter.
        box: The part to take: its left, top, right and bottom, in pixels. By default, the whole image.
    """
    height, width = size
    return image.resize((width, height), Image.Resampling[interpolation.upper()], box=box)


def resized_crop(pixels: np.ndarray, box: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    """Cut a box out of one image and resize it.

    Args:
        pixels: uint8 or float32 `[H, W, C]`, like the result.
        box: The left, top, width and height, as fractions of the image's sides.
        size: The height and width of the result.
        interpolation: The filter.
    """
    height, width, channels = pixels.shape
    relative_corners = box.reshape(2, 2).cumsum(0).clip(0, 1)
    corners = (relative_corners * (width, height)).ravel().tolist()
    left, top, right, bottom = map(round, corners)

    is_small_crop = min(right - left, bottom - top) < _MIN_ROUNDED_CROP_SIDE
    # torch's antialiasing is wrong for a result that is one pixel wide.
    if interpolation not in _TORCH_INTERPOLATIONS or is_small_crop or size[1] == 1:
        image = array_to_image(pixels, channels, name=None)
        return np.asarray(resize_image(image, size, interpolation, tuple(corners)))
    # For uint8 with the channels last, torch has Pillow's algorithm in vector instructions, four times as fast.
    crop = torch.from_numpy(pixels[top:bottom, left:right]).unsqueeze(0).permute(0, 3, 1, 2)
    return F.interpolate(crop, size, mode=interpolation, antialias=True).permute(0, 2, 3, 1).numpy()[0]


def resize_batch(images: Tensor, size: Size, interpolation: str) -> Tensor:
    """Resize NCHW images, of any dtype and on any scale, and return them as float32."""
    if interpolation in _TORCH_INTERPOLATIONS:
        return F.interpolate(images.float(), size, mode=interpolation, antialias=True)
    # Each box is (0, 0, 1, 1), the whole image.
    boxes = F.pad(torch.ones(len(images), 2, device=images.device), (2, 0))
    return crop_batch(images.float(), boxes, size, interpolation)


def crop_batch(images: Tensor, boxes: Tensor, size: Size, interpolation: str) -> Tensor:
    """Cut a different box out of each image and resize it, by one matrix product for each axis.

    torch's `grid_sample` does not antialias, and its `interpolate` has one box for a whole batch.

    Args:
        images: Float NCHW, like the result.
        boxes: `[N, 4]`: the left, top, width and height, as fractions of the image's sides.
        size: The height and width of the result.
        interpolation: The filter.
    """
    left, top, width, height = boxes.unbind(1)
    row_weights = _axis_weights(top, height, images.shape[2], size[0], interpolation)
    column_weights = _axis_weights(left, width, images.shape[3], size[1], interpolation)
    resized_rows = torch.einsum("nih,nchw->nciw", row_weights, images)
    return torch.einsum("nciw,njw->ncij", resized_rows, column_weights)


def _axis_weights(start: Tensor, extent: Tensor, old_length: int, new_length: int, interpolation: str) -> Tensor:
    """Return the `[N, new_length, old_length]` matrices that crop and resize one axis of each image.

    `start` and `extent` are `[N]` fractions of the axis. The filter widens where the box shrinks, which antialiases.
    """
    step = (extent * old_length / new_length)[:, None, None]
    offset = old_length * start[:, None, None]
    centers = offset + step * (torch.arange(new_length, device=start.device)[:, None] + 0.5)
    old_indices = torch.arange(old_length, device=start.device)
    if interpolation == "nearest":
        return (old_indices == centers.floor().clamp(0, old_length - 1)).float()
    weights = _FILTERS[interpolation]((old_indices + 0.5 - centers) / step.clamp_min(1))
    return weights / weights.sum(-1, keepdim=True)


def _bicubic(offset: Tensor) -> Tensor:
    distance = offset.abs().clamp_max(2)
    inner = (1.5 * distance - 2.5) * distance * distance + 1
    outer = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return torch.where(distance < 1, inner, outer)


# Pillow's filters: a pixel's weight, from its offset from the centre of the new pixel.
_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bicubic": _bicubic,
    "bilinear": lambda offset: (1 - offset.abs()).clamp_min(0),
    "box": lambda offset: ((offset > -0.5) & (offset <= 0.5)).float(),
    "hamming": lambda offset: offset.sinc() * (0.54 + 0.46 * (math.pi * offset).cos()) * (offset.abs() < 1),
    "lanczos": lambda offset: offset.sinc() * (offset / 3).sinc() * (offset.abs() < 3),
}
