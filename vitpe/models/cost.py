"""What a forward pass costs."""

from torch import nn

from vitpe.models.vit import ViT
from vitpe.sizes import Size


def forward_flops(model: ViT, size: Size) -> int:
    """Floating-point operations in the matrix products for one image, a multiply-add being two.

    A hybrid's convolutional stem and an attention pool are not counted.
    """
    tokens, adapter = model.tokens_at(size), model.adapter
    per_token = sum(layer.weight.numel() for layer in adapter.blocks.modules() if isinstance(layer, nn.Linear))
    attention = 2 * tokens * tokens * model.embed_dim * len(adapter.blocks)
    embedding = (tokens - adapter.prefix) * adapter.patch_kernel_size
    return 2 * (embedding + tokens * per_token + attention + model.embed_dim * model.spec.outputs)


def relative_cost(model: ViT, other: ViT) -> float:
    """Each at its own size."""
    return forward_flops(model, model.size) / forward_flops(other, other.size)
