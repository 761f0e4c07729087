"""An attention temperature, folded into the weights so that stock timm needs nothing new."""

from torch import nn

from vitpe.errors import UserError
from vitpe.model.vit import ViT


def fold_temperature(model: ViT, factor: float) -> None:
    """Multiply every attention logit by `factor`. Parameters are replaced, so a model that shares them is safe."""
    layers = [layer for layer in model.backbone.blocks.modules() if hasattr(layer, "q_norm")]
    if not layers:
        raise UserError(f"{model.spec.name} has no attention layer into which a temperature can be folded.")
    for layer in layers:
        # A norm on the queries cancels any scale before it.
        if not isinstance(layer.q_norm, nn.Identity):
            _scale_rows(layer.q_norm, slice(None), factor)
        elif hasattr(layer, "qkv"):
            _scale_rows(layer.qkv, slice(layer.qkv.out_features // 3), factor)
        else:
            # A parallel block computes the MLP's input, then the queries, keys and values, in one layer.
            queries = slice(layer.in_split[0], layer.in_split[0] + layer.in_split[1])
            _scale_rows(layer.in_proj, queries, factor)


def _scale_rows(module: nn.Module, rows: slice, factor: float) -> None:
    for name in ("weight", "bias"):
        if (parameter := getattr(module, name, None)) is not None:
            scaled = parameter.detach().clone()
            scaled[rows] *= factor
            setattr(module, name, nn.Parameter(scaled))
