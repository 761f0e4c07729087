"""A lesson is a picture, with what the teacher made of it at the native size. The student is shown crops of it."""

from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.data.config import AugmentConfig
from vitpe.data.transforms.crops import draw_boxes
from vitpe.data.transforms.resize import crop_batch
from vitpe.evaluation.patch_features import as_map, on_grid
from vitpe.models.vit import ViT
from vitpe.sizes import Size
from vitpe.utils.hardware import to_device

# Where in the stack the patch tokens are compared, as shares of its depth.
_DEPTHS, _DENSE_DEPTHS = (1 / 3, 2 / 3, 11 / 12), (2 / 3, 1)


class Activations(NamedTuple):
    """A model's outputs, what its head read, and its normalised patch tokens at a few depths, as `[N, D, H, W]`."""

    outputs: Tensor
    features: Tensor
    tokens: Tensor


def activations(model: ViT, pixels: Tensor, dense: bool) -> Activations:
    """If `dense`, the last of the depths is the patch features themselves."""
    images = model.preprocessing.normalize(pixels)
    places, depth = model.places(images), len(model.adapter.blocks)
    deepest = depth if dense else depth - 1
    tapped = {max(min(round(share * depth), deepest), 1) for share in (_DENSE_DEPTHS if dense else _DEPTHS)}
    hidden, taps = model.embed(images), []
    for layer in range(1, depth + 1):
        hidden = model.run_block(layer - 1, hidden, places, lean=layer not in tapped)
        if layer == depth:
            hidden = model.adapter.after_blocks(hidden)
        if layer in tapped:
            normed = hidden.float() if layer == depth else F.layer_norm(hidden.float(), (model.embed_dim,))
            taps.append(as_map(model, normed, places.grid))
    outputs, features = model.forward_head(hidden), model.forward_head(hidden, pre_logits=True)
    return Activations(outputs.float(), features.float(), torch.cat(taps, dim=1))


class Lessons(NamedTuple):
    """`pictures` are NCHW, from 0 to 255. The rest are the teacher's `Activations`."""

    pictures: Tensor
    outputs: Tensor
    features: Tensor
    tokens: Tensor

    def take(self, chosen: Tensor | slice) -> Self:
        return type(self)(*(part[chosen] for part in self))

    def cropped(self, boxes: Tensor | None, size: Size, grid: Size, kernel: str) -> "Lessons":
        """The pictures at `size` and the tokens on `grid`, both cut to the boxes, so that they still match."""
        whole = F.pad(self.outputs.new_ones(len(self.outputs), 2), (2, 0))
        pictures = crop_batch(self.pictures.float(), whole if boxes is None else boxes, size, kernel).clamp_(0, 255)
        tokens = (
            on_grid(self.tokens, grid) if boxes is None else crop_batch(self.tokens.float(), boxes, grid, "bilinear")
        )
        return self._replace(pictures=pictures, tokens=tokens)

    def mirrored(self, chosen: Tensor) -> "Lessons":
        return self._replace(pictures=mirror(self.pictures, chosen), tokens=mirror(self.tokens, chosen))


def mirror(images: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(chosen.view(-1, 1, 1, 1), images.flip(-1), images)


def random_boxes(images: Tensor, shape: Size | None, crops: AugmentConfig, rng: np.random.Generator) -> Tensor:
    """One for each image, on its device. With no `shape`, they have the images' own."""
    shapes = np.tile(images.shape[2:], (len(images), 1))
    return to_device(torch.from_numpy(draw_boxes(shapes, shape, crops, rng)).float(), images.device)


def coin_flips(images: Tensor, rng: np.random.Generator) -> Tensor:
    return to_device(torch.from_numpy(rng.random(len(images)) < 0.5), images.device)
