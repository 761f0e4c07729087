"""A sweep's advice in plain words: which size, by which method, whether to train, and the command to run next.

A claim is made only if it stands after allowing for every comparison in the sweep. So all of them together are wrong at
most one time in twenty, although the advice picks the best of many rows.
"""

import json
import math
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from vitpe.choices import ADAPT_MIN_IMAGES, PROBE_METHOD
from vitpe.data.config import PREPROCESSING_KEYS
from vitpe.evaluation.intervals import critical_z, z_score
from vitpe.evaluation.results import Difference, Row, SweepResults, has_native_cost, is_probe_sweep, list_sources
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_grid, format_size
from vitpe.utils.atomic import unused_folder
from vitpe.utils.run_folder import short_name
from vitpe.utils.settings import Settings, flatten

# Losing no more than this many points counts as holding the native score.
TOLERANCE = 2.0
# Beyond this many times the images, the estimate of how many would settle a verdict is mostly noise.
_MAX_IMAGES_MULTIPLE = 100
# With no such estimate, the suggested command scores this many times the images.
_DEFAULT_IMAGES_MULTIPLE = 10
# Data settings that `vitpe adapt` has no use for.
_SCORING_ONLY_KEYS = ("limit_val", "batch_size", "balance", "cache", "cache_side")

# Whether a row is within the tolerance of the native score.
Verdict = Literal["holds", "loses", "unclear"]
_VERDICTS_BEST_FIRST = ("holds", "unclear", "loses")


class Advice(NamedTuple):
    """What a sweep recommends.

    Attributes:
        lines: The headline, and then a line for each size and for each comparison of sources.
        verdict: The verdict on `row`.
        row: What the next step is about: the row to use if it holds, to settle if it is unclear, or else to train.
        images_needed: How many images would settle an unclear verdict, if any likely number would.
    """

    lines: list[str]
    verdict: Verdict
    row: Row
    images_needed: int | None = None


def recommend(results: SweepResults) -> Advice:
    """Pick the best method at each size, and then the cheapest size that holds the native score."""
    native = results.native
    test = SignificanceTest(results)
    name_source = len(list_sources(results)) > 1

    best_rows = []
    lines = []
    for size, rows in _candidates_by_size(results).items():
        best = _pick_best_row(rows, test)
        best_rows.append(best)
        if size != native.size or name_source:
            lines.append(_describe_best_row(best, rows[0], test, name_source))
    lines += _compare_sources(results, test)

    cheaper = [row for row in best_rows if row.gflops < native.gflops]
    holding = [row for row in cheaper if test.verdict(row) == "holds"]
    unclear = [row for row in cheaper if test.verdict(row) == "unclear"]
    native_score = f"{native.score:.1f}% {native.measure}"
    if holding:
        row = min(holding, key=lambda row: row.gflops)
        if is_probe_sweep(results):
            claim = f"Images can be as small as {format_size(row.size)}"
        else:
            claim = f"Run at {format_size(row.size)} with {_row_name(row, name_source)}"
        headline = (
            f"{claim}: within {TOLERANCE:g} points of the native {native_score} at {format_size(native.size)}, "
            f"for {row.gflops / native.gflops:.0%} of the compute."
        )
        return Advice([headline, *lines], "holds", row)

    headline = f"The native size, {format_size(native.size)}, scores {native_score}."
    if is_probe_sweep(results):
        headline = f"At {format_size(native.size)}, the probe scores {native_score}."
    if unclear:
        row = max(unclear, key=lambda row: row.score)
        headline += (
            f" {native.n:,} images are too few to tell whether {format_size(row.size)} "
            f"comes within {TOLERANCE:g} points."
        )
        return Advice([headline, *lines], "unclear", row, test.images_needed(row))
    if cheaper:
        cheaper_rows = "smaller size" if is_probe_sweep(results) else "cheaper row"
        headline += f" Every {cheaper_rows} loses more than {TOLERANCE:g} points."
        return Advice([headline, *lines], "loses", max(cheaper, key=lambda row: row.score))
    return Advice([headline, *lines], "holds", native)


class SignificanceTest:
    """A two-sided test of a sweep's differences, with Bonferroni's correction for the number of them."""

    def __init__(self, results: SweepResults) -> None:
        self.native = results.native
        num_comparisons = sum(bool(row.versus_reference) + bool(row.versus_baseline) for row in results.rows)
        self.critical_z = critical_z(num_comparisons)

    def sign(self, difference: Difference | None, margin: float = 0.0) -> int:
        """Return 1 if a difference is significantly above `margin` points, -1 if significantly below, and else 0."""
        if difference is None:
            return 0
        z = z_score(difference, self.native.n, margin)
        if z > self.critical_z:
            return 1
        if z < -self.critical_z:
            return -1
        return 0

    def verdict(self, row: Row) -> Verdict:
        """Return whether a row stays within the tolerance of the native score."""
        if row.versus_reference is None:
            return "holds" if row.source == self.native.source else "unclear"
        sign = self.sign(row.versus_reference, margin=-TOLERANCE)
        if sign > 0:
            return "holds"
        if sign < 0:
            return "loses"
        return "unclear"

    def images_needed(self, row: Row) -> int | None:
        """Estimate how many images would settle a row's verdict, if its difference stays as it is.

        Returns:
            The number, rounded up to two digits. None if the row is too near the tolerance for any likely number.
        """
        if row.versus_reference is None:
            return None
        z = abs(z_score(row.versus_reference, row.n, margin=-TOLERANCE))
        # A z-score grows with the square root of the number of images.
        if z * math.sqrt(_MAX_IMAGES_MULTIPLE) < self.critical_z:
            return None
        num_images = row.n * (self.critical_z / z) ** 2
        step = 10 ** max(int(math.log10(num_images)) - 1, 0)
        return math.ceil(num_images / step) * step


def _candidates_by_size(results: SweepResults) -> dict[Size, list[Row]]:
    """Return the rows that could be recommended at each size, smallest size first."""
    # Without labels, a source whose outputs mean other things cannot be compared with the first.
    comparable = [row for row in results.rows if row.source == results.native.source or row.versus_reference]
    candidates: dict[Size, list[Row]] = {}
    for row in sorted(comparable, key=lambda row: math.prod(row.size)):
        candidates.setdefault(row.size, []).append(row)
    for size, rows in candidates.items():
        # `patch` and `rescale` cost the native compute, so they are the answer only where nothing else was tried.
        candidates[size] = [row for row in rows if not has_native_cost(row)] or rows
    return candidates


def _pick_best_row(rows: list[Row], test: SignificanceTest) -> Row:
    """Pick among the rows with the best verdict. The first row, the baseline, wins unless it is clearly beaten."""
    best_verdict = min((test.verdict(row) for row in rows), key=_VERDICTS_BEST_FIRST.index)
    contenders = [row for row in rows if test.verdict(row) == best_verdict]
    above_baseline = [row for row in contenders if test.sign(row.versus_baseline) > 0]
    if above_baseline:
        return max(above_baseline, key=lambda row: row.score)
    if contenders[0] is rows[0]:
        return rows[0]
    return max(contenders, key=lambda row: row.score)


def _row_name(row: Row, name_source: bool) -> str:
    return f"{row.source} by {row.method}" if name_source else row.method


def _describe_best_row(best: Row, baseline: Row, test: SignificanceTest, name_source: bool) -> str:
    """Say which method to use at one size, and whether that size needs training."""
    choice = "a probe scores" if best.method == PROBE_METHOD else f"use {_row_name(best, name_source)}:"
    line = f"At {format_size(best.size)}, {choice} {best.score:.1f}% {test.native.measure}"
    if best.versus_baseline and test.sign(best.versus_baseline) > 0:
        line += f", {best.versus_baseline.points:.1f} points above {_row_name(baseline, name_source)}"
    if best.method == "auto" and best.settings:
        line += f" (export with {' '.join(_export_flags(best))})"
    return f"{line}. {_describe_verdict(best, test)}"


def _describe_verdict(row: Row, test: SignificanceTest) -> str:
    verdict = test.verdict(row)
    difference = row.versus_reference
    line = f"Against the native size, that is {difference} points"
    if row.method == PROBE_METHOD and verdict != "unclear":
        return f"{line}."
    if verdict == "holds":
        return "No training is needed."
    if verdict == "loses":
        return f"{line}; adapt or finetune can narrow the gap."

    too_few = f"{row.n:,} images are too few to tell whether it loses more than {TOLERANCE:g}"
    if difference and not difference.low <= -TOLERANCE <= difference.high:
        # The row's own interval seems to settle the question, and the line would seem to contradict it.
        too_few = f"Allowing for the number of rows compared, {too_few}"
    images_needed = test.images_needed(row)
    remedy = f"about {images_needed:,} would" if images_needed else "so near the line, more would hardly help"
    return f"{line}. {too_few}; {remedy}."


def _compare_sources(results: SweepResults, test: SignificanceTest) -> list[str]:
    """Say at which sizes each other source is better or worse than the first, by the first method at each size."""
    first_rows: dict[tuple[Size, str], Row] = {}
    for row in sorted(results.rows, key=has_native_cost):
        first_rows.setdefault((row.size, row.source), row)
    reference = results.native.source
    compared = [row for row in first_rows.values() if (row.size, reference) in first_rows and row.versus_baseline]

    lines = []
    for source in list_sources(results):
        if source == reference:
            continue
        for sign, relation in ((1, "is better than"), (-1, "is worse than"), (0, "cannot be told apart from")):
            rows = [row for row in compared if row.source == source and test.sign(row.versus_baseline) == sign]
            if not rows:
                continue
            differences = ", and at ".join(f"{format_size(row.size)}: {row.versus_baseline}" for row in rows)
            if sign == 0:
                # A row's own interval may leave out zero, and the line would seem to contradict it.
                differences += ", allowing for the number of rows compared"
            lines.append(f"{source} {relation} {reference} at {differences}.")
    return lines


@dataclass(frozen=True)
class CommandContext:
    """What a suggested command has to repeat, so that it opens the model and the data as the sweep did.

    Attributes:
        in_memory: The names of the models that no command can open. For those, a Python call is suggested.
        overrides: The user's `model` and `data` settings, and `native_size`.
        sources: The SOURCE behind each model's name, where the name leaves out its path.
        probe_source: The SOURCE that the probes of a sweep were fitted on. None for a model in memory.
        probe_overrides: The settings that the user gave to that fine-tune, nested by section.
    """

    in_memory: Collection[str] = ()
    overrides: Settings = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    probe_source: str | None = None
    probe_overrides: Settings = field(default_factory=dict)

    def format_command(self, command: str, name: str, flags: Sequence[str], omit: Collection[str]) -> str:
        """Return a shell command on one of the models, with the user's settings as flags.

        Args:
            command: The subcommand of `vitpe`.
            name: The model's name in the results.
            flags: The command's own flags.
            omit: Settings to leave out. Those of `data` are named without that prefix.
        """
        settings = {key: value for key, value in flatten(self.overrides) if key.removeprefix("data.") not in omit}
        return shlex.join(["vitpe", command, self.sources.get(name, name), *flags, *_as_flags(settings)])


def _as_flags(settings: Settings) -> list[str]:
    """Return the flags that give these dotted settings."""
    flags = []
    for key, value in settings.items():
        if value is not None:
            flags += [f"--{key}", value if isinstance(value, str) else json.dumps(value)]
    return flags


def _is_plain(value: Any) -> bool:
    """Return whether a setting can be typed as a flag, which a user's `Dataset` cannot."""
    return isinstance(value, str | int | float | list | tuple | None)


def suggest_next_step(
    advice: Advice,
    results: SweepResults,
    model: ViT,
    context: CommandContext,
    *,
    is_val_limited: bool,
    num_train_images: int,
) -> str:
    """Return the line that ends the advice: a command, or a Python call, that exports, trains or scores more images.

    Args:
        advice: The sweep's advice.
        results: The sweep.
        model: The model of the advice's row, at its native size.
        context: What a command has to repeat.
        is_val_limited: Whether `data.limit_val` left images unscored.
        num_train_images: How many images there are to learn from.
    """
    row = advice.row
    as_python = row.source in context.in_memory or results.native.source in context.in_memory
    as_python = as_python or not all(_is_plain(value) for _, value in flatten(context.overrides))
    num_images = advice.images_needed or _DEFAULT_IMAGES_MULTIPLE * results.images
    if is_probe_sweep(results):
        if advice.verdict == "holds" and row.size != model.size:
            step = _probe_step({"size": format_size(row.size)}, context, as_python)
        elif advice.verdict == "unclear" and is_val_limited:
            settings = {"size": format_size(model.size), "sweep.sizes": [format_size(row.size)]}
            step = _probe_step(settings | {"data.limit_val": num_images}, context, as_python)
        else:
            step = _export_step(results.native, model, context, as_python)
    elif advice.verdict == "holds":
        step = _export_step(row, model, context, as_python)
    elif advice.verdict == "loses":
        step = _training_step(row, model, num_train_images, context, as_python)
    elif is_val_limited:
        step = _evaluation_step(row, num_images, context, as_python)
    else:
        # Training is advised only after a clear loss. The native size is the one that is known to hold.
        step = _export_step(results.native, model, context, as_python)
    return f"Next: {step}"


def _probe_step(changes: Settings, context: CommandContext, as_python: bool) -> str:
    """Return the user's fine-tune again, with some dotted settings changed and without its folder and its sweep."""
    settings = {"tune": "probe"} | changes
    for key, value in flatten(context.probe_overrides):
        if value is not None and key.partition(".")[0] not in ("source", "out", "sweep"):
            settings.setdefault(key, value)
    if context.probe_source and not as_python and all(map(_is_plain, settings.values())):
        return shlex.join(["vitpe", "finetune", context.probe_source, *_as_flags(settings)])
    source = repr(context.probe_source) if context.probe_source else "model"
    entries = [f"{key!r}: {repr(value) if _is_plain(value) else '...'}" for key, value in settings.items()]
    return f"vitpe.finetune({source}, {{{', '.join(entries)}}})"


def _evaluation_step(row: Row, num_images: int, context: CommandContext, as_python: bool) -> str:
    if as_python:
        return f"evaluate again with limit_val={num_images}"
    flags = ["--sizes", format_size(row.size), "--methods", row.method, "--data.limit_val", str(num_images)]
    return context.format_command("eval", row.source, flags, omit=["limit_val"])


def _training_step(row: Row, model: ViT, num_train_images: int, context: CommandContext, as_python: bool) -> str:
    size = format_size(row.size)
    can_adapt = model.relative is None and num_train_images >= ADAPT_MIN_IMAGES and row.size != model.size
    if can_adapt:
        if as_python:
            return f"vitpe.adapt(model, data, size='{size}')"
        return context.format_command("adapt", row.source, ["--size", size], omit=_SCORING_ONLY_KEYS)
    if as_python:
        return f"vitpe.finetune(model, {{'size': '{size}'}})"
    return context.format_command("finetune", row.source, ["--size", size], omit=["native_size"])


def _export_step(row: Row, model: ViT, context: CommandContext, as_python: bool) -> str:
    # timm cannot hold a relative scheme.
    needs_onnx = model.relative is not None
    if as_python:
        arguments = ["model", "folder"]
        if needs_onnx:
            arguments.append("'onnx'")
        arguments += [f"{key}={value!r}" for key, value in _export_settings(row).items()]
        return f"vitpe.export({', '.join(arguments)})"

    flags = _export_flags(row)
    if needs_onnx:
        flags += ["--format", "onnx"]
    flags += ["--out", str(unused_folder(f"{short_name(row.source)}_{format_size(row.size)}"))]
    # Of the data settings, an export takes only the preprocessing.
    data_keys = {key.removeprefix("data.") for key, _ in flatten(context.overrides) if key.startswith("data.")}
    return context.format_command("export", row.source, flags, omit=data_keys - set(PREPROCESSING_KEYS))


def _export_settings(row: Row) -> dict[str, str | float]:
    """Return the arguments of `export` that give the model which this row scored."""
    if row.method != "auto" or not row.settings:
        return {"size": format_size(row.size), "method": row.method}
    # Spelled out, because without images export's own auto may choose otherwise.
    return {
        "size": format_size(row.size),
        "span": format_grid(row.settings["span"]),
        "temperature": row.settings["temperature"],
        "method": row.settings["method"],
    }


def _export_flags(row: Row) -> list[str]:
    flags = []
    for key, value in _export_settings(row).items():
        flags += [f"--{key}", str(value)]
    return flags
