"""The images of a sweep's page, as addresses that hold their own pixels."""

import io
from base64 import b64encode
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from vitpe.evaluation.predictions import Predictions
from vitpe.evaluation.results import Row

_LONGEST_SIDE = 192
# A few patches take much of the attention whatever they show, and would leave all others dark.
_BRIGHTEST = 0.98


class Panel(NamedTuple):
    """One image at one size: what the model was shown, where it looked, and its patch features."""

    row: Row
    image: str
    attention: str | None
    features: str


@dataclass
class ErrorAnalysis:
    """What a sweep shows beyond its rows.

    Attributes:
        folder: Where the images are.
        answers: None if there are no classes to guess.
        thumbnails: Of the surest mistakes, by their place among the answers.
        maps: By file, a panel for each size.
    """

    folder: str
    answers: Predictions | None
    thumbnails: dict[int, str]
    maps: dict[str, list[Panel]]


def picture(pixels: Tensor, kind: str) -> str:
    """From `[C, H, W]` values up to 255. Any number of channels but three is shown as their mean."""
    colour = pixels if len(pixels) == 3 else pixels.float().mean(0).expand(3, -1, -1)
    image, buffer = Image.fromarray(colour.byte().permute(1, 2, 0).numpy()), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    # JPEG's blocks would be plain to see in a tiny image that the page enlarges.
    kind = kind if max(image.size) > 64 else "PNG"
    image.save(buffer, kind, quality=85)
    return f"data:image/{kind.lower()};base64,{b64encode(buffer.getvalue()).decode()}"


def attention_picture(attention: Tensor, pixels: Tensor) -> str:
    """Over the image in grey. The scale starts at zero, so even attention looks even."""
    strength = (attention / attention.quantile(_BRIGHTEST).clamp_min(1e-12)).clamp(0, 1)
    heat = torch.from_numpy(colormaps["inferno"](strength.numpy())[..., :3]).permute(2, 0, 1).float()
    heat = F.interpolate(heat[None], pixels.shape[1:])[0]
    return picture(0.65 * 255 * heat + 0.35 * pixels.float().mean(0), "JPEG")
