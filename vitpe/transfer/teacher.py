"""What a model makes of images at its native size, computed once, for it to learn from at another."""

from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vitpe.data.transforms.resize import resize_batch
from vitpe.hardware import to_device
from vitpe.model.vit import ViT
from vitpe.sizes import Size

# Where in the stack the patch tokens are compared, as shares of its depth.
_DEPTHS = (1 / 3, 2 / 3, 11 / 12)
_LEAST_SIDE_KEPT = 0.75


class Activations(NamedTuple):
    """A model's outputs, what its head read, and its patch tokens at a few depths, as `[N, depths, D, H, W]`."""

    outputs: Tensor
    features: Tensor
    tokens: Tensor


@dataclass
class TeacherTargets:
    """uint8 images at the new size, with the teacher's activations for each.

    Attributes:
        indices: Places in the split.
        large: The same views with more pixels, to cut crops from.
    """

    indices: Tensor
    images: Tensor
    large: Tensor
    outputs: Tensor
    features: Tensor
    tokens: Tensor

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, chosen: slice | Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def to(self, device: torch.device) -> Self:
        return type(self)(*(to_device(getattr(self, field.name), device) for field in fields(self)))

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))

    def cropped(self, interpolation: str, generator: torch.Generator) -> Self:
        """One random crop of whole cells of the teacher's grid, so that its tokens still describe what is shown."""
        images, tokens = self.large, self.tokens
        for axis in (-2, -1):
            cells, pixels = tokens.shape[axis], images.shape[axis]
            kept = int(torch.randint(round(_LEAST_SIDE_KEPT * cells), cells + 1, (), generator=generator))
            first = int(torch.randint(cells - kept + 1, (), generator=generator))
            tokens = tokens.narrow(axis, first, kept)
            images = images.narrow(axis, first * pixels // cells, kept * pixels // cells)
        images = resize_batch(images, (self.images.shape[-2], self.images.shape[-1]), interpolation).clamp_(0, 255)
        return replace(self, images=images, tokens=tokens)

    def mirrored(self, chosen: Tensor) -> Self:
        images = torch.where(chosen.view(-1, 1, 1, 1), self.images.flip(-1), self.images)
        tokens = torch.where(chosen.view(-1, 1, 1, 1, 1), self.tokens.flip(-1), self.tokens)
        return replace(self, images=images, tokens=tokens)


def activations(model: ViT, images: Tensor) -> Activations:
    """Run normalised images. The patch tokens are normalised too."""
    adapter, places = model.adapter, model.places(images)
    depth = len(adapter.blocks)
    tapped = {max(min(round(share * depth), depth - 1), 1) for share in _DEPTHS}
    hidden, taps = model.embed(images), []
    for layer in range(depth):
        hidden = model.run_block(layer, hidden, places, lean=layer + 1 not in tapped)
        if layer + 1 in tapped:
            taps.append(F.layer_norm(hidden[:, adapter.prefix :].float(), (model.width,)))
    hidden = adapter.after_blocks(hidden)
    outputs, features = model.forward_head(hidden), model.forward_head(hidden, pre_logits=True)
    tokens = rearrange(taps, "t n (h w) d -> n t d h w", h=places.grid[0])
    return Activations(outputs.float(), features.float(), tokens)


def on_grid(tokens: Tensor, grid: Size) -> Tensor:
    """Patch tokens, averaged onto another grid, so that two sizes compare."""
    if tokens.shape[-2:] == grid:
        return tokens.float()
    planes = F.interpolate(tokens.float().flatten(1, 2), grid, mode="bilinear", antialias=True)
    return planes.unflatten(1, tokens.shape[1:3])
