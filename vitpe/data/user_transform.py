"""Run the user's own training transform, in place of vitpe's augmentation.

It gets one whole PIL image. If it returns pixels, as a PIL image or a uint8 tensor, vitpe normalises them. If it has a
`Normalize`, it returns floats that are left as they are, and that mean and std become the preprocessing's.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from PIL import Image
from torch import Tensor, nn
from torchvision import transforms
from torchvision.transforms import v2

from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, format_size

# timm holds its mean and std as float32.
_STATISTICS_TOLERANCE = 1e-6
# With `Normalize` undone, an image's median lies within 0 to 1, give or take any erasing and a filter's overshoot.
_MEDIAN_MARGIN = 0.25


class UserTransform:
    """A transform of torchvision's kind, with the checks that keep a model's record of its preprocessing true."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        if not callable(transform):
            raise UserError(f"transform cannot be a {type(transform).__name__}. Pass one callable, such as a Compose.")
        steps = [step for step in _flatten(transform) if isinstance(step, transforms.Normalize | v2.Normalize)]
        if len(steps) > 1:
            raise UserError("The transform normalises twice, which no model can record. Keep one Normalize.")
        self.transform = transform
        self._normalize = steps[0] if steps else None

    @property
    def normalizes(self) -> bool:
        """Whether the transform returns images that are normalised already."""
        return self._normalize is not None

    def preprocessing(self, inherited: Preprocessing) -> Preprocessing:
        """Return a preprocessing with the mean and std of the transform's `Normalize`, if it has one."""
        if inherited.channels not in (1, 3) or inherited.value_range is not None:
            raise UserError("A transform gets PIL images, of 8 bits in grey or colour. For these images, use augment.")
        if self._normalize is None:
            return inherited
        changes: dict[str, Any] = {}
        for name in ("mean", "std"):
            values = torch.as_tensor(getattr(self._normalize, name), dtype=torch.float64).flatten().tolist()
            if len(values) == 1:
                values *= inherited.channels
            if len(values) != inherited.channels:
                raise UserError(
                    f"The transform normalises {len(values)} channels, and the images have {inherited.channels}. "
                    f"Give the datamodule channels={len(values)}."
                )
            if not np.allclose(values, getattr(inherited, name), rtol=0, atol=_STATISTICS_TOLERANCE):
                changes[name] = [round(value, 7) for value in values]
        return replace(inherited, **changes)

    def __call__(self, pixels: np.ndarray, size: Size) -> np.ndarray:
        """Transform uint8 `[H, W, C]` pixels to `[*size, C]`, as float32 if they are normalised and else as uint8."""
        channels = pixels.shape[2]
        # A copy, since the pixels may be the cached ones.
        image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels).copy()
        output = self.transform(image)
        if isinstance(output, Image.Image):
            output = v2.functional.pil_to_tensor(output)
        if not isinstance(output, Tensor):
            raise UserError(
                f"The transform returns a {type(output).__name__}. It has to return one PIL image or one CHW tensor."
            )
        if output.ndim == 3 and output.shape[1:] == size and len(output) != channels:
            raise UserError(
                f"The transform turns {channels} channels into {len(output)}. Leave that step out, and give the "
                f"datamodule channels={len(output)}."
            )
        if output.shape != (channels, *size):
            raise UserError(
                f"The transform returns an image of shape {list(output.shape)}, and the datamodule serves "
                f"{[channels, *size]}. Make it crop or resize to {format_size(size)}, or give the datamodule its size."
            )
        if self.normalizes and output.is_floating_point():
            output = output.float()
        elif self.normalizes or output.dtype != torch.uint8:
            raise UserError(
                f"The transform returns {output.dtype}, so how it has scaled the pixels is not known. End it with "
                "torchvision's Normalize, in a Compose, or return a PIL image or a uint8 tensor for vitpe to normalise."
            )
        return output.permute(1, 2, 0).numpy(force=True)

    def check_scale(self, image: np.ndarray, preprocessing: Preprocessing) -> None:
        """Refuse a transform that gave its `Normalize` values from 0 to 255, going by one of its results."""
        if not self.normalizes:
            return
        median = np.median(image * np.array(preprocessing.std) + np.array(preprocessing.mean))
        if not -_MEDIAN_MARGIN <= median <= 1 + _MEDIAN_MARGIN:
            raise UserError(
                "The transform's Normalize does not work on values from 0 to 1, as a model's mean and std do. "
                "Put ToTensor() or ToDtype(torch.float32, scale=True) before it, and scale nowhere else."
            )


@contextmanager
def seed_global_rngs(seed: int) -> Iterator[None]:
    """Seed torch's, NumPy's and Python's generators, all of which transforms draw from, and then restore them."""
    torch_seed, numpy_seed, python_seed = np.random.default_rng([seed, 2]).integers(2**32, size=3).tolist()
    with isolate_rng(include_cuda=False):
        torch.default_generator.manual_seed(torch_seed)
        np.random.seed(numpy_seed)
        random.seed(python_seed)
        yield


def _flatten(transform: Any) -> Iterator[Any]:
    """Yield the steps that every image goes through, in order."""
    if isinstance(transform, transforms.Compose | v2.Compose):
        steps = transform.transforms
    elif isinstance(transform, nn.Sequential):
        steps = list(transform)
    else:
        yield transform
        return
    for step in steps:
        yield from _flatten(step)
