"""Check that a split's values and channels suit the way that it is about to be decoded, and choose its value range.

A file of more than 8 bits does not say which of its values are black and white. With the wrong range, its images come
out clipped or nearly black. Every check here looks at a small sample of the split.
"""

import hashlib
import io
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.decode import UnreadableImage, can_convert_channels, is_plain_8_bit, read_raw
from vitpe.data.high_bit_depth import default_white
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.preprocessing import Decoding, Preprocessing

_SAMPLE_SIZE = 48
# Images that reach no further than this towards white are dark. 14 bits in a file of 16 reach a quarter of the way.
_DARK_FRACTION = 0.25
_DARK_MARGIN = 1.01
# A few dark images may be just what they seem, such as empty wells.
_MIN_IMAGES_TO_CALL_DARK = 16
# A split is clipped if more than this fraction of its images have their median outside the range.
_MAX_CLIPPED_FRACTION = 0.5
# Images that span less than this fraction of their dtype's range would all look alike in it.
_MIN_SPAN_FRACTION = 1 / 16
_MAX_VALUES_FOR_QUANTILES = 2**20
_MAX_CACHED_STATS = 4_096


class _ImageStats(NamedTuple):
    """Statistics of one file's raw values. `white` is the `default_white` of their dtype."""

    minimum: float
    maximum: float
    median: float
    percentile_99: float
    white: int
    channels: int


# A job asks many times about each file. The key is a digest of its content, and the decoding.
_stats_cache: dict[tuple[bytes, Decoding], _ImageStats | None] = {}


def require_decodable(split: Split, preprocessing: Preprocessing) -> None:
    """Refuse images that have the wrong number of channels, or that need a value range and are given none."""
    sample = _sample_stats(split, preprocessing.decoding)
    problem = _channel_problem(split, sample, preprocessing.channels)
    if problem is None and preprocessing.value_range is None:
        problem = _range_problem(split, sample, preprocessing.decoding)
    if problem is not None:
        raise UserError(problem)


def with_value_range(split: Split, preprocessing: Preprocessing) -> Preprocessing:
    """Return the preprocessing for training on the split. For images of more than 8 bits, it gets a value range.

    That is the whole range of their dtype, unless they use so little of it that they would all look alike.
    """
    require_decodable(split, preprocessing)
    sample = _only_high_bit_depth(_sample_stats(split, preprocessing.decoding))
    if preprocessing.value_range or len({stats.white for stats in sample}) != 1:
        return preprocessing
    white = sample[0].white
    low, high = _min_and_max(sample)
    span = high - low
    if 0 < span < _MIN_SPAN_FRACTION * white:
        # Add as much again on each side, for the images that were not sampled.
        return replace(preprocessing, value_range=(max(low - span, 0), min(high + span, white)))
    return replace(preprocessing, value_range=(0, white))


def require_unclipped(splits: DatasetSplits, config: DataConfig, model: Any) -> None:
    """Refuse images that the value range of a model would clip, or leave nearly black.

    Args:
        splits: The dataset. The one that the model was trained on always passes.
        config: The data settings. Any images pass if the user chose the range for them, with `data.value_range`.
        model: A vitpe model.
    """
    decoding = model.preprocessing.decoding
    is_training_dataset = (model.provenance.data or {}).get("dataset") == splits.location
    split = splits.val or splits.train
    if decoding.value_range is None or config.value_range is not None or is_training_dataset or split is None:
        return
    sample = _sample_stats(split, decoding)
    if _is_mostly_clipped(sample, decoding.value_range):
        black, white = decoding.value_range
        low, high = _min_and_max(sample)
        raise UserError(
            f"The values of '{split.name}' run from {low:g} to {high:g}, and the model was trained on {black:g} to "
            f"{white:g}, so they would be clipped. Say with --data.value_range which values are black and white. "
            "Unless they mean what the model's do, fine-tune it first."
        )
    if len(sample) >= _MIN_IMAGES_TO_CALL_DARK:
        problem = _range_problem(split, sample, decoding)
        if problem is not None:
            raise UserError(problem)


def value_warnings(split: Split, decoding: Decoding) -> list[str]:
    """Return a line for each way in which the images would come out wrong. A report knows them by "Warning:"."""
    sample = _sample_stats(split, decoding)
    problems = [_channel_problem(split, sample, decoding.channels), _range_problem(split, sample, decoding)]
    return [f"Warning: {problem}" for problem in problems if problem]


def _channel_problem(split: Split, sample: list[_ImageStats], channels: int) -> str | None:
    """Return a message if most of the sampled images cannot be decoded to this many channels."""
    mismatches = [stats.channels for stats in sample if not can_convert_channels(stats.channels, channels)]
    if 2 * len(mismatches) <= min(len(split), _SAMPLE_SIZE):
        return None
    return (
        f"The images of '{split.name}' have {mismatches[0]} channels, and the model takes {channels}. "
        f"To train or fine-tune on them, add --data.channels {mismatches[0]}."
    )


def _range_problem(split: Split, sample: list[_ImageStats], decoding: Decoding) -> str | None:
    """Return a message if the sampled images of more than 8 bits would be clipped or nearly black."""
    sample = _only_high_bit_depth(sample)
    if not sample:
        return None
    black, white = decoding.value_range or (0, sample[0].white)
    low, high = _min_and_max(sample)
    if decoding.value_range:
        is_clipped = _is_mostly_clipped(sample, decoding.value_range)
    else:
        is_clipped = low < black or high > white
    # A few hot pixels do not light a picture.
    brightest = max(stats.percentile_99 for stats in sample)
    if not is_clipped and brightest - black > _DARK_FRACTION * (white - black) * _DARK_MARGIN:
        return None

    are_unsigned_integers = sample[0].white > 1 and low >= 0
    if are_unsigned_integers:
        largest = int(high if is_clipped else brightest)
        bits = max(largest.bit_length(), 8)
        suggestion = f"0,{2**bits - 1}"
    else:
        suggestion = f"{min(low, 0):.4g},{high:.4g}"
    outcome = "clipped" if is_clipped else "nearly black"
    return (
        f"The values of '{split.name}' run from {low:g} to {high:g}, so on a scale of {black:g} to {white:g} its "
        f"images would be {outcome}. Say which values are black and white, such as: --data.value_range '[{suggestion}]'"
    )


def _is_mostly_clipped(sample: list[_ImageStats], value_range: tuple[float, ...]) -> bool:
    black, white = value_range
    is_outside = [not black <= stats.median <= white for stats in _only_high_bit_depth(sample)]
    return bool(is_outside) and fmean(is_outside) > _MAX_CLIPPED_FRACTION


def _only_high_bit_depth(sample: list[_ImageStats]) -> list[_ImageStats]:
    return [stats for stats in sample if stats.white != 255]


def _min_and_max(sample: list[_ImageStats]) -> tuple[float, float]:
    return min(stats.minimum for stats in sample), max(stats.maximum for stats in sample)


def _sample_stats(split: Split, decoding: Decoding) -> list[_ImageStats]:
    """Return the statistics of evenly spaced images, leaving out the plain 8-bit ones, which their headers tell."""
    if not split.images.is_encoded:
        return []
    sample = []
    for index in np.unique(np.linspace(0, len(split) - 1, _SAMPLE_SIZE, dtype=int)):
        with suppress(UnreadableImage, OSError):
            content = split.images.read(index)
            if is_plain_8_bit(io.BytesIO(content)):
                continue
            stats = _file_stats(content, decoding)
            if stats is not None:
                sample.append(stats)
    return sample


def _file_stats(content: bytes, decoding: Decoding) -> _ImageStats | None:
    """Return a file's statistics, or None if it is a plain 8-bit image after all."""
    key = (hashlib.sha256(content).digest(), decoding)
    if key not in _stats_cache:
        if len(_stats_cache) >= _MAX_CACHED_STATS:
            _stats_cache.clear()
        raw = read_raw(io.BytesIO(content), decoding, all_bits=find_spec("imagecodecs") is not None)
        _stats_cache[key] = _array_stats(raw) if isinstance(raw, np.ndarray) else None
    return _stats_cache[key]


def _array_stats(values: np.ndarray) -> _ImageStats:
    white = default_white(values)
    channels = values.shape[2]
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values.ravel()
    if not finite.size:
        return _ImageStats(minimum=0, maximum=0, median=0, percentile_99=0, white=white, channels=channels)
    subsample = finite
    if finite.size > _MAX_VALUES_FOR_QUANTILES:
        subsample = np.random.default_rng(0).choice(finite, _MAX_VALUES_FOR_QUANTILES)
    median, percentile_99 = np.quantile(subsample.astype(float), [0.5, 0.99])
    return _ImageStats(float(finite.min()), float(finite.max()), median, percentile_99, white, channels)
