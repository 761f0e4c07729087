"""The settings that turn an image into a model's input. They are stored with the weights, under timm's field names."""

import math
from collections.abc import Iterable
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

# The fields that timm's `pretrained_cfg` has too.
_TIMM_FIELDS = ("mean", "std", "crop_pct", "crop_mode", "interpolation")
_FIELD_CHOICES = {
    "crop_mode": get_args(CropMode),
    "interpolation": get_args(Interpolation),
    "orientation": get_args(Orientation),
    "transparency": get_args(Transparency),
    "crop_rounding": get_args(CropRounding),
}


class Decoding(NamedTuple):
    """The part of a `Preprocessing` that turns an image file into pixels from 0 to 255.

    Attributes:
        channels: The number of channels to decode.
        value_range: The stored values of black and white. Unset, white is 65,535 for integers and 1 for floats.
        orientation: Whether to turn an image upright by its EXIF tag, or leave it as stored.
        transparency: Whether to put a transparent image on white, or ignore its alpha channel.
    """

    channels: int = 3
    value_range: tuple[float, ...] | None = None
    orientation: Orientation = "upright"
    transparency: Transparency = "white"

    @property
    def dtype(self) -> str:
        """The decoded pixels' dtype. With a value range it is float32, to keep the detail of more than 8 bits."""
        return "uint8" if self.value_range is None else "float32"


@dataclass(frozen=True)
class Preprocessing:
    """The settings that turn an image into a model's input: decoding, resizing, cropping and normalisation.

    Each field means the same as the config's `data` key of that name.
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
        object.__setattr__(self, "mean", _to_floats(self.mean))
        object.__setattr__(self, "std", _to_floats(self.std))
        _check_mean_and_std(self.mean, self.std)
        if self.value_range is not None:
            object.__setattr__(self, "value_range", _to_floats(self.value_range))
            _check_value_range(self.value_range)
        require_range("crop_pct", self.crop_pct, 0.1, 2)
        for name, choices in _FIELD_CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                raise UserError(f"{name} '{value}' is not known. It is one of {', '.join(choices)}.")

    @property
    def channels(self) -> int:
        """The number of channels that the model takes."""
        return len(self.mean)

    @property
    def decoding(self) -> Decoding:
        """The settings that an image decoder needs."""
        return Decoding(self.channels, self.value_range, self.orientation, self.transparency)

    @property
    def fill(self) -> tuple[int, ...]:
        """The colour, from 0 to 255, that pads an image that is smaller than the model's size."""
        if self.crop_mode == "border":
            return tuple(round(255 * value) for value in self.mean)
        return (0,) * self.channels

    def normalize(self, images: "Tensor") -> "Tensor":
        """Convert NCHW pixels from 0 to 255, of any dtype, to the normalised float32 that the model takes."""
        normalized = images.float() / 255
        # A Python number reaches the device as a kernel argument. A tensor of the means would have to be copied there.
        for channel in range(self.channels):
            normalized[..., channel, :, :].sub_(self.mean[channel]).div_(self.std[channel])
        return normalized

    def resized_size(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the size that an image is resized to, before `size` is cropped from it."""
        return math.floor(size[0] / self.crop_pct), math.floor(size[1] / self.crop_pct)

    def with_channels(self, channels: int) -> Self:
        """Return a copy for another number of channels, each with the average mean and the average std."""
        if channels == self.channels:
            return self
        mean = round(fmean(self.mean), 4)
        std = round(fmean(self.std), 4)
        return replace(self, mean=(mean,) * channels, std=(std,) * channels)

    def with_default_decoding(self) -> Self:
        """Return a copy that decodes images upright and on white. That suits any data, however a model was trained."""
        return replace(self, orientation="upright", transparency="white")

    def timm_fields(self) -> dict[str, Any]:
        """Return the fields that belong in timm's `pretrained_cfg`."""
        return {name: getattr(self, name) for name in _TIMM_FIELDS}

    def non_timm_fields(self) -> dict[str, Any]:
        """Return the fields that timm's `pretrained_cfg` has no place for, except those at their default."""
        return {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name in NON_TIMM_FIELDS and getattr(self, field.name) != field.default
        }

    def __repr__(self) -> str:
        # A model's stored checksum covers this text, so it must not change: a new field must not show at its default.
        values = self.timm_fields() | {"value_range": self.value_range} | self.non_timm_fields()
        arguments = ", ".join(f"{name}={value!r}" for name, value in values.items())
        return f"Preprocessing({arguments})"

    def __str__(self) -> str:
        mean = ", ".join(f"{value:.3g}" for value in self.mean)
        std = ", ".join(f"{value:.3g}" for value in self.std)
        parts = [f"{self.crop_mode} crop {self.crop_pct:.3g}", self.interpolation, f"mean ({mean})", f"std ({std})"]
        if self.value_range is not None:
            black, white = self.value_range
            parts.append(f"values from {black:g} to {white:g}")
        parts += [f"{name} {value}" for name, value in self.non_timm_fields().items() if name != "value_range"]
        return ", ".join(parts)


def _to_floats(values: Iterable[float]) -> tuple[float, ...]:
    return tuple(float(value) for value in values)


def _check_mean_and_std(mean: tuple[float, ...], std: tuple[float, ...]) -> None:
    if not mean or len(mean) != len(std) or min(std) <= 0 or max(mean + std) > 1:
        raise UserError(
            f"mean is {list(mean)} and std is {list(std)}, but each needs a value for each channel, "
            "three values for colour, on a scale of 0 to 1, such as [0.5, 0.5, 0.5], with std above 0."
        )


def _check_value_range(value_range: tuple[float, ...]) -> None:
    if len(value_range) != 2 or not -math.inf < value_range[0] < value_range[1] < math.inf:
        raise UserError(f"value_range is {list(value_range)}, but needs black and then white, such as [0, 4095].")


# The fields for which timm's `pretrained_cfg` has no place.
NON_TIMM_FIELDS = tuple(field.name for field in fields(Preprocessing) if field.name not in _TIMM_FIELDS)
