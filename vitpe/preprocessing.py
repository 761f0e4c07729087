"""How an image becomes a model's input. It travels with the weights, under timm's field names."""

import math
from dataclasses import dataclass, fields, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

from vitpe.errors import UserError, require_range

if TYPE_CHECKING:
    from torch import Tensor

CropMode = Literal["center", "squash", "border"]
Interpolation = Literal["bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"]
Orientation = Literal["upright", "stored"]
Transparency = Literal["white", "ignored"]
CropRounding = Literal["nearest", "down"]
_TIMM_FIELDS = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
_CHOICES = {
    "crop_mode": CropMode,
    "interpolation": Interpolation,
    "orientation": Orientation,
    "transparency": Transparency,
    "crop_rounding": CropRounding,
}


class Decoding(NamedTuple):
    """How a file becomes pixels from 0 to 255. With no `value_range`, white is 65,535 for integers and 1 for floats."""

    channels: int = 3
    value_range: tuple[float, ...] | None = None
    orientation: Orientation = "upright"
    transparency: Transparency = "white"

    @property
    def dtype(self) -> str:
        """The pixels' type. A model that has a value range reads files of more than 8 bits, and keeps their detail."""
        return "uint8" if self.value_range is None else "float32"


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input. The fields mean what a config's `data` keys of their names do.

    The model takes as many channels as `mean` has values.
    """

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_pct: float = 1.0
    crop_mode: CropMode = "center"
    interpolation: Interpolation = "bicubic"
    value_range: tuple[float, ...] | None = None
    orientation: Orientation = "upright"
    transparency: Transparency = "white"
    crop_rounding: CropRounding = "nearest"

    def __post_init__(self) -> None:
        # JSON and YAML give lists, and a preprocessing has to be hashable.
        object.__setattr__(self, "mean", tuple(float(value) for value in self.mean))
        object.__setattr__(self, "std", tuple(float(value) for value in self.std))
        if not self.mean or len(self.mean) != len(self.std) or min(self.std) <= 0 or max(*self.mean, *self.std) > 1:
            raise UserError(
                f"mean is {list(self.mean)} and std is {list(self.std)}, but each needs a value for each channel, "
                "three values for colour, on a scale of 0 to 1, such as [0.5, 0.5, 0.5], with std above 0."
            )
        if self.value_range is not None:
            object.__setattr__(self, "value_range", ends := tuple(float(value) for value in self.value_range))
            if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
                raise UserError(f"value_range is {list(ends)}, but needs black and then white, such as [0, 4095].")
        require_range("crop_pct", self.crop_pct, 0.1, 2)
        for key, choices in _CHOICES.items():
            if getattr(self, key) not in get_args(choices):
                raise UserError(
                    f"{key} '{getattr(self, key)}' is not known. It is one of {', '.join(get_args(choices))}."
                )

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.channels, self.value_range, self.orientation, self.transparency)

    @property
    def fill(self) -> tuple[int, ...]:
        """The colour, from 0 to 255, around an image that is smaller than the model's size."""
        return tuple(round(255 * value) if self.crop_mode == "border" else 0 for value in self.mean)

    def with_channels(self, channels: int) -> Self:
        """Each of another number of channels gets the average of the means, and of the deviations."""
        if channels == self.channels:
            return self
        mean, std = ((round(fmean(values), 4),) * channels for values in (self.mean, self.std))
        return replace(self, mean=mean, std=std)

    def with_default_decoding(self) -> Self:
        """Return this with images upright and on white, which suits any data, whatever a source was trained with."""
        return replace(self, orientation="upright", transparency="white")

    def resized_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the frame that an image is resized to, before `size` is cut out of it."""
        return math.floor(size[0] / self.crop_pct), math.floor(size[1] / self.crop_pct)

    def for_timm(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _TIMM_FIELDS}

    def beyond_timm(self) -> dict[str, Any]:
        """Return the fields that timm's `pretrained_cfg` has no place for, where they are not the default."""
        others = (field for field in fields(self) if field.name not in _TIMM_FIELDS)
        return {field.name: getattr(self, field.name) for field in others if getattr(self, field.name) != field.default}

    def normalize(self, images: "Tensor") -> "Tensor":
        """NCHW pixels from 0 to 255, of any dtype, to the float32 that the model takes."""
        values = images.float() / 255
        # Numbers reach a device inside the kernel's call, where a tensor of them would have to be copied.
        for channel in range(self.channels):
            values[..., channel, :, :].sub_(self.mean[channel]).div_(self.std[channel])
        return values

    def __repr__(self) -> str:
        # A model's stored checksum is taken of this text, so a field that is added must not show at its default.
        shown = self.for_timm() | {"value_range": self.value_range} | self.beyond_timm()
        return f"Preprocessing({', '.join(f'{key}={value!r}' for key, value in shown.items())})"

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        parts = [f"{self.crop_mode} crop {self.crop_pct:.3g}", self.interpolation, f"mean ({mean})", f"std ({std})"]
        if self.value_range:
            parts.append("values from {:g} to {:g}".format(*self.value_range))
        parts += [f"{key} {value}" for key, value in self.beyond_timm().items() if key != "value_range"]
        return ", ".join(parts)
