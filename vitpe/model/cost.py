"""What a forward pass costs."""

from torch import nn

from vitpe.model.vit import ViT
from vitpe.sizes import Size


def forward_flops(model: ViT, size: Size) -> int:
    """Floating-point operations in the matrix products for one image, a multiply-add being two.

    A hybrid's convolutional stem and an attention pool are not counted.
    """
    tokens, backbone = model.tokens_at(size), model.backbone
    patches = tokens - backbone.num_prefix_tokens
    per_token = sum(layer.weight.numel() for layer in backbone.blocks.modules() if isinstance(layer, nn.Linear))
    attention = 2 * tokens * tokens * model.width * len(backbone.blocks)
    embedding = patches * sum(weight.numel() for weight in backbone.patch_embed.proj.parameters() if weight.ndim > 1)
    return 2 * (embedding + tokens * per_token + attention + model.width * backbone.num_classes)
