"""95% confidence intervals for scores and for paired differences, and the statistics of significance tests.

Where the data has groups, such as patients, it is the groups that count as independent, and not the images.
"""

import math
from functools import cache
from statistics import NormalDist
from typing import Any

import mpmath
import numpy as np

from vitpe.evaluation.results import Difference

SIGNIFICANCE_LEVEL = 0.05
_Z95 = 1.959964
# From this many degrees of freedom, Student's t is taken as normal. Its series converges slowly there.
_NORMAL_DEGREES_OF_FREEDOM = 1_000

# A model's results on some images, in plain values that a checkpoint can hold, for pairing with another model's.
# The first entry is the metric: "top1" or "agrees" with a value for each image, or "map" with the overall value and
# then the jackknife's. A second entry, "groups", has each image's group if the data has any.
Outcome = dict[str, list[Any]]


def accuracy_interval(hits: np.ndarray, groups: np.ndarray | None) -> tuple[float, float]:
    """Return Wilson's interval for the accuracy in percent, for as many independent images as these are worth."""
    percent = 100 * float(hits.sum()) / len(hits)
    return wilson_interval(percent, len(hits) / design_effect(hits, groups))


def wilson_interval(percent: float, num_images: float) -> tuple[float, float]:
    """Return Wilson's score interval for a percentage of independent images."""
    share = percent / 100
    z_squared_over_n = _Z95**2 / num_images
    center = share + z_squared_over_n / 2
    half_width = _Z95 * math.sqrt(share * (1 - share) / num_images + z_squared_over_n / (4 * num_images))
    low = 100 * (center - half_width) / (1 + z_squared_over_n)
    high = 100 * (center + half_width) / (1 + z_squared_over_n)
    return max(low, 0.0), min(high, 100.0)


def design_effect(values: np.ndarray, groups: np.ndarray | None) -> float:
    """Return how many times larger the variance of the mean is than if the images were independent.

    The images of one patient tend to be right or wrong together. The estimate is padded with a group that is all above
    the mean and one that is all below, and includes the factor by which Student's t allows for few groups.
    """
    if groups is None:
        return 1.0
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if group_sizes.max() == 1:
        return 1.0
    residuals = values.astype(np.float64) - values.mean()
    # This is also the effect if all the images of a group are alike, and so its upper limit.
    typical_size = _typical_group_size(group_sizes)
    variance_by_group = np.square(np.bincount(group_indices, residuals)).sum() + 2 * typical_size**2
    variance_by_image = np.square(residuals).sum() + 2
    effect = float(np.clip(variance_by_group / variance_by_image, 1, typical_size))
    return effect * (_t95(max(len(group_sizes) - 1, 1)) / _Z95) ** 2


def compare_outcomes(outcome: Outcome, baseline: Outcome) -> Difference | None:
    """Return what `outcome` gains over `baseline`, or None if the two are not of the same metric and images."""
    metric = next(iter(outcome))
    if len(outcome[metric]) != len(baseline.get(metric, ())):
        return None
    values = np.array(outcome[metric])
    baseline_values = np.array(baseline[metric])
    if metric == "map":
        gains = values - baseline_values
        return jackknife(float(gains[0]), gains[1:])
    groups = np.array(outcome["groups"]) if "groups" in outcome else None
    return paired_difference(values, baseline_values, groups=groups)


def paired_difference(
    values: np.ndarray, baseline: np.ndarray, padded: bool = False, groups: np.ndarray | None = None
) -> Difference:
    """Return the mean gain of one model over another on the same images, in points, with its interval.

    Args:
        values: A score between 0 and 1 for each image, or a boolean hit.
        baseline: The other model's, for the same images.
        padded: Apply Bonett and Price's adjustment, which hits always get: one more image, or group, is won by each
            side, so that few never look certain.
        groups: The group of each image.
    """
    are_hits = values.dtype == bool
    padded = padded or are_hits
    gains = values.astype(np.float64) - baseline
    if groups is None:
        groups = np.arange(len(gains))
    _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
    num_groups = len(group_sizes)
    if num_groups == 1 and len(gains) > 1 and not padded:
        # One group says nothing about how groups vary.
        return Difference(float(100 * gains.mean()), -100.0, 100.0)

    group_gains = np.bincount(group_indices, gains)
    critical_value = _Z95 if group_sizes.max() == 1 else _t95(max(num_groups - 1, 1))
    if padded:
        typical_size = _typical_group_size(group_sizes)
        group_gains = np.append(group_gains, [typical_size, -typical_size])
        group_sizes = np.append(group_sizes, [typical_size, typical_size])
    center = group_gains.sum() / group_sizes.sum()
    half_width = critical_value * np.linalg.norm(group_gains - center * group_sizes) / group_sizes.sum()

    difference = Difference(_to_points(gains.mean()), _to_points(center - half_width), _to_points(center + half_width))
    if are_hits:
        difference.won = int((gains > 0).sum())
        difference.lost = int((gains < 0).sum())
    return difference


def jackknife(estimate: float, replicates: np.ndarray) -> Difference:
    """Return the interval of a figure that is not a mean over images, such as mean average precision.

    Args:
        estimate: The figure on all the images, in points.
        replicates: The figure with each block of the images left out.
    """
    degrees_of_freedom = len(replicates) - 1
    if degrees_of_freedom:
        half_width = _t95(degrees_of_freedom) * math.sqrt(degrees_of_freedom * replicates.var())
    else:
        half_width = 100.0
    return Difference(estimate, estimate - half_width, estimate + half_width)


def critical_z(num_comparisons: int = 1) -> float:
    """Return the z-score that is significant in a two-sided test, with Bonferroni's correction for that many tests."""
    return NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2 / max(num_comparisons, 1))


def z_score(difference: Difference, num_images: int, margin: float) -> float:
    """Return by how many standard errors a difference on `num_images` images is above `margin` points.

    For independent hits it is Tango's score statistic, which stays true where only a few images differ.
    """
    won = difference.won
    lost = difference.lost
    if won is None or lost is None or _is_widened_by_groups(difference, num_images):
        standard_error = max(difference.high - difference.points, difference.points - difference.low) / _Z95
        return (difference.points - margin) / max(standard_error, 1e-9)

    delta = margin / 100
    # The likeliest share of images lost, were the true difference at the margin, is the root of a quadratic.
    linear_term = (2 * num_images - won + lost) * delta - won - lost
    discriminant = linear_term**2 + 8 * num_images * lost * delta * (1 - delta)
    lost_share = (math.sqrt(max(discriminant, 0)) - linear_term) / (4 * num_images)
    variance = num_images * (2 * lost_share + delta * (1 - delta))
    return (won - lost - num_images * delta) / math.sqrt(max(variance, 1e-9))


def t_p_value(t: float, degrees_of_freedom: float) -> float:
    """Return the two-sided p-value of Student's t."""
    upper_limit = degrees_of_freedom / (degrees_of_freedom + t**2)
    return float(mpmath.betainc(degrees_of_freedom / 2, 0.5, 0, upper_limit, regularized=True))


@cache
def _t95(degrees_of_freedom: int) -> float:
    """Return the value that Student's t exceeds, in size, one time in twenty."""
    if degrees_of_freedom >= _NORMAL_DEGREES_OF_FREEDOM:
        return _Z95
    # The value falls from 12.7, at one degree of freedom, towards 1.96.
    bracket = (1.9, 13)
    return float(mpmath.findroot(lambda t: t_p_value(t, degrees_of_freedom) - 0.05, bracket, solver="ridder"))


def _is_widened_by_groups(difference: Difference, num_images: int) -> bool:
    """Return whether the interval is wider than that of as many independent images, won and lost."""
    won = difference.won or 0
    lost = difference.lost or 0
    independent_error = 100 * math.sqrt(won + lost + 2 - (won - lost) ** 2 / (num_images + 2)) / (num_images + 2)
    # The thousandth allows for rounding.
    return difference.high - difference.low > 1.001 * 2 * _Z95 * independent_error


def _typical_group_size(group_sizes: np.ndarray) -> float:
    """Return the size of the group that an image is in, averaged over the images."""
    return float(np.square(group_sizes).sum() / group_sizes.sum())


def _to_points(share: float) -> float:
    return float(100 * np.clip(share, -1, 1))
