"""How an image becomes a model's input. It travels with the weights, under timm's field names."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from vitpe.errors import UserError, require_range

if TYPE_CHECKING:
    from torch import Tensor

CropMode = Literal["center", "squash", "border"]
Interpolation = Literal["bicubic", "bilinear", "nearest", "lanczos", "box", "hamming"]


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input. The fields mean what a config's `data` keys of their names do."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_pct: float = 1.0
    crop_mode: CropMode = "center"
    interpolation: Interpolation = "bicubic"

    def __post_init__(self) -> None:
        # JSON and YAML give lists, and a preprocessing has to be hashable.
        object.__setattr__(self, "mean", tuple(float(value) for value in self.mean))
        object.__setattr__(self, "std", tuple(float(value) for value in self.std))
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0 or max(*self.mean, *self.std) > 1:
            raise UserError(
                f"mean is {list(self.mean)} and std is {list(self.std)}, but each needs three values on a scale "
                "of 0 to 1, such as [0.5, 0.5, 0.5], with std above 0."
            )
        require_range("crop_pct", self.crop_pct, 0.1, 2)
        if self.crop_mode not in get_args(CropMode) or self.interpolation not in get_args(Interpolation):
            raise UserError(f"crop_mode '{self.crop_mode}' with interpolation '{self.interpolation}' is not known.")

    def normalise(self, images: "Tensor") -> "Tensor":
        """NCHW pixels from 0 to 255, of any dtype, to the float32 that the model takes."""
        values = images.float() / 255
        # Numbers reach a device inside the kernel's call, where a tensor of them would have to be copied.
        for channel in range(3):
            values[..., channel, :, :].sub_(self.mean[channel]).div_(self.std[channel])
        return values

    def __str__(self) -> str:
        mean, std = (", ".join(f"{value:.3g}" for value in values) for values in (self.mean, self.std))
        return f"{self.crop_mode} crop {self.crop_pct:.3g}, {self.interpolation}, mean ({mean}), std ({std})"
