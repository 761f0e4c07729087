"""Patch features at two sizes, compared region by region."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.models.vit import ViT
from vitpe.sizes import Size


def as_map(model: ViT, tokens: Tensor, grid: Size) -> Tensor:
    """`[N, tokens, D]` without its prefix tokens, as `[N, D, H, W]`."""
    return tokens[:, model.adapter.prefix :].mT.unflatten(2, grid)


def on_grid(features: Tensor, grid: Size) -> Tensor:
    """`[N, D, H, W]`, with each cell of a coarser grid as the mean of the area that it covers."""
    features = features.float()
    if features.shape[-2:] == grid:
        return features
    # torch's area pooling gives a whole share to a cell that is only partly covered.
    for axis, cells in zip((2, 3), grid, strict=True):
        own = features.shape[axis]
        edges = torch.arange(cells + 1, device=features.device)[:, None] * (own / cells)
        places = torch.arange(own, device=features.device)
        shares = (edges[1:] - places).clamp(0, 1) - (edges[:-1] - places).clamp(0, 1)
        features = (features.movedim(axis, -1) @ shares.T * (cells / own)).movedim(-1, axis)
    return features


def shared_grid(first: Size, second: Size) -> Size:
    return min(first[0], second[0]), min(first[1], second[1])


def patch_agreement(features: Tensor, native: Tensor) -> Tensor:
    """Per image, the mean cosine between the two maps' features of the same region, on the coarser grid."""
    grid = shared_grid((features.shape[2], features.shape[3]), (native.shape[2], native.shape[3]))
    return F.cosine_similarity(on_grid(features, grid), on_grid(native, grid)).mean((1, 2))


def shows_the_same(model: ViT, size: Size) -> bool:
    """Whether that size shows the part of an image that the native size does. Another shape is cropped otherwise."""
    native = model.spec.size
    return model.preprocessing.crop_mode == "squash" or size[0] * native[1] == size[1] * native[0]


def is_for_patches(model: ViT, size: Size) -> bool:
    """A model with no classifier is run above its size for its patch features, so those are then what to keep."""
    return not model.classes and math.prod(size) > math.prod(model.spec.size) and shows_the_same(model, size)
