"""A model's patch features for images above its native size, from native-size windows that slide over them.

These are what a larger model is held to. They have the detail of the larger image, and they score a higher mean IoU
under a linear segmentation head than an interpolated model's. The features of the whole image at the native size do
not: a model that is pulled towards those loses IoU.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from vitpe.data.resize import resize_batch
from vitpe.evaluation.inference import infer_with_patches
from vitpe.models.vit import ViT
from vitpe.sizes import Size, image_size
from vitpe.utils.hardware import Hardware


def window_corners(model: ViT, grid: Size) -> list[Size]:
    """Return the first row and column of each window on a grid. Neighbours overlap by half or more."""
    starts = []
    for length, window in zip(grid, model.grid_at(model.size), strict=True):
        slack = max(length - window, 0)
        num_strides = math.ceil(slack / max(window // 2, 1))
        starts.append([slack * stride // max(num_strides, 1) for stride in range(num_strides + 1)])
    return list(itertools.product(starts[0], starts[1]))


def average_over_windows(model: ViT, images: Tensor, grid: Size, forward: Callable[[Tensor], Tensor]) -> Tensor:
    """Return for each patch the mean of its features in all the windows that hold it.

    Args:
        model: Gives the window and the patch size.
        images: NCHW pixels from 0 to 255, which are resized to the grid.
        grid: The larger grid. A side that is shorter than the native one is taken to be as long.
        forward: Maps windows to their `[N, channels, rows, columns]` features.
    """
    window_rows, window_columns = model.grid_at(model.size)
    patch_height, patch_width = model.patch
    grid = (max(grid[0], window_rows), max(grid[1], window_columns))
    size = image_size(grid, model.patch)
    if images.shape[2:] != size:
        images = resize_batch(images, size, model.preprocessing.interpolation).clamp(0, 255)

    total = None
    for row, column in window_corners(model, grid):
        top = row * patch_height
        left = column * patch_width
        features = forward(images[..., top : top + model.size[0], left : left + model.size[1]])
        if total is None:
            total = features.new_zeros(*features.shape[:2], *grid)
            counts = features.new_zeros(grid)
        total[..., row : row + window_rows, column : column + window_columns] += features
        counts[row : row + window_rows, column : column + window_columns] += 1
    assert total is not None
    return total / counts


@torch.no_grad()
def infer_in_windows(model: ViT, images: Tensor, grid: Size, hardware: Hardware) -> Tensor:
    """Return the last layer's patch features on a larger grid, as `[N, D, rows, columns]`."""
    native_grid = model.grid_at(model.size)
    return average_over_windows(
        model, images, grid, lambda windows: infer_with_patches(model, windows, hardware, native_grid).patches
    )
