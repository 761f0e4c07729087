"""Running a model on uint8 images, and putting its patch features on a grid that two image sizes share."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from vitpe.data.resize import resize_batch
from vitpe.errors import UserError
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_size
from vitpe.utils.hardware import Hardware, to_device

# Images times tokens times the embedding's width, in one forward pass.
_CPU_BATCH_ACTIVATIONS = 2**20
_GPU_BATCH_ACTIVATIONS = 2**25

_Output = TypeVar("_Output")


class ModelOutput(NamedTuple):
    """What a model gives for a batch of images.

    Attributes:
        outputs: `[N, classes]` logits, or `[N, D]` features.
        patches: The last layer's patch features, as `[N, D, H, W]`.
    """

    outputs: Tensor
    patches: Tensor


def infer(model: ViT, images: Tensor, hardware: Hardware, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Run a model on any number of images, and return its outputs in float32 on the device.

    Args:
        model: A model that is on the device already.
        images: NCHW uint8 images. If their size is not the model's, they are rescaled to it.
        hardware: The device and precision to run at.
        forward: What to call on the normalised images, in place of the model.
    """
    batch_outputs = _forward_in_batches(model, images, hardware, forward or model)
    outputs = torch.cat([output.float() for output in batch_outputs])
    return require_finite(outputs, model.provenance.name, model.size)


def infer_with_patches(
    model: ViT, images: Tensor, hardware: Hardware, max_grid: Size, pre_logits: bool = False
) -> ModelOutput:
    """Run a model as `infer` does, and return its patch features too.

    Args:
        model: A model that is on the device already.
        images: NCHW uint8 images. If their size is not the model's, they are rescaled to it.
        hardware: The device and precision to run at.
        max_grid: The patch features are pooled to a grid that is no finer than this.
        pre_logits: Return the pooled features that the head reads, in place of the logits.
    """
    grid = model.grid_at(model.spec.size)

    def forward(batch: Tensor) -> ModelOutput:
        tokens = model.forward_features(batch)
        with torch.autocast(batch.device.type, enabled=False):
            patches = pool_to_grid(tokens_to_feature_map(model, tokens, grid), coarser_grid(grid, max_grid))
        return ModelOutput(model.forward_head(tokens, pre_logits=pre_logits).float(), patches)

    batch_outputs = _forward_in_batches(model, images, hardware, forward)
    outputs = torch.cat([output.outputs for output in batch_outputs])
    patches = torch.cat([output.patches for output in batch_outputs])
    require_finite(outputs, model.provenance.name, model.size)
    return ModelOutput(outputs, patches)


@torch.no_grad()
def _forward_in_batches(
    model: ViT, images: Tensor, hardware: Hardware, forward: Callable[[Tensor], _Output]
) -> list[_Output]:
    outputs = []
    for batch in images.split(inference_batch_size(model, hardware)):
        batch = to_device(batch, hardware.device)
        if batch.shape[-2:] != model.spec.size:
            batch = resize_batch(batch, model.spec.size, "bicubic").clamp_(0, 255)
        with hardware.autocast():
            outputs.append(forward(model.spec.preprocessing.normalize(batch)))
    return outputs


def inference_batch_size(model: ViT, hardware: Hardware) -> int:
    """Return how many images fill the device. More only cost memory, and on a CPU they fall out of the cache."""
    activations = _CPU_BATCH_ACTIVATIONS if hardware.device.type == "cpu" else _GPU_BATCH_ACTIVATIONS
    activations_per_image = model.tokens_at(model.spec.size) * model.embed_dim
    return max(activations // activations_per_image, 1)


def feature_extractor(model: ViT) -> Callable[[Tensor], Tensor]:
    """Return a `forward` for `infer` that gives the pooled features that the model's head reads."""
    return lambda images: model.forward_head(model.forward_features(images), pre_logits=True)


def require_finite(outputs: Tensor, source: str, size: Size) -> Tensor:
    """Return the outputs, or refuse them if any is NaN or infinite. The message names the source and the size."""
    if not outputs.isfinite().all():
        raise UserError(
            f"{source} gives outputs that are not finite at size {format_size(size)}. "
            "Its weights may be damaged; if the precision is fp16, try 32-true."
        )
    return outputs


def tokens_to_feature_map(model: ViT, tokens: Tensor, grid: Size) -> Tensor:
    """Drop the prefix tokens from `[N, tokens, D]`, and return the rest as `[N, D, H, W]` on the grid."""
    return tokens[:, model.adapter.num_prefix_tokens :].mT.unflatten(2, grid)


def pool_to_grid(features: Tensor, grid: Size) -> Tensor:
    """Pool `[N, D, H, W]` features to a coarser grid, in float32. Each cell is the mean of the area that it covers.

    torch's area pooling is not used, because it gives a whole share to a cell that is only partly covered.
    """
    features = features.float()
    if features.shape[-2:] == grid:
        return features
    for axis, new_length in zip((2, 3), grid, strict=True):
        old_length = features.shape[axis]
        new_edges = torch.arange(new_length + 1, device=features.device)[:, None] * (old_length / new_length)
        old_starts = torch.arange(old_length, device=features.device)
        # [new_length, old_length]: how much of each old cell lies inside each new one.
        overlap = (new_edges[1:] - old_starts).clamp(0, 1) - (new_edges[:-1] - old_starts).clamp(0, 1)
        pooled = features.movedim(axis, -1) @ overlap.T * (new_length / old_length)
        features = pooled.movedim(-1, axis)
    return features


def coarser_grid(first: Size, second: Size) -> Size:
    """Return the finest grid that both can be pooled to: the smaller of their sides, on each axis."""
    return min(first[0], second[0]), min(first[1], second[1])


def shows_native_region(model: ViT, size: Size) -> bool:
    """Return whether the model sees the same part of an image at this size as at its native size.

    A size of another aspect ratio is cropped differently, unless images are squashed.
    """
    if model.preprocessing.crop_mode == "squash":
        return True
    native_height, native_width = model.spec.size
    return size[0] * native_width == size[1] * native_height


def is_for_patch_features(model: ViT, size: Size) -> bool:
    """Return whether a resize to this size should preserve the patch features, and not the pooled output.

    A model with no classifier is run above its native size for the sake of its patch features.
    """
    is_larger = math.prod(size) > math.prod(model.spec.size)
    return not model.classes and is_larger and shows_native_region(model, size)
