"""Token merging (Bolya et al., 2023), written from the paper's description, as a baseline for the benchmarks.

Between each block's attention and its MLP, tokens are split alternately into sources and targets. Each source finds
its most similar target, by the cosine similarity of their keys, and the `num_merges` closest pairs are averaged. A
token keeps count of the patches that it stands for, which weights both that average and the attention that it gets.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TokenMerging(nn.Module):
    """A wrapper that runs a timm ViT with token merging.

    Args:
        model: A stock timm `VisionTransformer` with a class token.
        num_merges: The number of tokens that a block removes, on average.
        decreasing: Remove twice that in the first block and none in the last, as the paper does for more speed.
    """

    def __init__(self, model: Any, num_merges: int, decreasing: bool = False) -> None:
        super().__init__()
        self.model = model
        depth = len(model.blocks)
        self.schedule = [num_merges] * depth
        if decreasing:
            self.schedule = [round(2 * num_merges * (1 - block / (depth - 1))) for block in range(depth)]

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits for a batch of normalised images."""
        model = self.model
        tokens = model.norm_pre(model._pos_embed(model.patch_embed(images)))
        patch_counts = tokens.new_ones(tokens.shape[:2])
        for block, num_merges in zip(model.blocks, self.schedule, strict=True):
            attn = block.attn
            qkv = attn.qkv(block.norm1(tokens)).unflatten(-1, (3, attn.num_heads, -1))
            queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
            queries = attn.q_norm(queries)
            keys = attn.k_norm(keys)
            attn_bias = patch_counts.log()[:, None, None]
            attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=attn_bias)
            tokens = tokens + block.ls1(attn.proj(attended.transpose(1, 2).flatten(2)))
            tokens, patch_counts = merge_tokens(tokens, patch_counts, keys.mean(1), num_merges)
            tokens = tokens + block.ls2(block.mlp(block.norm2(tokens)))
        return model.forward_head(model.norm(tokens))


def merge_tokens(tokens: Tensor, patch_counts: Tensor, keys: Tensor, num_merges: int) -> tuple[Tensor, Tensor]:
    """Merge the most similar pairs of tokens. The class token, which is first, stays first and is never merged.

    Args:
        tokens: `[batch, num_tokens, embed_dim]`.
        patch_counts: `[batch, num_tokens]`, the number of patches that each token stands for.
        keys: `[batch, num_tokens, head_dim]`, by which tokens are compared.
        num_merges: The number of tokens to remove. At most half of the patch tokens are.

    Returns:
        The remaining tokens, and their patch counts.
    """
    num_merges = min(num_merges, (tokens.shape[1] - 1) // 2)
    if num_merges == 0:
        return tokens, patch_counts
    # With the patch count as one more channel, a single sum merges both.
    weighted = torch.cat([tokens * patch_counts[..., None], patch_counts[..., None]], dim=2)
    sources = weighted[:, 2::2]
    targets = weighted[:, 1::2]

    keys = F.normalize(keys, dim=2)
    similarity, best_target = (keys[:, 2::2] @ keys[:, 1::2].mT).max(2)
    ranking = similarity.argsort(1, descending=True)
    merge_indices = ranking[:, :num_merges]
    keep_indices = ranking[:, num_merges:]

    batch_indices = torch.arange(len(tokens), device=tokens.device)[:, None]
    target_indices = best_target[batch_indices, merge_indices]
    targets = targets.index_put((batch_indices, target_indices), sources[batch_indices, merge_indices], accumulate=True)
    weighted = torch.cat([weighted[:, :1], sources[batch_indices, keep_indices], targets], dim=1)
    return weighted[..., :-1] / weighted[..., -1:], weighted[..., -1]
