"""Changing a model's resolution, patch size or input channels without training it.

`plan_resize` turns a size and a method into a `ResizeSpec`, and `resize_model` applies it.
"""

from dataclasses import dataclass, replace
from typing import Any

from timm.models import adapt_input_conv

from vitpe.choices import check_methods
from vitpe.errors import UserError, require_range
from vitpe.models.vit import ViT
from vitpe.position.resample import can_crop
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, check_pixel_limit, format_grid, format_size


class MethodNotApplicable(UserError):
    """A resizing method cannot reach the size that was asked for. A sweep leaves that cell empty."""


@dataclass(frozen=True)
class ResizeSpec:
    """The changes that make a model run on images of `size`. Equal specs give equal outputs.

    Attributes:
        size: The size that the model sees.
        interpolation: The convention by which the table is resampled.
        span: The table is resampled to this grid, and then its centre is cropped. None stretches all of it.
        temperature: Multiplies the attention logits.
        patch: A new patch size.
    """

    size: Size
    interpolation: str
    span: Size | None = None
    temperature: float = 1.0
    patch: Size | None = None

    def settings(self, resized_model: ViT) -> dict[str, Any]:
        """Return the settings that results record, and that `vitpe export` takes to repeat this resize."""
        span = self.span or resized_model.grid_at(self.size)
        settings: dict[str, Any] = {}
        if not self._changes_only_patch:
            settings = {"span": list(span), "temperature": self.temperature, "method": self.interpolation}
        if self.patch is not None:
            settings["patch"] = list(self.patch)
        return settings

    def __str__(self) -> str:
        parts = []
        if self.patch is not None:
            parts.append(f"patch {format_size(self.patch)}")
        if self.span:
            parts.append(f"span {format_grid(self.span)}")
        elif not self._changes_only_patch:
            parts.append(f"'{self.interpolation}' interpolation")
        if self.temperature != 1:
            parts.append(f"temperature {self.temperature:g}")
        return ", ".join(parts)

    @property
    def _changes_only_patch(self) -> bool:
        return self.patch is not None and self.span is None and self.temperature == 1


def resize_model(model: ViT, resize: ResizeSpec) -> ViT:
    """Return a copy of `model` whose native size is `resize.size`. The two share the weights that do not change."""
    resized = model.shallow_copy()
    if resize.patch is not None:
        set_patch_size(resized, resize.patch)
    grid = resized.grid_at(resize.size)
    table = resized.position
    if table is not None and (grid != table.grid or resize.span):
        span = resized.adapter.table_grid(resize.span or grid)
        grid = resized.adapter.table_grid(grid)
        table.regrid(span, resize.interpolation)
        table.regrid(grid, "crop")
    if resize.temperature != 1:
        # The temperature is folded into the weights, so that stock timm needs nothing new.
        resized.adapter.scale_attention(resize.temperature)
    resized.spec = replace(resized.spec, size=resize.size, grid=grid)
    return resized


def plan_resize(model: ViT, size: Size, method: str) -> ResizeSpec:
    """Return the resize by which `method` runs a model at `size`.

    Args:
        model: The model, at its native size.
        size: The size of the images.
        method: Any method but "auto", which needs a search.

    Raises:
        MethodNotApplicable: "patch" or "crop" cannot reach that size.
    """
    check_methods([method])
    if method == "rescale":
        # The images are resized back, so the model stays as it is.
        return ResizeSpec(model.size, model.spec.method)
    if method == "patch":
        return _plan_patch_resize(model, size)

    grid = model.grid_at(size)
    table = model.position
    if table is None or grid == table.grid:
        return ResizeSpec(size, model.spec.method)
    if method != "crop":
        return ResizeSpec(size, method)
    if not can_crop(table.grid, grid):
        raise MethodNotApplicable(
            f"'crop' only makes a grid smaller, and size {format_size(size)} needs {format_grid(grid)}, where the "
            f"table has {format_grid(table.grid)}. Use another method, such as auto."
        )
    return plan_span_resize(model, size, span=table.grid, temperature=1.0)


def _plan_patch_resize(model: ViT, size: Size) -> ResizeSpec:
    """Return the resize that keeps the model's grid and changes its patch size."""
    rows, columns = model.grid_at(model.size)
    if size[0] % rows or size[1] % columns or not model.adapter.has_plain_patches:
        raise MethodNotApplicable(
            f"'patch' keeps the {rows}x{columns} grid, so it needs a plain patch layer and a size that is a "
            f"multiple of that grid, which {format_size(size)} is not."
        )
    patch = (size[0] // rows, size[1] // columns)
    return ResizeSpec(size, model.spec.method, patch=None if patch == model.patch else patch)


def plan_span_resize(
    model: ViT, size: Size, span: Size, temperature: float, interpolation: str | None = None
) -> ResizeSpec:
    """Return the resize with a given span and temperature, which are the two settings that "auto" searches over.

    Args:
        model: The model, at its native size.
        size: The size of the images.
        span: The grid that the table is resampled to before its centre is cropped. It must hold the grid of `size`.
        temperature: Multiplies the attention logits.
        interpolation: The resampling convention. By default, the model's.
    """
    grid = model.grid_at(size)
    require_range("temperature", temperature, 0.01, 100)
    if not can_crop(span, grid):
        raise UserError(f"The span, {format_grid(span)}, must be no smaller than the grid, {format_grid(grid)}.")
    crops_table = model.position is not None and span != grid
    return ResizeSpec(
        size, interpolation or model.spec.method, span=span if crops_table else None, temperature=temperature
    )


def with_patch_size(resize: ResizeSpec, model: ViT, patch: Size) -> ResizeSpec:
    """Return a resize that reaches the same grid with another patch size, and so on a larger or smaller image.

    Args:
        resize: A resize that keeps the model's patch size.
        model: The model that it is for.
        patch: The new patch size.
    """
    if patch == model.patch:
        return resize
    rows, columns = model.grid_at(resize.size)
    return replace(resize, size=(rows * patch[0], columns * patch[1]), patch=patch)


def set_patch_size(model: ViT, patch: Size) -> None:
    """Resample the model's patch projection, in place. The grid stays, so the native size follows the patch size."""
    rows, columns = model.grid_at(model.size)
    size = (rows * patch[0], columns * patch[1])
    check_pixel_limit(size)
    model.resize_patch_embed(patch)
    model.spec = replace(model.spec, size=size)


def with_preprocessing(model: ViT, preprocessing: Preprocessing) -> ViT:
    """Set the model's preprocessing and return it or, if the number of channels changes, return a new model.

    The new model's first convolution is summed or repeated over the channels, as timm does it.
    """
    if preprocessing.channels == model.channels:
        model.preprocessing = preprocessing
        return model
    new_model = ViT(replace(model.spec, preprocessing=preprocessing), weight_init="skip")
    state_dict = model.state_dict()
    for key, tensor in new_model.state_dict().items():
        if tensor.shape == state_dict[key].shape:
            continue
        if model.channels != 3 or state_dict[key].ndim != 4:
            raise UserError(f"Only a convolution over 3 channels can be changed to take {preprocessing.channels}.")
        state_dict[key] = adapt_input_conv(preprocessing.channels, state_dict[key])
    new_model.load_state_dict(state_dict)
    new_model.provenance = model.provenance
    return new_model.eval()
