"""Token merging (Bolya et al., 2023), written from the paper's description, as a baseline for the benchmarks.

Between each block's attention and its MLP, tokens are dealt alternately into two sets. Each token of the first finds
its most similar in the second, by the cosine of their keys, and the `count` closest pairs are averaged. A token
remembers how many patches it stands for, which weighs both that average and the attention that it gets.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TokenMerging(nn.Module):
    """A stock timm VisionTransformer with a class token, which loses `count` tokens in each block."""

    def __init__(self, model: Any, count: int) -> None:
        super().__init__()
        self.model, self.count = model, count

    def forward(self, images: Tensor) -> Tensor:
        model = self.model
        tokens = model.norm_pre(model._pos_embed(model.patch_embed(images)))
        patches = tokens.new_ones(tokens.shape[:2])
        for block in model.blocks:
            attn = block.attn
            projected = attn.qkv(block.norm1(tokens)).unflatten(-1, (3, attn.num_heads, -1))
            queries, keys, values = projected.permute(2, 0, 3, 1, 4)
            keys = attn.k_norm(keys)
            mixed = F.scaled_dot_product_attention(attn.q_norm(queries), keys, values, patches.log()[:, None, None])
            tokens = tokens + block.ls1(attn.proj(mixed.transpose(1, 2).flatten(2)))
            tokens, patches = merge(tokens, patches, keys.mean(1), self.count)
            tokens = tokens + block.ls2(block.mlp(block.norm2(tokens)))
        return model.forward_head(model.norm(tokens))


def merge(tokens: Tensor, patches: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The class token, which is first, stays first and is never merged."""
    count = min(count, (tokens.shape[1] - 1) // 2)
    if not count:
        return tokens, patches
    # With the count of patches as one more channel, a single sum merges both.
    sums = torch.cat([tokens * patches[..., None], patches[..., None]], dim=2)
    givers, takers, keys = sums[:, 2::2], sums[:, 1::2], F.normalize(keys, dim=2)
    closeness, partners = (keys[:, 2::2] @ keys[:, 1::2].mT).max(2)
    order, images = closeness.argsort(1, descending=True), torch.arange(len(tokens), device=tokens.device)[:, None]
    merged, spared = order[:, :count], order[:, count:]
    takers = takers.index_put((images, partners[images, merged]), givers[images, merged], accumulate=True)
    sums = torch.cat([sums[:, :1], givers[images, spared], takers], dim=1)
    return sums[..., :-1] / sums[..., -1:], sums[..., -1]
