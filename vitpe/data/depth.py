"""Whether a split's values and channels suit the way that it is about to be decoded."""

import io
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from vitpe.data.images.arrays import ImageArray
from vitpe.data.images.decode import UnreadableImage, is_ordinary, read_values
from vitpe.data.images.deep import white_of
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.preprocessing import Decoding, Preprocessing

_SAMPLE = 48
# 14 bits in a file of 16 reach a quarter of the way to white.
_DARK, _MOSTLY_CLIPPED = 0.25, 0.5


class _Values(NamedTuple):
    low: float
    high: float
    median: float
    bright: float
    white: int
    channels: int


def require_decodable(split: Split, preprocessing: Preprocessing) -> Preprocessing:
    """Refuse images that would come out wrong. For deep ones, gives the preprocessing with their range written in."""
    sample = _sample(split, preprocessing.decoding)
    problem = _channel_problem(split, sample, preprocessing.channels)
    if problem or (
        preprocessing.value_range is None and (problem := _range_problem(split, sample, preprocessing.decoding))
    ):
        raise UserError(problem)
    whites = {values.white for values in sample} - {255}
    return (
        replace(preprocessing, value_range=(0, *whites))
        if len(whites) == 1 and not preprocessing.value_range
        else preprocessing
    )


def value_warnings(split: Split, decoding: Decoding) -> list[str]:
    sample = _sample(split, decoding)
    problems = (_channel_problem(split, sample, decoding.channels), _range_problem(split, sample, decoding))
    return [f"Warning: {problem}" for problem in problems if problem]


def _sample(split: Split, decoding: Decoding) -> list[_Values]:
    """Of the images that are not ordinary 8-bit ones, which their headers tell."""
    found = []
    for index in (
        () if isinstance(split.images, ImageArray) else np.unique(np.linspace(0, len(split) - 1, _SAMPLE, dtype=int))
    ):
        with suppress(UnreadableImage, OSError):
            file = io.BytesIO(split.images.read(index))
            if not is_ordinary(file) and isinstance(values := read_values(file, decoding), np.ndarray):
                finite = values[np.isfinite(values)].astype(float)
                low, median, bright, high = np.quantile(finite, [0, 0.5, 0.99, 1]) if finite.size else (0, 0, 0, 0)
                found.append(_Values(low, high, median, bright, white_of(values), values.shape[2]))
    return found


def _channel_problem(split: Split, sample: list[_Values], channels: int) -> str | None:
    odd = [
        values.channels for values in sample if values.channels != channels and {values.channels, channels} != {1, 3}
    ]
    if 2 * len(odd) <= min(len(split), _SAMPLE):
        return None
    return (
        f"The images of '{split.name}' have {odd[0]} channels, and the model takes {channels}. "
        f"To train or fine-tune on them, add --data.channels {odd[0]}."
    )


def _range_problem(split: Split, sample: list[_Values], decoding: Decoding) -> str | None:
    if not (deep := [values for values in sample if values.white != 255]):
        return None
    black, white = decoding.value_range or (0, deep[0].white)
    low, high = min(values.low for values in deep), max(values.high for values in deep)
    if decoding.value_range:
        outside = fmean(not black <= values.median <= white for values in deep) > _MOSTLY_CLIPPED
    else:
        outside = low < black or high > white
    # A few hot pixels do not light a picture.
    bright = max(values.bright for values in deep)
    if not outside and bright - black > _DARK * (white - black) * 1.01:
        return None
    whole = deep[0].white > 1 and low >= 0
    guess = (
        f"0,{2 ** max(int(high if outside else bright).bit_length(), 8) - 1}"
        if whole
        else f"{min(low, 0):.4g},{high:.4g}"
    )
    return (
        f"The values of '{split.name}' run from {low:g} to {high:g}, so on a scale of {black:g} to {white:g} its "
        f"images would be {'clipped' if outside else 'nearly black'}. Say which values are black and white, "
        f"such as: --data.value_range '[{guess}]'"
    )
