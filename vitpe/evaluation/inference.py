"""Running a model on uint8 images."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from vitpe.data.transforms.resize import resize_batch
from vitpe.errors import UserError
from vitpe.evaluation.patch_features import as_map, on_grid, shared_grid
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_size
from vitpe.utils.hardware import Hardware, to_device

Found = TypeVar("Found")


def images_per_pass(model: ViT, hardware: Hardware) -> int:
    """Enough tokens to fill the device. More only cost memory, and on a CPU fall out of the cache."""
    activations = 2**20 if hardware.device.type == "cpu" else 2**25
    return max(activations // (model.tokens_at(model.spec.size) * model.embed_dim), 1)


class ModelOutput(NamedTuple):
    """`patches` are the last layer's patch features, as `[N, D, H, W]`."""

    outputs: Tensor
    patches: Tensor


def infer(model: ViT, images: Tensor, hardware: Hardware, run: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Float32 outputs on the device, for NCHW uint8 images. Images of another size are rescaled to the model's."""
    outputs = torch.cat([output.float() for output in _in_passes(model, images, hardware, run or model)])
    return require_finite(outputs, model.provenance.name, model.size)


def require_finite(outputs: Tensor, source: str, size: Size) -> Tensor:
    if not outputs.isfinite().all():
        raise UserError(
            f"{source} gives outputs that are not finite at size {format_size(size)}. "
            "Its weights may be damaged; if the precision is fp16, try 32-true."
        )
    return outputs


def infer_with_patches(model: ViT, images: Tensor, hardware: Hardware, most: Size, pooled: bool = False) -> ModelOutput:
    """As `infer`, with the patch features on a grid no finer than `most`. With `pooled`, the head is left out."""
    grid = model.grid_at(model.spec.size)

    def run(chunk: Tensor) -> ModelOutput:
        tokens = model.forward_features(chunk)
        with torch.autocast(chunk.device.type, enabled=False):
            patches = on_grid(as_map(model, tokens, grid), shared_grid(grid, most))
        return ModelOutput(model.forward_head(tokens, pre_logits=pooled).float(), patches)

    seen = ModelOutput(*map(torch.cat, zip(*_in_passes(model, images, hardware, run), strict=True)))
    require_finite(seen.outputs, model.provenance.name, model.size)
    return seen


@torch.no_grad()
def _in_passes(model: ViT, images: Tensor, hardware: Hardware, run: Callable[[Tensor], Found]) -> list[Found]:
    found = []
    for chunk in images.split(images_per_pass(model, hardware)):
        chunk = to_device(chunk, hardware.device)
        if chunk.shape[-2:] != model.spec.size:
            chunk = resize_batch(chunk, model.spec.size, "bicubic").clamp_(0, 255)
        with hardware.autocast():
            found.append(run(model.spec.preprocessing.normalize(chunk)))
    return found


def pooled_features(model: ViT) -> Callable[[Tensor], Tensor]:
    """What the head reads."""
    return lambda images: model.forward_head(model.forward_features(images), pre_logits=True)
