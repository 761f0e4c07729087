"""Variants of one config, over seeds. These are the fields of comparison.json."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev, variance
from typing import Any

from vitpe.evaluation.intervals import t_p_value
from vitpe.sizes import Size, parse_size
from vitpe.utils.private_paths import public_name

FORMAT = 1


@dataclass
class Spread:
    """Top-1 in percent at one size by one method. `std` is the sample's, and None for one seed."""

    size: Size
    method: str
    top1: list[float]
    mean: float
    std: float | None


@dataclass
class Variant:
    """`changes` are the keys that it sets, and `seconds` has each seed's time in training."""

    name: str
    changes: dict[str, Any]
    parameters: int
    seconds: list[float]
    dataset: str
    split: str
    n: int
    rows: list[Spread]


@dataclass
class Comparison:
    seeds: list[int]
    hardware: list[str]
    variants: list[Variant]


def summarise(name: str, changes: dict[str, Any], runs: list[dict[str, Any]]) -> Variant:
    """From each seed's results.json."""
    scores = defaultdict(list)
    for run in runs:
        for row in run["rows"]:
            scores[parse_size(row["size"]), row["method"]].append(row["top1"])
    rows = [
        Spread(size, method, top1, fmean(top1), stdev(top1) if len(top1) > 1 else None)
        for (size, method), top1 in scores.items()
    ]
    first, seconds = runs[0], [run["training"]["seconds"] for run in runs]
    parameters = first["training"]["parameters"]
    # Results of format 1 may hold the whole path.
    dataset = public_name(first["dataset"])
    return Variant(name, changes, parameters, seconds, dataset, first["split"], first["native"]["n"], rows)


def welch_p_value(ours: list[float], theirs: list[float], images: int) -> float:
    """Return the two-sided p-value of Welch's t-test, for two variants' top-1 over seeds.

    Seeds can tie by chance, since a score moves in steps of one image. So no variance is taken to be below that step's.
    """
    if min(len(ours), len(theirs)) < 2:
        return 1.0
    floor = (100 / images) ** 2
    samples = [(max(variance(scores), floor) / len(scores), len(scores)) for scores in (ours, theirs)]
    squared_error = sum(part for part, _ in samples)
    freedom = squared_error**2 / sum(part**2 / (count - 1) for part, count in samples)
    t = (fmean(ours) - fmean(theirs)) / math.sqrt(squared_error)
    return t_p_value(t, freedom)
