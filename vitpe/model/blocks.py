"""Two other ways through a timm block: with a relative scheme, and for the prefix tokens alone."""

import torch
import torch.nn.functional as F
from einops import einsum, rearrange
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from vitpe.position.relative import RelativeScheme
from vitpe.sizes import Size


def is_standard(block: nn.Module) -> bool:
    return type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None


def keep_tokens(values: Tensor, kept: Tensor, prefix: int, axis: int) -> Tensor:
    """Along `axis`, the prefix tokens and then each image's `kept` patches. The first axis is the images'."""
    places = torch.cat([torch.arange(prefix, device=kept.device).expand(kept.shape[0], -1), kept + prefix], dim=1)
    values = values.movedim(axis, 1)
    places = places[(..., *[None] * (values.ndim - 2))].expand(-1, -1, *values.shape[2:])
    return values.gather(1, places).movedim(1, axis).contiguous()


def run_relative(
    block: Block, tokens: Tensor, scheme: RelativeScheme, grid: Size, layer: int, kept: Tensor | None, prefix_only: bool
) -> Tensor:
    attn = block.attn
    projected = attn.qkv(block.norm1(tokens))
    queries, keys, values = rearrange(projected, "n t (part h d) -> part n h t d", part=3, h=attn.num_heads)
    queries, keys = attn.q_norm(queries), scheme.rotate(attn.k_norm(keys), grid, layer, kept)
    bias = None if prefix_only else scheme.bias(grid, layer)
    if prefix_only:  # Prefix tokens have no place, so they are not rotated and get no bias.
        tokens, queries = tokens[:, : scheme.prefix], queries[:, :, : scheme.prefix]
    else:
        queries = scheme.rotate(queries, grid, layer, kept)
    if bias is not None:
        bias = bias[None].to(values.dtype)
    if bias is not None and kept is not None:
        for axis in (2, 3):
            bias = keep_tokens(bias.expand(tokens.shape[0], -1, -1, -1), kept, scheme.prefix, axis)
    mixed = F.scaled_dot_product_attention(
        queries.to(values.dtype), keys.to(values.dtype), values, bias, attn.attn_drop.p * attn.training
    )
    return _finish(block, tokens, mixed)


def can_run_prefix_only(block: Block) -> bool:
    return is_standard(block) and isinstance(block.attn.k_norm, nn.Identity) and not block.attn.attn_drop.p


def run_prefix_only(block: Block, tokens: Tensor, count: int) -> Tensor:
    """The block's output for its first `count` tokens, at a small share of the cost.

    No token's key or value is computed. The key matrix is applied to the few queries, and the value matrix to the few
    weighted means.
    """
    attn, normed = block.attn, block.norm1(tokens)
    weights = rearrange(attn.qkv.weight, "(part h d) w -> part h d w", part=3, h=attn.num_heads)
    queries = einsum(normed[:, :count], weights[0], "n t w, h d w -> n h t d")
    if attn.qkv.bias is not None:
        # The key's bias adds the same to every logit, so it has no effect.
        biases = rearrange(attn.qkv.bias, "(part h d) -> part h 1 d", part=3, h=attn.num_heads)
        queries = queries + biases[0]
    probes = einsum(queries * attn.scale, weights[1], "n h t d, h d w -> n h t w")
    shares = einsum(probes, normed, "n h t w, n s w -> n h t s").softmax(-1)
    mixed = einsum(einsum(shares, normed, "n h t s, n s w -> n h t w"), weights[2], "n h t w, h d w -> n h t d")
    return _finish(block, tokens[:, :count], mixed if attn.qkv.bias is None else mixed + biases[2])


def _finish(block: Block, tokens: Tensor, mixed: Tensor) -> Tensor:
    attn = block.attn
    attended = attn.proj_drop(attn.proj(attn.norm(rearrange(mixed, "n h t d -> n t (h d)"))))
    tokens = tokens + block.drop_path1(block.ls1(attended))
    return tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))
