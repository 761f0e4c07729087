"""Multiplying frozen matrices in 8-bit integers, on a CPU that has instructions for those and none for bf16.

`scripts/benchmark_cpu_tuning.py` measures the gain.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.models.vit import ViT
from vitpe.utils.hardware import Hardware

# In a narrower model, quantizing the activations takes the time that the products save.
_MIN_EMBED_DIM = 512
_MIN_COSINE_SIMILARITY = 0.98


def should_quantize(model: ViT, hardware: Hardware) -> bool:
    """Return whether int8 would be faster here. It is used only where the precision was left to `auto`."""
    is_auto_float32_cpu = (
        bool(hardware.precision_reason) and hardware.device.type == "cpu" and hardware.dtype == torch.float32
    )
    return is_auto_float32_cpu and model.embed_dim >= _MIN_EMBED_DIM and torch.cpu._is_vnni_supported()


@torch.no_grad()
def quantize(model: ViT, images: Tensor) -> ViT:
    """Return a copy with int8 linear layers that shares the weights, or `model` itself if that changes its features.

    Args:
        model: The float32 model.
        images: A few normalised images. Half calibrate the scales, and half test the result.
    """
    quantized = model.shallow_copy()
    blocks = quantized.adapter.blocks
    calibration_images, test_images = images.chunk(2)
    input_maxima = {}

    def record_input(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        input_maxima[layer] = inputs[0].flatten(0, -2).abs().amax(0)

    layers = {name: layer for name, layer in blocks.named_modules() if type(layer) is nn.Linear}
    hooks = [layer.register_forward_pre_hook(record_input) for layer in layers.values()]
    quantized.forward_features(calibration_images)
    for hook in hooks:
        hook.remove()
    for name, layer in layers.items():
        # Eva reads one layer's matrix and never calls the layer.
        if layer in input_maxima:
            blocks.set_submodule(name, Int8Linear(layer, input_maxima[layer]))

    features = quantized.forward_head(quantized.forward_features(test_images), pre_logits=True)
    exact_features = model.forward_head(model.forward_features(test_images), pre_logits=True)
    if F.cosine_similarity(features, exact_features).mean() >= _MIN_COSINE_SIMILARITY:
        return quantized
    return model


class QuantizedRows(NamedTuple):
    """int8 values, and a scale for each row."""

    values: Tensor
    scales: Tensor


class Int8Linear(nn.Module):
    """A linear layer with a scale for each token and each output. The bias can train, and the matrix cannot.

    A few input channels are huge in every token, so half of their scale moves to the matrix (Xiao et al., SmoothQuant).
    """

    def __init__(self, layer: nn.Linear, input_maxima: Tensor) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        weight = layer.weight.detach()
        # Not buffers, which DDP would send to every rank at every step.
        self.smoothing = (weight.abs().amax(0).clamp_min(1e-3) / input_maxima.clamp_min(1e-3)).sqrt()
        self.quantized = _quantize_rows(weight / self.smoothing)
        self.quantized_transpose: QuantizedRows | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Int8Matmul.apply(inputs, self)
        return outputs if self.bias is None else outputs.add_(self.bias)


class _Int8Matmul(torch.autograd.Function):
    """Multiplies by a frozen layer's weight in int8, in the forward and the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: Int8Linear) -> Tensor:
        ctx.layer = layer
        return _matmul(inputs * layer.smoothing, layer.quantized)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        layer = ctx.layer
        if layer.quantized_transpose is None:
            layer.quantized_transpose = _quantize_rows(layer.weight.detach().T.contiguous())
        return _matmul(grad_output, layer.quantized_transpose), None


def _quantize_rows(rows: Tensor) -> QuantizedRows:
    maxima = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True))
    scales = maxima.clamp_min_(1e-20) / 127
    return QuantizedRows((rows / scales).round_().to(torch.int8), scales)


def _matmul(inputs: Tensor, weight: QuantizedRows) -> Tensor:
    values, scales = _quantize_rows(inputs)
    products = torch._int_mm(values.reshape(-1, inputs.shape[-1]), weight.values.T)
    return products.view(*inputs.shape[:-1], -1).float().mul_(scales).mul_(weight.scales[:, 0])
