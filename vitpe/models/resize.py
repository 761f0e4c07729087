"""The ways to run a model at another size without training it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from timm.models import adapt_input_conv

from vitpe.choices import check_methods
from vitpe.errors import UserError, require_range
from vitpe.models.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, check_pixels, format_grid, format_size


class NotApplicable(UserError):
    """This method cannot reach this size. A sweep leaves the cell empty."""


@dataclass(frozen=True)
class ResizeSpec:
    """What is done to a model to run it on images of `size`. Equal moves give equal outputs.

    Attributes:
        size: The size that the model sees.
        kernel: The convention by which the table is resampled.
        span: The table is resampled to this grid, and then its centre is cropped. None stretches all of it.
        temperature: Multiplies the attention logits.
        patch: A new patch size.
    """

    size: Size
    kernel: str
    span: Size | None = None
    temperature: float = 1.0
    patch: Size | None = None

    def settings(self, moved: ViT) -> dict[str, Any]:
        """What results record, and `vitpe export` takes back."""
        sampling = {"span": list(self.span or moved.grid_at(self.size)), "temperature": self.temperature}
        settings = {} if self._changes_only_the_patch else sampling | {"method": self.kernel}
        return settings if self.patch is None else settings | {"patch": list(self.patch)}

    def __str__(self) -> str:
        words = [] if self.patch is None else [f"patch {format_size(self.patch)}"]
        if not self._changes_only_the_patch:
            words.append(f"span {format_grid(self.span)}" if self.span else f"'{self.kernel}' interpolation")
        return ", ".join(words + [f"temperature {self.temperature:g}"] * (self.temperature != 1))

    @property
    def _changes_only_the_patch(self) -> bool:
        return self.patch is not None and self.span is None and self.temperature == 1


def plan_resize(model: ViT, size: Size, method: str) -> ResizeSpec:
    """The move for any method but `auto`, which has to choose."""
    check_methods([method])
    spec = model.spec
    if method == "rescale":
        return ResizeSpec(spec.size, spec.method)
    if method == "patch":
        rows, columns = model.grid_at(spec.size)
        if size[0] % rows or size[1] % columns or not model.adapter.has_plain_patches:
            raise NotApplicable(
                f"'patch' keeps the {rows}x{columns} grid, so it needs a plain patch layer and a size that is a "
                f"multiple of that grid, which {format_size(size)} is not."
            )
        patch = (size[0] // rows, size[1] // columns)
        return ResizeSpec(size, spec.method, patch=None if patch == model.patch else patch)
    grid = model.grid_at(size)
    if model.position is None or grid == model.position.grid:
        return ResizeSpec(size, spec.method)
    if method != "crop":
        return ResizeSpec(size, method)
    if grid[0] > model.position.grid[0] or grid[1] > model.position.grid[1]:
        raise NotApplicable(
            f"'crop' only makes a grid smaller, and size {format_size(size)} needs {format_grid(grid)}, where the "
            f"table has {format_grid(model.position.grid)}. Use another method, such as auto."
        )
    return sampled_resize(model, size, model.position.grid, 1.0)


def sampled_resize(model: ViT, size: Size, span: Size, temperature: float, kernel: str | None = None) -> ResizeSpec:
    """A move of the family that `auto` chooses from."""
    grid = model.grid_at(size)
    require_range("temperature", temperature, 0.01, 100)
    if span[0] < grid[0] or span[1] < grid[1]:
        raise UserError(f"The span, {format_grid(span)}, must be no smaller than the grid, {format_grid(grid)}.")
    return ResizeSpec(
        size, kernel or model.spec.method, None if span == grid or model.position is None else span, temperature
    )


def with_patch(move: ResizeSpec, model: ViT, patch: Size) -> ResizeSpec:
    """The move to the same grid, cut from an image of as many more or fewer pixels as that patch has."""
    if patch == model.patch:
        return move
    rows, columns = model.grid_at(move.size)
    return replace(move, size=(rows * patch[0], columns * patch[1]), patch=patch)


def resize_model(model: ViT, move: ResizeSpec) -> ViT:
    """A model whose own size is the move's. It shares the unchanged weights with `model`, which is left as it was."""
    moved = model.shallow_copy()
    if move.patch is not None:
        change_patch(moved, move.patch)
    grid = moved.grid_at(move.size)
    if moved.position is not None and (grid != moved.position.grid or move.span):
        span, grid = moved.adapter.table_grid(move.span or grid), moved.adapter.table_grid(grid)
        moved.position.regrid(span, move.kernel).regrid(grid, "crop")
    if move.temperature != 1:
        # Folded into the weights, so that stock timm needs nothing new.
        moved.adapter.scale_attention(move.temperature)
    moved.spec = replace(moved.spec, size=move.size, grid=grid)
    return moved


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
    if math.prod(patch) > (most := _MOST_VALUES // (math.prod(model.patch) + model.channels * model.embed_dim)):
        raise UserError(
            f"A patch of {format_size(patch)} is past this model's limit of {most:,} pixels. Use a smaller one."
        )
    model.adapter.resize_patches(patch)
    args = model.spec.args | {"patch_size": as_timm_arg(patch)}
    model.spec = replace(model.spec, size=size, args=args)
