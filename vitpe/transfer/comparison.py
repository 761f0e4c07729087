"""Variants of one config, over seeds. These are the fields of comparison.json."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from vitpe.sizes import Size, parse_size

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
    return Variant(name, changes, parameters, seconds, first["dataset"], first["split"], first["native"]["n"], rows)
