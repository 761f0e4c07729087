"""Two alternatives to calling a timm block.

`run_explicit_attention` writes the attention out, to apply a relative scheme or to avoid a slow fused kernel.
`run_prefix_only` computes only the class and register tokens, for a last block whose patch tokens nothing reads.
"""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Attention, resolve_self_attn_mask
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from vitpe.errors import UserError
from vitpe.position.relative import RelativeScheme
from vitpe.sizes import Size

# Beyond this, holding every pair of tokens for the backward pass would double a block's memory.
_MAX_UNFUSED_TOKENS = 1024


def run_explicit_attention(
    block: Block,
    tokens: Tensor,
    *,
    scheme: RelativeScheme | None,
    layer: int,
    grid: Size,
    keep_indices: Tensor | None,
    prefix_only: bool,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor:
    """Run a block from its submodules, applying a relative scheme inside its attention.

    Args:
        block: One of timm's standard blocks.
        tokens: `[N, tokens, D]`.
        scheme: The relative scheme, if the model has one.
        layer: The block's index.
        grid: The images' grid of patches.
        keep_indices: With patch dropout, `[N, K]` indices of the patches that remain.
        prefix_only: With a scheme, compute and return only the prefix tokens.
        attn_mask: As for timm's blocks, like `is_causal`. Neither can be joined with `prefix_only`.
    """
    if not is_standard_block(block):
        raise UserError("A relative scheme works inside each block, so none can be wrapped. Shard the model whole.")
    attn = block.attn
    use_fused = not fused_attention_is_slow(tokens)
    qkv = attn.qkv(block.norm1(tokens))
    queries, keys, values = qkv.unflatten(-1, (3, attn.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
    queries = attn.q_norm(queries)
    keys = attn.k_norm(keys)

    bias = None
    if scheme is not None:
        keys = scheme.rotate(keys, grid, layer, keep_indices)
        if prefix_only:
            # Prefix tokens have no position, so their queries are not rotated and get no bias.
            tokens = tokens[:, : scheme.num_prefix_tokens]
            queries = queries[:, :, : scheme.num_prefix_tokens]
        else:
            queries = scheme.rotate(queries, grid, layer, keep_indices)
            bias = _attention_bias(scheme, grid, layer, keep_indices, values)
    mask = resolve_self_attn_mask(tokens.shape[1], values, attn_mask, is_causal)
    if mask is not None:
        bias = mask if bias is None else bias + mask
    queries = queries.to(values.dtype)
    keys = keys.to(values.dtype)

    if use_fused:
        dropout_p = attn.attn_drop.p if attn.training else 0.0
        head_outputs = F.scaled_dot_product_attention(queries, keys, values, attn_mask=bias, dropout_p=dropout_p)
    else:
        logits = (queries * queries.shape[-1] ** -0.5) @ keys.mT
        if bias is not None:
            logits = logits + bias
        head_outputs = attn.attn_drop(logits.softmax(-1)) @ values
    return _finish_block(block, tokens, head_outputs)


def run_prefix_only(block: Block, tokens: Tensor, num_prefix_tokens: int) -> Tensor:
    """Return the block's output for the prefix tokens alone, at a small fraction of the cost.

    No token's key or value is computed. The key matrix is applied to the few queries, and the value matrix to the few
    attention-weighted means of the tokens.
    """
    attn = block.attn
    normed = block.norm1(tokens)
    weights = attn.qkv.weight.unflatten(0, (3, attn.num_heads, -1))

    # n: image, h: head, t: prefix token, s: any token, d: head_dim, w: embed_dim.
    queries = torch.einsum("ntw,hdw->nhtd", normed[:, :num_prefix_tokens], weights[0])
    if attn.qkv.bias is not None:
        # The keys' bias adds the same to every logit, so it has no effect.
        biases = attn.qkv.bias.view(3, attn.num_heads, 1, -1)
        queries = queries + biases[0]
    projected_queries = torch.einsum("nhtd,hdw->nhtw", queries * attn.scale, weights[1])
    attention_weights = torch.einsum("nhtw,nsw->nhts", projected_queries, normed).softmax(-1)
    weighted_means = torch.einsum("nhts,nsw->nhtw", attention_weights, normed)
    head_outputs = torch.einsum("nhtw,hdw->nhtd", weighted_means, weights[2])
    if attn.qkv.bias is not None:
        head_outputs = head_outputs + biases[2]
    return _finish_block(block, tokens[:, :num_prefix_tokens], head_outputs)


def is_standard_block(block: nn.Module) -> bool:
    """Return whether `block` is exactly timm's `Block` with ungated `Attention`, which this module reproduces."""
    return type(block) is Block and type(block.attn) is Attention and getattr(block.attn, "gate", None) is None


def can_bypass_forward(block: Any) -> bool:
    """Return whether the block's `forward` can be skipped without losing a user's hook or a wrapper such as FSDP's."""
    if not is_standard_block(block):
        return False
    modules = (block, block.attn, block.attn.qkv)
    return not any(module._forward_hooks or module._forward_pre_hooks for module in modules)


def can_run_prefix_only(block: Block) -> bool:
    """Return whether `run_prefix_only` gives the block's own result."""
    if not can_bypass_forward(block):
        return False
    attn = block.attn
    # It reads the qkv matrix directly, so it would miss a wrapper such as LoRA's.
    return type(attn.qkv) is nn.Linear and isinstance(attn.k_norm, nn.Identity) and not attn.attn_drop.p


def fused_attention_is_slow(tokens: Tensor) -> bool:
    """Return whether to avoid fused attention, which trains three to six times slower on a CPU in bf16."""
    autocast_on_cpu = tokens.device.type == "cpu" and torch.is_autocast_enabled("cpu")
    return autocast_on_cpu and torch.is_grad_enabled() and tokens.shape[1] <= _MAX_UNFUSED_TOKENS


def gather_tokens(values: Tensor, keep_indices: Tensor, num_prefix_tokens: int, dim: int) -> Tensor:
    """Select the prefix tokens, and then each image's patches at `keep_indices`.

    Args:
        values: `[N, ...]`, with one entry per token along `dim`.
        keep_indices: `[N, K]` raster-order indices of patches.
        num_prefix_tokens: How many tokens come before the patches.
        dim: The axis to select along.
    """
    prefix_indices = torch.arange(num_prefix_tokens, device=keep_indices.device).expand(keep_indices.shape[0], -1)
    indices = torch.cat([prefix_indices, keep_indices + num_prefix_tokens], dim=1)
    values = values.movedim(dim, 1)
    for _ in range(values.ndim - 2):
        indices = indices.unsqueeze(-1)
    indices = indices.expand(-1, -1, *values.shape[2:])
    return values.gather(1, indices).movedim(1, dim).contiguous()


def _attention_bias(
    scheme: RelativeScheme, grid: Size, layer: int, keep_indices: Tensor | None, values: Tensor
) -> Tensor | None:
    """Return the scheme's `[N or 1, heads, tokens, tokens]` bias for the remaining tokens, in `values`' dtype."""
    bias = scheme.bias(grid, layer)
    if bias is None:
        return None
    bias = bias[None].to(values.dtype)
    if keep_indices is not None:
        bias = bias.expand(values.shape[0], -1, -1, -1)
        bias = gather_tokens(bias, keep_indices, scheme.num_prefix_tokens, dim=2)
        bias = gather_tokens(bias, keep_indices, scheme.num_prefix_tokens, dim=3)
    return bias


def _finish_block(block: Block, tokens: Tensor, head_outputs: Tensor) -> Tensor:
    """Apply the rest of a block to its attention's `[N, heads, tokens, head_dim]` result: projection and MLP."""
    attn = block.attn
    attended = attn.proj_drop(attn.proj(attn.norm(head_outputs.transpose(1, 2).flatten(2))))
    tokens = tokens + block.drop_path1(block.ls1(attended))
    return tokens + block.drop_path2(block.ls2(block.mlp(block.norm2(tokens))))
