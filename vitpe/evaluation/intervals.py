"""Confidence intervals for scores and for paired differences, and the evidence that a difference is real."""

import math
from functools import cache
from typing import Any

import mpmath
import numpy as np

from vitpe.evaluation.results import Difference

_Z95 = 1.959964
# What pairs one score with another on the same images, in plain values that a checkpoint can hold. The first entry is
# the measure's values. A second, "groups", has each image's group if the data has any.
Outcome = dict[str, list[Any]]


def wilson_interval(percent: float, count: float) -> tuple[float, float]:
    share, spread = percent / 100, _Z95**2 / count
    half = _Z95 * math.sqrt(share * (1 - share) / count + spread / (4 * count))
    centre = share + spread / 2
    return max(100 * (centre - half) / (1 + spread), 0.0), min(100 * (centre + half) / (1 + spread), 100.0)


def accuracy_interval(hits: np.ndarray, groups: np.ndarray | None) -> tuple[float, float]:
    """Return Wilson's interval, for as many independent images as these are worth."""
    percent = 100 * float(hits.sum()) / len(hits)
    return wilson_interval(percent, len(hits) / design_effect(hits, groups))


def design_effect(values: np.ndarray, groups: np.ndarray | None) -> float:
    """Return how many times larger the variance of the mean is than if the images were independent.

    The images of one patient tend to be right or wrong together. The estimate is padded with a group that is all above
    the mean and one that is all below, and includes the factor by which Student's t allows for few groups.
    """
    if groups is None:
        return 1.0
    _, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if sizes.max() == 1:
        return 1.0
    residuals = values.astype(np.float64) - values.mean()
    # This is also the effect if all the images of a group are alike.
    typical_size = _typical_size(sizes)
    by_group = np.square(np.bincount(numbers, residuals)).sum() + 2 * typical_size**2
    by_image = np.square(residuals).sum() + 2
    return float(np.clip(by_group / by_image, 1, typical_size)) * (_t95(max(len(sizes) - 1, 1)) / _Z95) ** 2


def paired_difference(
    values: np.ndarray, baseline: np.ndarray, padded: bool = False, groups: np.ndarray | None = None
) -> Difference:
    """From per-image scores between 0 and 1. With `groups`, it is those that count as independent.

    Hits, and scores that are `padded`, get Bonett and Price's adjustment: one more image, or group, won by each side,
    so that few never look certain.
    """
    gains = values.astype(np.float64) - baseline
    units = np.arange(len(gains)) if groups is None else groups
    _, numbers, sizes = np.unique(units, return_inverse=True, return_counts=True)
    sums = np.bincount(numbers, gains)
    quantile = _Z95 if sizes.max() == 1 else _t95(max(len(sizes) - 1, 1))
    is_padded = padded or values.dtype == bool
    if len(sizes) == 1 < len(gains) and not is_padded:
        return Difference(float(100 * gains.mean()), -100.0, 100.0)
    if is_padded:
        size = _typical_size(sizes)
        sums = np.append(sums, [size, -size])
        sizes = np.append(sizes, [size, size])
    centre = sums.sum() / sizes.sum()
    half = quantile * np.linalg.norm(sums - centre * sizes) / sizes.sum()
    points, low, high = (float(100 * np.clip(share, -1, 1)) for share in (gains.mean(), centre - half, centre + half))
    if values.dtype != bool:
        return Difference(points, low, high)
    return Difference(points, low, high, int((gains > 0).sum()), int((gains < 0).sum()))


def jackknife(whole: float, parts: np.ndarray) -> Difference:
    """A 95% interval for a figure that is no mean over images, from its values with each block of them left out."""
    freedom = len(parts) - 1
    half = _t95(freedom) * math.sqrt(freedom * parts.var()) if freedom else 100.0
    return Difference(whole, whole - half, whole + half)


def gain(outcome: Outcome, baseline: Outcome) -> Difference | None:
    """Return the paired difference, or None if the two are not of the same measure and images."""
    name = next(iter(outcome))
    if len(outcome[name]) != len(baseline.get(name, ())):
        return None
    ours, theirs = np.array(outcome[name]), np.array(baseline[name])
    if name == "map":
        return jackknife(float(ours[0] - theirs[0]), ours[1:] - theirs[1:])
    groups = np.array(outcome["groups"]) if "groups" in outcome else None
    return paired_difference(ours, theirs, groups=groups)


def evidence(difference: Difference, images: int, above: float) -> float:
    """By how many standard errors the difference is above that many points.

    For independent hits it is Tango's score statistic, which stays true where only a few images differ.
    """
    error = max(difference.high - difference.points, difference.points - difference.low) / _Z95
    if difference.won is None or difference.lost is None or _is_widened(difference, images):
        return (difference.points - above) / max(error, 1e-9)
    won, lost, margin = difference.won, difference.lost, above / 100
    # The likeliest share of images lost, were the true difference at the margin.
    linear = (2 * images - won + lost) * margin - won - lost
    losing = (math.sqrt(max(linear**2 + 8 * images * lost * margin * (1 - margin), 0)) - linear) / (4 * images)
    return (won - lost - images * margin) / math.sqrt(max(images * (2 * losing + margin * (1 - margin)), 1e-9))


def _is_widened(difference: Difference, images: int) -> bool:
    """Return whether groups made the interval wider than that of as many independent images, won and lost."""
    won = difference.won or 0
    lost = difference.lost or 0
    independent_error = 100 * math.sqrt(won + lost + 2 - (won - lost) ** 2 / (images + 2)) / (images + 2)
    return difference.high - difference.low > 1.001 * 2 * _Z95 * independent_error


def _typical_size(sizes: np.ndarray) -> float:
    """Return the size of the group that an image is in, averaged over the images."""
    return float(np.square(sizes).sum() / sizes.sum())


def t_p_value(t: float, freedom: float) -> float:
    """Return the two-sided p-value of Student's t."""
    return float(mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True))


@cache
def _t95(freedom: int) -> float:
    """Return the value that Student's t exceeds, in size, one time in twenty."""
    # Past a thousand degrees of freedom it is the normal value, and the series converges slowly.
    if freedom >= 1_000:
        return _Z95
    return float(mpmath.findroot(lambda t: t_p_value(t, freedom) - 0.05, (1.9, 13), solver="ridder"))
