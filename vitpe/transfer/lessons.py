"""What a model makes of images at its native size, computed once, for it to learn from at another."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from vitpe.model.vit import ViT
from vitpe.sizes import Size

# Where in the stack the patch tokens are compared, as shares of its depth.
_DEPTHS = (1 / 3, 2 / 3, 11 / 12)


class Reading(NamedTuple):
    """A model's outputs, what its head read, and its patch tokens at a few depths, as `[N, depths, H, W, D]`."""

    outputs: Tensor
    features: Tensor
    tokens: Tensor


@dataclass
class Lessons:
    """uint8 images at the new size, with the teacher's reading of each. `indices` are places in the split."""

    indices: Tensor
    images: Tensor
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

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))


def read(model: ViT, images: Tensor, grid: Size) -> Reading:
    """Run normalised images. Patch tokens are normalised and averaged down to `grid`, so that two sizes compare."""
    backbone, own = model.backbone, model.grid_at((images.shape[2], images.shape[3]))
    tapped = {max(round(share * len(backbone.blocks)), 1) for share in _DEPTHS}
    hidden, taps = model.embed(images), []
    for depth, block in enumerate(backbone.blocks, start=1):
        hidden = block(hidden)
        if depth in tapped:
            patches = F.layer_norm(hidden[:, backbone.num_prefix_tokens :].float(), (model.width,))
            planes = rearrange(patches, "n (h w) d -> n d h w", h=own[0])
            taps.append(planes if own == grid else F.interpolate(planes, grid, mode="bilinear", antialias=True))
    hidden = backbone.norm(hidden)
    outputs, features = backbone.forward_head(hidden), backbone.forward_head(hidden, pre_logits=True)
    return Reading(outputs.float(), features.float(), rearrange(taps, "t n d h w -> n t h w d"))
