"""The plain values that training scripts store beside their weights, such as arguments and class names."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vitpe.preprocessing import Preprocessing

_MAX_DEPTH = 4


def stated_values(content: Any, *keys: str, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """Yield the value of each entry that has one of these keys, in a checkpoint or in its nested settings."""
    entries = vars(content) if isinstance(content, Namespace) else content
    if not isinstance(entries, dict) or depth == 0:
        return
    for key, value in entries.items():
        if key in keys and value is not None:
            yield value
        else:
            yield from stated_values(value, *keys, depth=depth - 1)


def stated_value(content: Any, *keys: str, depth: int = _MAX_DEPTH) -> Any:
    """Return the value that those entries agree on. None if there is none, or if they differ."""
    values = list(stated_values(content, *keys, depth=depth))
    return values[0] if len({repr(value) for value in values}) == 1 else None


def with_stated_normalization(preprocessing: Preprocessing, content: Any) -> Preprocessing:
    """Return the preprocessing with the mean and std that a checkpoint stores, if it has both for these channels."""
    mean = stated_value(content, "mean", "image_mean")
    std = stated_value(content, "std", "image_std")
    for values in (mean, std):
        if not isinstance(values, list | tuple) or len(values) != preprocessing.channels:
            return preprocessing
        if not all(isinstance(value, int | float) and 0 <= value <= 1 for value in values):
            return preprocessing
    return replace(preprocessing, mean=mean, std=std)
