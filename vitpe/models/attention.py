"""Two other ways through a timm block: with attention written out, and for the prefix tokens alone."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.position.relative import RelativeScheme
from vitpe.sizes import Size

# Beyond this, holding every pair of tokens for the backward pass would double a block's memory.
_MOST_UNFUSED_TOKENS = 1024


def is_standard(block: nn.Module) -> bool:
    return type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None


def can_be_bypassed(block: Any) -> bool:
    """Whether nothing is lost by not calling it: a user's hook, or a wrapper such as FSDP's."""
    if not is_standard(block):
        return False
    return not any(part._forward_hooks or part._forward_pre_hooks for part in (block, block.attn, block.attn.qkv))


def attention_shape(block: Block) -> tuple[int, int]:
    """The number of heads, and the width of each."""
    return block.attn.num_heads, block.attn.head_dim


def keep_tokens(values: Tensor, kept: Tensor, prefix: int, axis: int) -> Tensor:
    """Along `axis`, the prefix tokens and then each image's `kept` patches. The first axis is the images'."""
    places = torch.cat([torch.arange(prefix, device=kept.device).expand(kept.shape[0], -1), kept + prefix], dim=1)
    values = values.movedim(axis, 1)
    places = places[(..., *[None] * (values.ndim - 2))].expand(-1, -1, *values.shape[2:])
    return values.gather(1, places).movedim(1, axis).contiguous()


def fused_attention_is_slow(tokens: Tensor) -> bool:
    """In bf16, a CPU's fused kernel takes three to six times as long to train as plain products do."""
    mixed_on_cpu = tokens.device.type == "cpu" and torch.is_autocast_enabled("cpu")
    return mixed_on_cpu and torch.is_grad_enabled() and tokens.shape[1] <= _MOST_UNFUSED_TOKENS


def run_written_out(
    block: Block,
    tokens: Tensor,
    scheme: RelativeScheme | None,
    grid: Size,
    layer: int,
    kept: Tensor | None,
    prefix_only: bool,
) -> Tensor:
    """For a relative scheme, and where fused attention is slow."""
    if not is_standard(block):
        raise UserError("A relative scheme works inside each block, so none can be wrapped. Shard the model whole.")
    attn, unfused, bias = block.attn, fused_attention_is_slow(tokens), None
    projected = attn.qkv(block.norm1(tokens))
    queries, keys, values = projected.unflatten(-1, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    queries, keys = attn.q_norm(queries), attn.k_norm(keys)
    if scheme is not None:
        keys = scheme.rotate(keys, grid, layer, kept)
        if prefix_only:  # Prefix tokens have no place, so they are not rotated and get no bias.
            tokens, queries = tokens[:, : scheme.prefix], queries[:, :, : scheme.prefix]
        else:
            queries, bias = scheme.rotate(queries, grid, layer, kept), scheme.bias(grid, layer)
        if bias is not None:
            bias = bias[None].to(values.dtype)
        if bias is not None and kept is not None:
            for axis in (2, 3):
                bias = keep_tokens(bias.expand(tokens.shape[0], -1, -1, -1), kept, scheme.prefix, axis)
    queries, keys = queries.to(values.dtype), keys.to(values.dtype)
    if unfused:
        logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        mixed = attn.attn_drop((logits if bias is None else logits + bias).softmax(-1)) @ values
    else:
        mixed = F.scaled_dot_product_attention(queries, keys, values, bias, attn.attn_drop.p * attn.training)
    return _finish(block, tokens, mixed)


def can_run_prefix_only(block: Block) -> bool:
    """It reads the matrix itself, so it would miss a wrapper such as LoRA's."""
    plain = can_be_bypassed(block) and type(block.attn.qkv) is nn.Linear
    return plain and isinstance(block.attn.k_norm, nn.Identity) and not block.attn.attn_drop.p


def run_prefix_only(block: Block, tokens: Tensor, count: int) -> Tensor:
    """The block's output for its first `count` tokens, at a small share of the cost.

    No token's key or value is computed. The key matrix is applied to the few queries, and the value matrix to the few
    weighted means.
    """
    attn, normed = block.attn, block.norm1(tokens)
    weights = attn.qkv.weight.unflatten(0, (3, attn.num_heads, -1))
    queries = torch.einsum("ntw,hdw->nhtd", normed[:, :count], weights[0])
    if attn.qkv.bias is not None:
        # The key's bias adds the same to every logit, so it has no effect.
        biases = attn.qkv.bias.view(3, attn.num_heads, 1, -1)
        queries = queries + biases[0]
    probes = torch.einsum("nhtd,hdw->nhtw", queries * attn.scale, weights[1])
    shares = torch.einsum("nhtw,nsw->nhts", probes, normed).softmax(-1)
    mixed = torch.einsum("nhtw,hdw->nhtd", torch.einsum("nhts,nsw->nhtw", shares, normed), weights[2])
    return _finish(block, tokens[:, :count], mixed if attn.qkv.bias is None else mixed + biases[2])


def _finish(block: Block, tokens: Tensor, mixed: Tensor) -> Tensor:
    attn = block.attn
    attended = attn.proj_drop(attn.proj(attn.norm(mixed.transpose(1, 2).flatten(2))))
    tokens = tokens + block.drop_path1(block.ls1(attended))
    return tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))
