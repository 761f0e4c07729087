"""Changing the patch kernel: to other channels, or to a new size by the pseudo-inverse (Beyer et al., FlexiViT)."""

import math
from dataclasses import replace

from timm.models import adapt_input_conv

from vitpe.errors import UserError
from vitpe.model.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, check_pixels, format_size

# In the new kernel and the matrix that resizes it: 2 GB of float32.
_MOST_VALUES = 2**29


def with_preprocessing(model: ViT, preprocessing: Preprocessing) -> ViT:
    """The model itself or, for other channels, a new one whose first kernel is summed or repeated as timm does it."""
    if preprocessing.channels == model.channels:
        model.preprocessing = preprocessing
        return model
    changed, state = ViT(replace(model.spec, preprocessing=preprocessing), weight_init="skip"), model.state_dict()
    for key in (key for key, value in changed.state_dict().items() if value.shape != state[key].shape):
        if model.channels != 3 or state[key].ndim != 4:
            raise UserError(f"Only a convolution over 3 channels can be changed to take {preprocessing.channels}.")
        state[key] = adapt_input_conv(preprocessing.channels, state[key])
    changed.load_state_dict(state)
    changed.provenance = model.provenance
    return changed.eval()


def change_patch(model: ViT, patch: Size) -> None:
    """Resize the kernel in place. The grid stays, so the model's own size follows the patch."""
    if not model.adapter.has_plain_patches:
        raise UserError(f"{model.spec.name} has a convolutional stem, so its patch size cannot change.")
    rows, columns = model.grid_at(model.spec.size)
    size = (rows * patch[0], columns * patch[1])
    check_pixels(size)
    if math.prod(patch) > (most := _MOST_VALUES // (math.prod(model.patch) + model.channels * model.width)):
        raise UserError(
            f"A patch of {format_size(patch)} is past this model's limit of {most:,} pixels. Use a smaller one."
        )
    model.adapter.resize_patches(patch)
    args = model.spec.args | {"patch_size": as_timm_arg(patch)}
    model.spec = replace(model.spec, size=size, args=args)
