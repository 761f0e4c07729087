"""Running a model on uint8 images."""

from collections.abc import Callable

import torch
from torch import Tensor

from vitpe.data.transforms.resize import resize_batch
from vitpe.hardware import Hardware, to_device
from vitpe.model.vit import ViT


def images_per_pass(model: ViT, hardware: Hardware) -> int:
    """Enough tokens to fill the device. More only cost memory, and on a CPU fall out of the cache."""
    activations = 2**20 if hardware.device.type == "cpu" else 2**25
    return max(activations // (model.tokens_at(model.spec.size) * model.width), 1)


@torch.no_grad()
def infer(model: ViT, images: Tensor, hardware: Hardware, run: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Float32 outputs on the device, for NCHW uint8 images. Images of another size are rescaled to the model's."""
    outputs = []
    for chunk in images.split(images_per_pass(model, hardware)):
        chunk = to_device(chunk, hardware.device)
        if chunk.shape[-2:] != model.spec.size:
            chunk = resize_batch(chunk, model.spec.size, "bicubic").clamp_(0, 255)
        with hardware.autocast():
            outputs.append((run or model)(model.spec.preprocessing.normalise(chunk)).float())
    return torch.cat(outputs)


def pooled_features(model: ViT) -> Callable[[Tensor], Tensor]:
    """What the head reads."""
    return lambda images: model.forward_head(model.forward_features(images), pre_logits=True)
