"""Whether a split's values and channels suit the way that it is about to be decoded."""

import hashlib
import io
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.images.arrays import ImageArray
from vitpe.data.images.decode import UnreadableImage, is_ordinary, read_values
from vitpe.data.images.deep import white_of
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.preprocessing import Decoding, Preprocessing

_SAMPLE = 48
# 14 bits in a file of 16 reach a quarter of the way to white.
_DARK, _MOSTLY_CLIPPED = 0.25, 0.5
# A few dark images may be just what they seem, such as empty wells.
_MIN_IMAGES_TO_CALL_DARK = 16
_NARROW = 1 / 16
_MAX_VALUES = 2**20
_MAX_KNOWN_VALUES = 4_096


class _Values(NamedTuple):
    low: float
    high: float
    median: float
    bright: float
    white: int
    channels: int


_known_values: dict[tuple[bytes, Decoding], _Values | None] = {}


def require_decodable(split: Split, preprocessing: Preprocessing) -> None:
    """Refuse images that would come out wrong."""
    sample = _sample(split, preprocessing.decoding)
    problem = _channel_problem(split, sample, preprocessing.channels)
    if problem is None and preprocessing.value_range is None:
        problem = _range_problem(split, sample, preprocessing.decoding)
    if problem is not None:
        raise UserError(problem)


def with_value_range(split: Split, preprocessing: Preprocessing) -> Preprocessing:
    """Return the preprocessing for training on the split. For images of more than 8 bits, it gets a value range.

    That is the whole range of their type, unless they use so little of it that they would all look alike.
    """
    require_decodable(split, preprocessing)
    deep = [values for values in _sample(split, preprocessing.decoding) if values.white != 255]
    if preprocessing.value_range or len({values.white for values in deep}) != 1:
        return preprocessing
    white = deep[0].white
    low = min(values.low for values in deep)
    high = max(values.high for values in deep)
    span = high - low
    if not 0 < span < _NARROW * white:
        return replace(preprocessing, value_range=(0, white))
    # With as much again on each side, for the images that were not looked at.
    return replace(preprocessing, value_range=(max(low - span, 0), min(high + span, white)))


def require_unclipped(splits: DatasetSplits, config: DataConfig, model: Any) -> None:
    """Refuse images that lie outside the model's value range or at its foot, unless the user chose it for them."""
    decoding = model.preprocessing.decoding
    is_own_data = (model.provenance.data or {}).get("dataset") == splits.location
    split = splits.val or splits.train
    if decoding.value_range is None or config.value_range is not None or is_own_data or split is None:
        return
    sample = _sample(split, decoding)
    if _is_mostly_clipped(sample, decoding.value_range):
        black, white = decoding.value_range
        low = min(values.low for values in sample)
        high = max(values.high for values in sample)
        raise UserError(
            f"The values of '{split.name}' run from {low:g} to {high:g}, and the model was trained on {black:g} to "
            f"{white:g}, so they would be clipped. Say with --data.value_range which values are black and white. "
            "Unless they mean what the model's do, fine-tune it first."
        )
    if len(sample) >= _MIN_IMAGES_TO_CALL_DARK and (problem := _range_problem(split, sample, decoding)):
        raise UserError(problem)


def value_warnings(split: Split, decoding: Decoding) -> list[str]:
    sample = _sample(split, decoding)
    problems = (_channel_problem(split, sample, decoding.channels), _range_problem(split, sample, decoding))
    return [f"Warning: {problem}" for problem in problems if problem]


def _sample(split: Split, decoding: Decoding) -> list[_Values]:
    """Of the images that are not ordinary 8-bit ones, which their headers tell."""
    if isinstance(split.images, ImageArray):
        return []
    found = []
    for index in np.unique(np.linspace(0, len(split) - 1, _SAMPLE, dtype=int)):
        with suppress(UnreadableImage, OSError):
            content = split.images.read(index)
            if not is_ordinary(io.BytesIO(content)) and (values := _measured(content, decoding)):
                found.append(values)
    return found


def _measured(content: bytes, decoding: Decoding) -> _Values | None:
    """Return a file's statistics, or None if it is an ordinary image after all. A job asks many times for each."""
    key = (hashlib.sha256(content).digest(), decoding)
    if key not in _known_values:
        if len(_known_values) >= _MAX_KNOWN_VALUES:
            _known_values.clear()
        values = read_values(io.BytesIO(content), decoding, all_bits=find_spec("imagecodecs") is not None)
        _known_values[key] = _statistics(values) if isinstance(values, np.ndarray) else None
    return _known_values[key]


def _statistics(values: np.ndarray) -> _Values:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not finite.size:
        return _Values(0, 0, 0, 0, white_of(values), values.shape[2])
    spread = np.random.default_rng(0).choice(finite, _MAX_VALUES) if finite.size > _MAX_VALUES else finite
    median, bright = np.quantile(spread.astype(float), [0.5, 0.99])
    return _Values(float(finite.min()), float(finite.max()), median, bright, white_of(values), values.shape[2])


def _is_mostly_clipped(sample: list[_Values], value_range: tuple[float, ...]) -> bool:
    black, white = value_range
    outside = [not black <= values.median <= white for values in sample if values.white != 255]
    return bool(outside) and fmean(outside) > _MOSTLY_CLIPPED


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
    outside = _is_mostly_clipped(deep, decoding.value_range) if decoding.value_range else low < black or high > white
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
