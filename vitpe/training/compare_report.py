"""The results of `vitpe compare`: each variant's statistics over seeds, the test for a winner, and the report.

The fields of the three dataclasses are the keys of comparison.json.
"""

import json
import math
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, stdev, variance
from typing import Any, NamedTuple

from rich.table import Table

from vitpe.errors import first_few
from vitpe.evaluation.intervals import SIGNIFICANCE_LEVEL, t_p_value
from vitpe.report.page import (
    Plot,
    add_legend,
    legend_label,
    line_styles,
    new_chart,
    set_percent_axis,
    set_size_ticks,
    write_page,
)
from vitpe.report.text import render_terminal_table, write_csv
from vitpe.sizes import Size, format_size, parse_size, sort_by_area
from vitpe.utils.atomic import atomic_dir, write_atomically
from vitpe.utils.console import format_duration, printable, show
from vitpe.utils.private_paths import public_name

# The version of comparison.json.
FORMAT = 1
JSON_FILE = "comparison.json"
CSV_FILE = "comparison.csv"
HTML_FILE = "report.html"
COMPARISON_FILES = (JSON_FILE, CSV_FILE, HTML_FILE)
# Wide enough that rich never cuts digits out of a number. A narrow terminal wraps the lines itself.
_MAX_TERMINAL_WIDTH = 10_000


@dataclass
class SeedScores:
    """A variant's top-1 accuracy over the seeds, in percent, at one size by one resizing method.

    Attributes:
        top1: Each seed's accuracy.
        std: The sample standard deviation, or None for one seed.
    """

    size: Size
    method: str
    top1: list[float]
    mean: float
    std: float | None


@dataclass
class VariantSummary:
    """The results of one variant of the config, over the seeds.

    Attributes:
        changes: The config keys that the variant sets, with their values.
        parameters: The number of parameters of its model.
        seconds: Each seed's training time.
        n: The number of images that it was scored on, from `split` of `dataset`.
        rows: Its scores at each size, by each method.
    """

    name: str
    changes: dict[str, Any]
    parameters: int
    seconds: list[float]
    dataset: str
    split: str
    n: int
    rows: list[SeedScores]


@dataclass
class Comparison:
    """The results of all variants, with the seeds and the hardware that they were trained with."""

    seeds: list[int]
    hardware: list[str]
    variants: list[VariantSummary]


class _Series(NamedTuple):
    """One variant's scores by one resizing method: a row of the report, and a line in its plot."""

    name: str
    variant: VariantSummary
    scores: dict[Size, SeedScores]


def summarize_variant(name: str, changes: dict[str, Any], runs: list[dict[str, Any]]) -> VariantSummary:
    """Compute a variant's mean and standard deviation over the seeds, at each size and by each method.

    Args:
        name: The variant's name.
        changes: The config keys that it sets, with their values.
        runs: The content of each seed's results.json.
    """
    top1_by_setting = defaultdict(list)
    for run in runs:
        for row in run["rows"]:
            top1_by_setting[parse_size(row["size"]), row["method"]].append(row["top1"])
    rows = []
    for (size, method), top1 in top1_by_setting.items():
        std = stdev(top1) if len(top1) > 1 else None
        rows.append(SeedScores(size, method, top1, mean=fmean(top1), std=std))

    first_run = runs[0]
    return VariantSummary(
        name=name,
        changes=changes,
        parameters=first_run["training"]["parameters"],
        seconds=[run["training"]["seconds"] for run in runs],
        # A results.json of format 1 may hold the dataset's whole path.
        dataset=public_name(first_run["dataset"]),
        split=first_run["split"],
        n=first_run["native"]["n"],
        rows=rows,
    )


def write_comparison(comparison: Comparison, folder: Path, replace: bool) -> None:
    """Write comparison.json, comparison.csv and report.html.

    Args:
        comparison: The results to write.
        folder: The study's folder.
        replace: Overwrite the files, because the folder holds the report of an earlier pass.
    """
    content = {"format": FORMAT, **asdict(comparison)}
    csv_rows = [_csv_row(variant, scores) for variant in comparison.variants for scores in variant.rows]
    plot = _plot_accuracy(comparison)
    with atomic_dir(folder, JSON_FILE, replace) as staging_dir:
        write_atomically(staging_dir / JSON_FILE, json.dumps(content, indent=2) + "\n")
        write_csv(staging_dir / CSV_FILE, csv_rows)
        write_page(
            staging_dir / HTML_FILE,
            "comparison",
            comparison=comparison,
            winners=describe_winners(comparison),
            heading=_heading(comparison),
            column_names=_column_names(comparison),
            rows=_format_rows(comparison),
            plots=[plot],
        )


def print_comparison(comparison: Comparison) -> None:
    """Print each variant's accuracy at each size, and which variant wins."""
    grid = Table(box=None, pad_edge=False)
    for index, name in enumerate(_column_names(comparison)):
        grid.add_column(name, justify="left" if index == 0 else "right")
    for row in _format_rows(comparison):
        grid.add_row(*map(printable, row))
    show(f"\n{_heading(comparison)}\n")
    show(render_terminal_table(grid, _MAX_TERMINAL_WIDTH))
    show("\n".join(describe_winners(comparison)))


def describe_winners(comparison: Comparison) -> list[str]:
    """Return a sentence for each size that says which variant wins, if one does, and one on how that was tested.

    The best variant wins if a two-sided test sets it apart from each of the others. The significance level is divided
    among the sizes, so the chance of any false winner is at most `SIGNIFICANCE_LEVEL`.
    """
    all_series = _split_into_series(comparison)
    sizes = _sizes(comparison)
    lines = [_describe_winner(all_series, size, significance_level=SIGNIFICANCE_LEVEL / len(sizes)) for size in sizes]
    if len(all_series) <= 1:
        return lines
    if len(comparison.seeds) == 1:
        lines.append("One seed cannot tell a gain from chance. Add --seeds 0 1 2.")
    else:
        lines.append(
            f"By Welch's t-test over the seeds, on these images, with a {SIGNIFICANCE_LEVEL:.0%} "
            f"risk of any false winner."
        )
    return lines


def welch_p_value(first: list[float], second: list[float], num_images: int) -> float:
    """Return the two-sided p-value of Welch's t-test between two variants, or 1 if either has only one seed.

    Accuracy changes in steps of one image, so seeds can tie by chance. Each variance is therefore taken to be at least
    the square of that step.

    Args:
        first: One variant's top-1 accuracy for each seed, in percent.
        second: The other variant's.
        num_images: The number of images that each accuracy was measured on.
    """
    if min(len(first), len(second)) < 2:
        return 1.0
    min_variance = (100 / num_images) ** 2
    # The variances of the two means, and of their difference.
    first_variance = max(variance(first), min_variance) / len(first)
    second_variance = max(variance(second), min_variance) / len(second)
    total_variance = first_variance + second_variance
    degrees_of_freedom = total_variance**2 / (
        first_variance**2 / (len(first) - 1) + second_variance**2 / (len(second) - 1)
    )
    t_statistic = (fmean(first) - fmean(second)) / math.sqrt(total_variance)
    return t_p_value(t_statistic, degrees_of_freedom)


def _describe_winner(all_series: list[_Series], size: Size, significance_level: float) -> str:
    """Say whether the best series at one size is significantly better than each of the others."""
    candidates = [series for series in all_series if size in series.scores]
    best, *others = sorted(candidates, key=lambda series: -series.scores[size].mean)
    best_scores = best.scores[size]
    if not others:
        return f"At {format_size(size)}, {best.name} scores {best_scores.mean:.1f}%."

    tied_names = []
    for other in others:
        same_images = _describe_images(other.variant) == _describe_images(best.variant)
        p_value = welch_p_value(best_scores.top1, other.scores[size].top1, best.variant.n)
        if not same_images or p_value > significance_level:
            tied_names.append(other.name)
    if tied_names:
        return (
            f"At {format_size(size)}, there is no winner: {best.name} ({best_scores.mean:.1f}%) cannot be told apart "
            f"from {first_few(tied_names)}."
        )
    return f"At {format_size(size)}, {best.name} wins with {best_scores.mean:.1f}%."


def _sizes(comparison: Comparison) -> list[Size]:
    """Return every size at which a variant was scored, smallest first."""
    return sort_by_area(scores.size for variant in comparison.variants for scores in variant.rows)


def _split_into_series(comparison: Comparison) -> list[_Series]:
    """Return one series for each variant and method. Its name gives the method only if the variant has several."""
    all_series = []
    for variant in comparison.variants:
        methods = dict.fromkeys(scores.method for scores in variant.rows)
        for method in methods:
            name = f"{variant.name}, {method}" if len(methods) > 1 else variant.name
            scores_by_size = {scores.size: scores for scores in variant.rows if scores.method == method}
            all_series.append(_Series(name, variant, scores_by_size))
    return all_series


def _describe_images(variant: VariantSummary) -> str:
    return f"{variant.n:,} images of '{variant.split}' in {variant.dataset}"


def _heading(comparison: Comparison) -> str:
    """Say what the report's numbers are, and which images they were measured on."""
    num_seeds = len(comparison.seeds)
    statistic = f"mean +/- standard deviation of {num_seeds} seeds" if num_seeds > 1 else "one seed"
    image_sets = dict.fromkeys(_describe_images(variant) for variant in comparison.variants)
    heading = f"Top-1 accuracy (%) by size, {statistic}, on {' or '.join(image_sets)}."
    if len(image_sets) > 1:
        heading += " The variants are scored on different images, so they do not compare directly."
    return heading


def _column_names(comparison: Comparison) -> list[str]:
    return ["variant", *map(format_size, _sizes(comparison)), "parameters", "training"]


def _format_rows(comparison: Comparison) -> list[list[str]]:
    """Return the cells under `_column_names` for each series, which the terminal and the HTML report share."""
    sizes = _sizes(comparison)
    rows = []
    for series in _split_into_series(comparison):
        accuracies = [_format_accuracy(series.scores.get(size)) for size in sizes]
        training_time = format_duration(fmean(series.variant.seconds))
        rows.append([series.name, *accuracies, f"{series.variant.parameters:,}", training_time])
    return rows


def _format_accuracy(scores: SeedScores | None) -> str:
    if scores is None:
        return "-"
    if scores.std is None:
        return f"{scores.mean:.1f}"
    return f"{scores.mean:.1f} +/- {scores.std:.1f}"


def _plot_accuracy(comparison: Comparison) -> Plot:
    """Plot each series' mean accuracy against size, in a band from its worst seed to its best."""
    sizes = _sizes(comparison)
    all_series = _split_into_series(comparison)
    # The legend is below the axes, and grows with the number of lines.
    height = 3.6 + 0.1 * len(all_series)
    figure, axes = new_chart("Image size (pixels)", "Top-1 accuracy (%)", height=height)
    for series, style in zip(all_series, line_styles(), strict=False):
        positions = [index for index, size in enumerate(sizes) if size in series.scores]
        points = [series.scores[sizes[index]] for index in positions]
        axes.plot(positions, [scores.mean for scores in points], label=legend_label(series.name), **style)
        worst = [min(scores.top1) for scores in points]
        best = [max(scores.top1) for scores in points]
        axes.fill_between(positions, worst, best, color=style["color"], alpha=0.15, linewidth=0)
    set_size_ticks(axes, sizes)
    set_percent_axis(axes)
    add_legend(figure)
    caption = "Each band runs from the worst seed to the best. With few seeds, bands can lie apart by chance."
    return Plot("Accuracy against size", figure, caption)


def _csv_row(variant: VariantSummary, scores: SeedScores) -> dict[str, Any]:
    return {
        "variant": variant.name,
        "size": format_size(scores.size),
        "method": scores.method,
        "seeds": len(scores.top1),
        "top1_mean": scores.mean,
        "top1_std": scores.std,
        "top1_min": min(scores.top1),
        "top1_max": max(scores.top1),
        "n": variant.n,
        "split": variant.split,
        "parameters": variant.parameters,
        "training_seconds": fmean(variant.seconds),
    }
