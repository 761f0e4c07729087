"""What a model looks at in an image, and what it makes of each patch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitpe.evaluation.patch_features import as_map
from vitpe.models.vit import ViT
from vitpe.utils.hardware import to_device

# Every pair of tokens would not fit at a large size, and a sample gives nearly the same mean.
_MOST_QUERIES = 64


class Look(NamedTuple):
    """For one image: its `[C, H, W]` pixels, `[rows, columns]` attention, and `[D, rows, columns]` features.

    `attention` is None if timm was told not to use torch's fused kernel, where it is read.
    """

    pixels: Tensor
    attention: Tensor | None
    features: Tensor


class _LastAttention(TorchFunctionMode):
    """Every architecture's attention ends in one function, with its rotations and biases applied."""

    seen: tuple[Tensor, Tensor, Tensor | None] | None = None

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            self.seen = (args[0], args[1], args[3] if len(args) > 3 else kwargs.get("attn_mask"))
        return function(*args, **kwargs)


@torch.no_grad()
def look(model: ViT, pixels: Tensor) -> Look:
    """The attention is the last that is paid by what the head reads, averaged over the heads."""
    grid, images = model.grid_at(model.size), model.preprocessing.normalize(to_device(pixels[None], model.device))
    with _LastAttention() as last:
        tokens = model.forward_features(images)
        model.forward_head(tokens)
    features = as_map(model, tokens, grid)[0].float().cpu()
    if last.seen is None:
        return Look(pixels, None, features)
    queries, keys, bias = last.seen
    asking = (
        slice(1) if model.adapter.head_reads_prefix_only else slice(None, None, 1 + queries.shape[2] // _MOST_QUERIES)
    )
    logits = queries[:, :, asking] @ keys.mT * queries.shape[-1] ** -0.5
    shares = (logits if bias is None else logits + bias[..., asking, :]).softmax(-1).mean((0, 1, 2))
    return Look(pixels, shares[-grid[0] * grid[1] :].view(grid).float().cpu(), features)


def feature_colours(features: Tensor, native: Tensor) -> Tensor:
    """`[3, rows, columns]` from 0 to 1: the three main components of the native map, so that colours compare."""
    ours, theirs = (F.normalize(each.flatten(1).T) for each in (features, native))
    centre = theirs.mean(0)
    axes = torch.linalg.svd(theirs - centre, full_matrices=False).Vh[:3]
    # Each map is centred on its own mean: a shift that all its patches share would tint the whole picture.
    scores, spread = (ours - ours.mean(0)) @ axes.T, ((theirs - centre) @ axes.T).square().mean(0).sqrt()
    colours = (1.5 * scores / spread.clamp_min(1e-3)).sigmoid()
    return F.pad(colours, (0, 3 - len(axes)), value=0.5).T.unflatten(1, features.shape[1:])
