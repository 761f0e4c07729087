"""A sweep's advice in plain words: which size, by which method, whether to train, and the command to run next.

`selection` chooses the rows, and this module words its choice.
"""

import json
import math
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vitpe.choices import ADAPT_MIN_IMAGES, PROBE_METHOD
from vitpe.data.config import PREPROCESSING_KEYS
from vitpe.evaluation.results import Row, SweepResults, has_native_cost, is_probe_sweep, list_sources
from vitpe.evaluation.selection import (
    TOLERANCE,
    SignificanceTest,
    Verdict,
    candidates_by_size,
    choose_rows,
    is_near_chance,
)
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_grid, format_size
from vitpe.utils.atomic import unused_folder
from vitpe.utils.run_folder import short_name
from vitpe.utils.settings import Settings, flatten

# With no estimate of how many images would settle a verdict, the suggested command scores this many times the images.
_DEFAULT_IMAGES_MULTIPLE = 10
# With this many labels, fine-tuning usually gains more than `adapt` for the same compute. See the benchmarks page.
_MIN_LABELS_FOR_FINETUNE = 1_000
_MIN_LABELS_PER_CLASS = 10
# What a pretrained model needs to win back a large loss. `finetune`'s defaults are for a gentler change.
RECOVERY_SETTINGS: Settings = {"optim.lr": 1e-4, "optim.layer_decay": 0.9, "augment.crop_scale": 0.8}
_RECOVERY_SAMPLES = 6_000
# Data settings that `vitpe adapt` has no use for.
_SCORING_ONLY_KEYS = ("limit_val", "batch_size", "balance", "cache", "cache_side")


class Advice(NamedTuple):
    """What a sweep recommends.

    Attributes:
        lines: The headline, and then a line for each size and for each comparison of sources.
        verdict: The verdict on `row`. It is unclear for a model that is near chance.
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

    best_rows = list(choose_rows(results).values())
    if is_near_chance(native, results.chance):
        return Advice(_describe_chance(results, best_rows, name_source), "unclear", native)

    candidates = candidates_by_size(results)
    lines = []
    for best in best_rows:
        if best.size != native.size or name_source:
            lines.append(_describe_best_row(best, candidates[best.size], test, name_source))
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


def _row_name(row: Row, name_source: bool) -> str:
    return f"{row.source} by {row.method}" if name_source else row.method


def _describe_chance(results: SweepResults, best_rows: list[Row], name_source: bool) -> list[str]:
    """Say that the native score is no standard for other sizes, and name any row that does clearly better."""
    native = results.native
    lines = [
        f"At {format_size(native.size)}, {native.source} scores {native.score:.1f}% {native.measure}, where guessing "
        f"scores {results.chance:.1f}%. That is too near chance for any advice on sizes."
    ]
    for row in best_rows:
        if not is_near_chance(row, results.chance):
            lines.append(f"At {format_size(row.size)}, {_row_name(row, name_source)} scores {row.score:.1f}%.")
    return lines


def _describe_best_row(best: Row, rows: list[Row], test: SignificanceTest, name_source: bool) -> str:
    """Say which of one size's rows to use, whether it needs training, and why a higher score is passed over."""
    baseline = rows[0]
    choice = "a probe scores" if best.method == PROBE_METHOD else f"use {_row_name(best, name_source)}:"
    line = f"At {format_size(best.size)}, {choice} {best.score:.1f}% {test.native.measure}"
    if best.versus_baseline and test.sign(best.versus_baseline) > 0:
        line += f", {best.versus_baseline.points:.1f} points above {_row_name(baseline, name_source)}"
    if best.method == "auto" and best.settings:
        line += f" (export with {' '.join(_export_flags(best))})"
    highest = max(rows, key=lambda row: row.score)
    if round(highest.score, 1) > round(best.score, 1):
        reason = "is less sure to hold" if test.sign(highest.versus_baseline) > 0 else "is not clearly better"
        line += f" ({_row_name(highest, name_source)}, at {highest.score:.1f}%, {reason})"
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
            differences = ", and at ".join(
                f"{format_size(row.size)} by {row.method}: {row.versus_baseline}" for row in rows
            )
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
        exported: The names of the models that another library loads as they were scored, with no export.
        probe_source: The SOURCE that the probes of a sweep were fitted on. None for a model in memory.
        probe_overrides: The settings that the user gave to that fine-tune, nested by section.
    """

    in_memory: Collection[str] = ()
    overrides: Settings = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    exported: Collection[str] = ()
    probe_source: str | None = None
    probe_overrides: Settings = field(default_factory=dict)

    def format_command(self, command: str, names: Sequence[str], flags: Sequence[str], omit: Collection[str]) -> str:
        """Return a shell command on some of the models, with the user's settings as flags.

        Args:
            command: The subcommand of `vitpe`.
            names: The models' names in the results.
            flags: The command's own flags.
            omit: Settings to leave out. Those of `data` are named without that prefix.
        """
        settings = {key: value for key, value in flatten(self.overrides) if key.removeprefix("data.") not in omit}
        sources = [self.sources.get(name, name) for name in dict.fromkeys(names)]
        return shlex.join(["vitpe", command, *sources, *flags, *_as_flags(settings)])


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
    models: Mapping[str, ViT],
    context: CommandContext,
    *,
    is_val_limited: bool,
    num_train_images: int,
    labels_per_class: Sequence[int],
) -> str:
    """Return the line that ends the advice: a command, or a Python call, that exports, trains or scores more images.

    Only a line that has one starts with "Next: ".

    Args:
        advice: The sweep's advice.
        results: The sweep.
        models: Its models by name, at their native sizes.
        context: What a command has to repeat.
        is_val_limited: Whether `data.limit_val` left images unscored.
        num_train_images: How many images there are to learn from.
        labels_per_class: The training images of each of the data's classes. It is empty without labels.
    """
    if is_near_chance(results.native, results.chance):
        return "Train the model further, or check that the labels and the preprocessing are those that it learned."

    # Training is advised only after a clear loss. Otherwise the native size is the one that is known to hold.
    is_probe = is_probe_sweep(results)
    row = advice.row
    verdict = advice.verdict
    if (verdict == "unclear" and not is_val_limited) or (verdict == "loses" and is_probe):
        row = results.native
        verdict = "holds"
    model = models[row.source]
    size = format_size(row.size)
    as_python = row.source in context.in_memory or results.native.source in context.in_memory
    as_python = as_python or not all(_is_plain(value) for _, value in flatten(context.overrides))
    num_images = advice.images_needed or _DEFAULT_IMAGES_MULTIPLE * results.images

    if verdict == "unclear" and is_probe:
        changes = {"size": format_size(model.size), "sweep.sizes": [size], "data.limit_val": num_images}
        step = _probe_step(changes, context, as_python)
    elif verdict == "unclear":
        step = _evaluation_step(row, results.native.source, num_images, context, as_python)
    elif verdict == "loses":
        step = _training_step(row, model, num_train_images, labels_per_class, context, as_python)
    elif row.method == PROBE_METHOD:
        step = _probe_step({"size": size}, context, as_python)
    elif row.size == model.size and row.source in context.exported:
        return f"Use {row.source} as it is, at size {size}."
    else:
        step = _export_step(row, model, context, as_python)
    return f"Next: {step}"


def _probe_step(changes: Settings, context: CommandContext, as_python: bool) -> str:
    """Return the user's fine-tune again, with some dotted settings changed and without its folder and its sweep."""
    settings = {"tune": "probe"} | changes
    for key, value in flatten(context.probe_overrides):
        if value is not None and key.partition(".")[0] not in ("source", "out", "sweep"):
            settings.setdefault(key, value)
    if context.probe_source and not as_python and all(map(_is_plain, settings.values())):
        return shlex.join(["vitpe", "finetune", context.probe_source, *_as_flags(settings)])
    return _finetune_call(repr(context.probe_source) if context.probe_source else "model", settings)


def _finetune_call(source: str, settings: Settings) -> str:
    """Return a Python call of `finetune`, with an ellipsis for each setting that cannot be typed."""
    entries = [f"{key!r}: {repr(value) if _is_plain(value) else '...'}" for key, value in settings.items()]
    return f"vitpe.finetune({source}, {{{', '.join(entries)}}})"


def _evaluation_step(row: Row, reference: str, num_images: int, context: CommandContext, as_python: bool) -> str:
    if as_python:
        return f"evaluate again with limit_val={num_images}"
    flags = ["--sizes", format_size(row.size), "--methods", row.method, "--data.limit_val", str(num_images)]
    return context.format_command("eval", [reference, row.source], flags, omit=["limit_val"])


def _training_step(
    row: Row, model: ViT, num_images: int, labels_per_class: Sequence[int], context: CommandContext, as_python: bool
) -> str:
    size = format_size(row.size)
    num_labels = sum(labels_per_class)
    # Fine-tuning forgets the classes that the data lacks.
    has_every_class = row.scored_by == "head" and sum(count > 0 for count in labels_per_class) >= len(model.classes)
    min_labels = max(_MIN_LABELS_FOR_FINETUNE, _MIN_LABELS_PER_CLASS * len(model.classes))
    has_enough_labels = has_every_class and num_labels >= min_labels
    can_adapt = model.relative is None and num_images >= ADAPT_MIN_IMAGES and row.size != model.size
    if can_adapt and not has_enough_labels:
        if as_python:
            return f"vitpe.adapt(model, data, size='{size}')"
        return context.format_command("adapt", [row.source], ["--size", size], omit=_SCORING_ONLY_KEYS)

    settings: Settings = {"size": size}
    recipe = model.provenance.recipe
    has_own_optimizer = recipe and (not recipe["source"] or recipe["optim"]["name"] != "adamw")
    if has_enough_labels and not has_own_optimizer:
        settings |= RECOVERY_SETTINGS | {"trainer.max_epochs": math.ceil(_RECOVERY_SAMPLES / num_labels)}
    if as_python:
        data_overrides = flatten({"data": context.overrides.get("data", {})})
        return _finetune_call("model", settings | {key: value for key, value in data_overrides if value is not None})
    return context.format_command("finetune", [row.source], _as_flags(settings), omit=["native_size"])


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
    return context.format_command("export", [row.source], flags, omit=data_keys - set(PREPROCESSING_KEYS))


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
