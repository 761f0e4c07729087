"""Mimetic initialisation of attention (Trockman and Kolter, 2023)."""

import torch
from timm.layers import Attention
from torch import Tensor, nn

from vitpe.errors import UserError


@torch.no_grad()
def init_mimetic(backbone: nn.Module) -> None:
    """Start each head's Wq Wk^T near +I, and Wv Wproj near -I, as they are found in pretrained ViTs."""
    layers = [module for module in backbone.modules() if isinstance(module, Attention)]
    if not layers:
        raise UserError("This model's blocks have no standard attention layer. Set model.attention_init to timm.")
    for layer in layers:
        width = layer.qkv.in_features
        queries, keys, values = layer.qkv.weight.chunk(3)
        for query, key in zip(queries.chunk(layer.num_heads), keys.chunk(layer.num_heads), strict=True):
            left, right = _factors_near_identity(width, 0.7, rank=layer.head_dim)
            query.copy_(left.T)
            key.copy_(right)
        left, right = _factors_near_identity(width, -0.4, rank=width)
        layer.proj.weight.copy_(left)
        values.copy_(right)


def _factors_near_identity(width: int, gain: float, rank: int) -> tuple[Tensor, Tensor]:
    left, singular, right = torch.linalg.svd(gain * (torch.eye(width) + torch.randn(width, width) / width**0.5))
    root = singular[:rank].sqrt()
    return left[:, :rank] * root, root[:, None] * right[:rank]
