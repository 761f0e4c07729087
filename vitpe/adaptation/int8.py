"""Frozen matrices multiplied in 8-bit integers, on a CPU that has instructions for those and none for bf16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.models.vit import ViT
from vitpe.utils.hardware import Hardware

# In a narrower model, rounding the activations takes the time that the products save.
_LEAST_WIDTH = 512
_LEAST_COSINE = 0.98


def suits(model: ViT, hardware: Hardware) -> bool:
    """Only where the precision was left to `auto`."""
    plain_cpu = bool(hardware.reason) and hardware.device.type == "cpu" and hardware.dtype == torch.float32
    return plain_cpu and model.embed_dim >= _LEAST_WIDTH and torch.cpu._is_vnni_supported()


@torch.no_grad()
def in_int8(model: ViT, images: Tensor) -> ViT:
    """A model that shares the weights, given a few normalised images. It is `model` itself if rounding harms it."""
    fast, peaks = model.shallow_copy(), {}
    blocks, (measured, tried) = fast.adapter.blocks, images.chunk(2)

    def record(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        peaks[layer] = inputs[0].flatten(0, -2).abs().amax(0)

    layers = {name: layer for name, layer in blocks.named_modules() if type(layer) is nn.Linear}
    hooks = [layer.register_forward_pre_hook(record) for layer in layers.values()]
    fast.forward_features(measured)
    for hook in hooks:
        hook.remove()
    for name, layer in layers.items():
        # Eva reads one layer's matrix and never calls the layer.
        if layer in peaks:
            blocks.set_submodule(name, Int8Linear(layer, peaks[layer]))
    ours, theirs = (each.forward_head(each.forward_features(tried), pre_logits=True) for each in (fast, model))
    return fast if F.cosine_similarity(ours, theirs).mean() >= _LEAST_COSINE else model


class Int8Linear(nn.Module):
    """Each token and each output has its own scale. The bias can train, and the matrix cannot.

    A few input channels are huge in every token, so half of their scale moves to the matrix (Xiao et al., SmoothQuant).
    """

    def __init__(self, layer: nn.Linear, input_peaks: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        weight = layer.weight.detach()
        self.evening = (weight.abs().amax(0).clamp_min(1e-3) / input_peaks.clamp_min(1e-3)).sqrt()
        # Not buffers, which DDP would send to every rank at every step.
        self.rounded = _rounded(weight / self.evening)
        self.transposed: tuple[Tensor, Tensor] | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = _Product.apply(inputs, self)
        return outputs if self.bias is None else outputs.add_(self.bias)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, layer: Int8Linear) -> Tensor:
        context.layer = layer
        return _multiply(inputs * layer.evening, *layer.rounded)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        layer = context.layer
        layer.transposed = layer.transposed or _rounded(layer.weight.detach().T.contiguous())
        return _multiply(gradient, *layer.transposed), None


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Integers, and a scale for each row."""
    scales = torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_min_(1e-20) / 127
    return (rows / scales).round_().to(torch.int8), scales


def _multiply(inputs: Tensor, matrix: Tensor, matrix_scales: Tensor) -> Tensor:
    integers, scales = _rounded(inputs)
    products = torch._int_mm(integers.reshape(-1, inputs.shape[-1]), matrix.T)
    return products.view(*inputs.shape[:-1], -1).float().mul_(scales).mul_(matrix_scales[:, 0])
