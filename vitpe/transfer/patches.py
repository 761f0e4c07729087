"""A new patch size, by the pseudo-inverse resize of the patch kernel (FlexiViT, Beyer et al., 2023)."""

from dataclasses import replace

from vitpe.errors import UserError
from vitpe.model.vit import ViT
from vitpe.sizes import Size, as_timm_arg


def change_patch(model: ViT, patch: Size) -> None:
    """Resize the kernel in place. The grid stays, so the model's own size follows the patch."""
    if not model.adapter.has_plain_patches:
        raise UserError(f"{model.spec.name} has a convolutional stem, so its patch size cannot change.")
    rows, columns = model.grid_at(model.spec.size)
    size = (rows * patch[0], columns * patch[1])
    model.adapter.resize_patches(patch)
    args = model.spec.args | {"patch_size": as_timm_arg(patch)}
    model.spec = replace(model.spec, size=size, args=args)
