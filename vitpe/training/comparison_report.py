"""A comparison of variants, in the terminal and as files."""

import json
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from vitpe.errors import first_few
from vitpe.evaluation.recommend import RISK
from vitpe.evaluation.report.files import write_csv
from vitpe.evaluation.report.plots import label_sizes, legend_label, line_styles
from vitpe.report.page import Plot, add_legend, new_chart, scale_in_percent, write_page
from vitpe.sizes import Size, by_area, format_size
from vitpe.training.comparison import FORMAT, Comparison, Spread, Variant, welch_p_value
from vitpe.utils.atomic import atomic_dir, write_atomically
from vitpe.utils.console import format_duration, show

FILES = ("comparison.json", "comparison.csv", "report.html")


def write_comparison(comparison: Comparison, folder: Path, replace: bool) -> None:
    """`replace` is whether the folder holds the report of an earlier pass."""
    rows = [_csv_row(variant, row) for variant in comparison.variants for row in variant.rows]
    values = {"heading": _heading(comparison), "cells": _cells(comparison), "plots": [_plot(comparison)]}
    with atomic_dir(folder, FILES[0], replace) as stage:
        write_atomically(stage / FILES[0], json.dumps({"format": FORMAT} | asdict(comparison), indent=2) + "\n")
        write_csv(stage / FILES[1], rows)
        write_page(stage / FILES[2], "comparison", comparison=comparison, verdict=verdict(comparison), **values)


def print_comparison(comparison: Comparison) -> None:
    cells = _cells(comparison)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    show(f"\n{_heading(comparison)}\n")
    for name, *rest in cells:
        show(name.ljust(widths[0]) + "".join(cell.rjust(2 + wide) for cell, wide in zip(rest, widths[1:], strict=True)))
    show("\n".join(["", *verdict(comparison)]))


def verdict(comparison: Comparison) -> list[str]:
    """Say at each size which variant wins, if one does. All these claims together are wrong at most `RISK` of the time.

    A leader wins if a two-sided test sets it apart from each of the others, with the risk divided among the sizes.
    """
    lines = []
    series = _series(comparison)
    sizes = _sizes(comparison)
    for size in sizes:
        entries = [(name, variant, rows[size]) for name, variant, rows in series if size in rows]
        (name, leader, first), *rest = sorted(entries, key=lambda entry: -entry[2].mean)
        close = [
            other
            for other, variant, row in rest
            if _scored_on(variant) != _scored_on(leader)
            or welch_p_value(first.top1, row.top1, leader.n) > RISK / len(sizes)
        ]
        if not rest:
            line = f"{name} scores {first.mean:.1f}%."
        elif close:
            line = f"there is no winner: {name} ({first.mean:.1f}%) cannot be told apart from {first_few(close)}."
        else:
            line = f"{name} wins with {first.mean:.1f}%."
        lines.append(f"At {format_size(size)}, {line}")
    if len(series) > 1 and len(comparison.seeds) == 1:
        lines.append("One seed cannot tell a gain from chance. Add --seeds 0 1 2.")
    elif len(series) > 1:
        lines.append(f"By Welch's t-test over the seeds, on these images, with a {RISK:.0%} risk of any false winner.")
    return lines


def _scored_on(variant: Variant) -> str:
    return f"{variant.n:,} images of '{variant.split}' in {variant.dataset}"


def _heading(comparison: Comparison) -> str:
    scored = dict.fromkeys(map(_scored_on, comparison.variants))
    count = len(comparison.seeds)
    spread = f"mean +/- standard deviation of {count} seeds" if count > 1 else "one seed"
    warning = " The variants are scored on different images, so they do not compare directly." * (len(scored) > 1)
    return f"Top-1 accuracy (%) by size, {spread}, on {' or '.join(scored)}.{warning}"


def _sizes(comparison: Comparison) -> list[Size]:
    return by_area(row.size for variant in comparison.variants for row in variant.rows)


def _series(comparison: Comparison) -> list[tuple[str, Variant, dict[Size, Spread]]]:
    series = []
    for variant in comparison.variants:
        methods = dict.fromkeys(row.method for row in variant.rows)
        for method in methods:
            name = f"{variant.name}, {method}" if len(methods) > 1 else variant.name
            series.append((name, variant, {row.size: row for row in variant.rows if row.method == method}))
    return series


def _cells(comparison: Comparison) -> list[list[str]]:
    def score(row: Spread | None) -> str:
        return "-" if row is None else f"{row.mean:.1f}" + ("" if row.std is None else f" +/- {row.std:.1f}")

    sizes = _sizes(comparison)
    return [["variant", *map(format_size, sizes), "parameters", "training"]] + [
        [
            name,
            *(score(by.get(size)) for size in sizes),
            f"{variant.parameters:,}",
            format_duration(fmean(variant.seconds)),
        ]
        for name, variant, by in _series(comparison)
    ]


def _plot(comparison: Comparison) -> Plot:
    sizes, series = _sizes(comparison), _series(comparison)
    figure, axes = new_chart("Image size (pixels)", "Top-1 accuracy (%)", height=3.6 + 0.1 * len(series))
    for (name, _, by), style in zip(series, line_styles(), strict=False):
        places = [place for place, size in enumerate(sizes) if size in by]
        rows = [by[sizes[place]] for place in places]
        axes.plot(places, [row.mean for row in rows], label=legend_label(name), **style)
        lows, highs = ([extreme(row.top1) for row in rows] for extreme in (min, max))
        axes.fill_between(places, lows, highs, color=style["color"], alpha=0.15, linewidth=0)
    label_sizes(axes, sizes)
    scale_in_percent(axes)
    add_legend(figure)
    caption = "Each band runs from the worst seed to the best. With few seeds, bands can lie apart by chance."
    return Plot("Accuracy against size", figure, caption)


def _csv_row(variant: Variant, row: Spread) -> dict[str, Any]:
    return {
        "variant": variant.name,
        "size": format_size(row.size),
        "method": row.method,
        "seeds": len(row.top1),
        "top1_mean": row.mean,
        "top1_std": row.std,
        "top1_min": min(row.top1),
        "top1_max": max(row.top1),
        "n": variant.n,
        "split": variant.split,
        "parameters": variant.parameters,
        "training_seconds": fmean(variant.seconds),
    }
