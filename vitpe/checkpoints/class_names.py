"""Name a loaded model's classes, as its checkpoint stores them or as `model.classes` gives them, or drop its head."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vitpe.checkpoints.source import Source, build_source
from vitpe.data.classes import is_unnamed, resolve_class_names
from vitpe.errors import UserError, first_few, first_line
from vitpe.models.config import Architecture
from vitpe.models.spec import ModelSpec

_SEPARATORS = ",;\t:"
_SPACED_LINE_PATTERNS = (r"(?P<index>\d+) +(?P<name>.+)", r"(?P<name>.+?) +(?P<index>\d+)")
_MAX_FILE_BYTES = 10_000_000


def apply_head_overrides(source: Source, architecture: Architecture) -> None:
    """Apply `model.classes` and `model.multi_label`, which come before what the files say of the head."""
    model = source.model
    if architecture.classes == []:
        source.head_problem = None
        _drop_head(source)
        return
    if architecture.classes is None and architecture.multi_label is None:
        return
    if not model.classes:
        if source.head_problem:  # That explains the missing head better than the error below.
            return
        raise UserError(f"{source.name} has no classifier, so leave out model.classes and model.multi_label.")

    if architecture.multi_label is not None:
        model.spec = replace(model.spec, multi_label=architecture.multi_label)
    if architecture.classes is not None:
        if isinstance(architecture.classes, str):
            names = _read_names_file(architecture.classes)
        else:
            names = tuple(str(name) for name in architecture.classes)
        _require_names_fit(names, model.spec, source.name)
        model.spec = with_class_names(model.spec, names)


def drop_regression_head(source: Source, config: Mapping[str, Any]) -> None:
    """Drop the head of a transformers model whose outputs are numbers, and not classes."""
    if config.get("problem_type") == "regression" and source.model.classes:
        _drop_head(source)
        source.head_problem = "Its problem_type is 'regression', and vitpe gives only classes and their probabilities."


def inherited_classes_notes(source: Source) -> list[str]:
    """Return a note if a retrained head has taken the class names of its base model's head, which is as large."""
    classes = source.model.classes
    if is_unnamed(classes):
        return []
    return [f"Assumed: its classes are its base model's, {first_few(classes)}. --model.classes names others."]


def names_fit_head(names: Sequence[str], spec: ModelSpec) -> bool:
    """Return whether there is one name for each output, or two names for a single logit."""
    num_outputs = len(spec.classes)
    return len(names) == num_outputs or (len(names) == 2 and num_outputs == 1)


def with_class_names(spec: ModelSpec, names: Sequence[str]) -> ModelSpec:
    """Return the spec with these names for its outputs. A single logit is the second of two classes, with label 1."""
    num_outputs = len(spec.classes)
    classes, descriptions = resolve_class_names(num_outputs, names[-num_outputs:])
    return replace(spec, classes=classes, descriptions=descriptions, class_order=None)


def names_in_order(value: Any) -> tuple[str, ...]:
    """Return the names in a list, or in a mapping to or from the indices 0 to n - 1. Anything else has none."""
    if isinstance(value, list | tuple):
        if all(isinstance(name, str | int) for name in value):
            return tuple(str(name) for name in value)
        return ()
    if not isinstance(value, Mapping) or any(isinstance(item, Tensor | Mapping | list) for item in value.values()):
        return ()

    as_stored = {str(key): str(item) for key, item in value.items()}
    inverted = {item: key for key, item in as_stored.items()}
    candidates = [as_stored, inverted]
    # Where the names are numbers too, the side that is stored as integers holds the indices.
    if all(isinstance(item, int) for item in value.values()):
        candidates.reverse()
    indices = [str(index) for index in range(len(value))]
    for name_by_index in candidates:
        if set(name_by_index) == set(indices):
            return tuple(name_by_index[index] for index in indices)
    return ()


def parse_class_names(text: str) -> tuple[str, ...]:
    """Return the class names in a text file: one on each line, each beside its index, or all on one line.

    Indices that do not run from 0 up give no names.
    """
    lines = [line.strip() for line in text.splitlines() if line.strip(f" {_SEPARATORS}")]
    for separator in _SEPARATORS:
        names = _parse_separated(lines, separator)
        if names is not None:
            return names
    for pattern in _SPACED_LINE_PATTERNS:
        matches = [re.fullmatch(pattern, line) for line in lines]
        names = names_in_order({match["index"]: match["name"] for match in matches if match})
        if len(set(names)) == len(lines):
            return names
    # One name on each line, perhaps quoted and followed by a comma.
    return tuple(re.sub(r'^"(.*)"$', r"\1", line.rstrip(",;")) for line in lines)


def _parse_separated(lines: list[str], separator: str) -> tuple[str, ...] | None:
    """Read one row of names, or a column of names beside one of indices. None if the lines are neither."""
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]
    if len(rows) == 1 and len(rows[0]) > 1 and separator != ":":
        return tuple(cell for cell in rows[0] if cell)

    # Skip a title and a header, which hold no index.
    while rows and not any(cell.isdecimal() for cell in rows[0]):
        del rows[0]
    if len(rows) < 2 or any(len(row) != 2 for row in rows):
        return None
    has_index_column = all(row[0].isdecimal() for row in rows) or all(row[1].isdecimal() for row in rows)
    if not has_index_column:
        return None
    names = names_in_order({row[0]: row[1] for row in rows})
    return names if len(names) == len(rows) else ()


def _read_names_file(filename: str) -> tuple[str, ...]:
    path = Path(filename).expanduser()
    if not path.is_file():
        raise UserError(
            f"model.classes is {filename}, which is no file. Give a file of names, or a list: '[cat, dog]'."
        )
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path} is past the limit of {_MAX_FILE_BYTES:,} bytes for a file of class names.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        names = names_in_order(json.loads(text)) if path.suffix.lower() == ".json" else parse_class_names(text)
    except (ValueError, RecursionError, csv.Error) as error:
        raise UserError(f"Cannot read {path} as class names in UTF-8: {first_line(error)}") from error
    if not names:
        raise UserError(f"{path} holds neither a list of names, nor names with the numbers from 0 up.")
    return names


def _require_names_fit(names: Sequence[str], spec: ModelSpec, origin: str) -> None:
    if not names_fit_head(names, spec):
        message = (
            f"model.classes has {len(names):,} names ({first_few(names)}), and the head of {origin} has "
            f"{len(spec.classes):,} outputs. Give one name for each, in the head's order."
        )
        if len(names) == len(spec.classes) + 1:
            message += " If the first line is a title, take it out."
        raise UserError(message)
    if len(set(names)) < len(names):
        # ImageNet repeats a few names, but its classes are known by their WordNet ids.
        _, imagenet_descriptions = resolve_class_names(len(names), names)
        if not imagenet_descriptions:
            duplicate = next(name for name in names if names.count(name) > 1)
            raise UserError(f"model.classes names '{duplicate}' twice. Give each output a name of its own.")


def _drop_head(source: Source) -> None:
    """Replace a source's model by one with no classifier, which gives features."""
    model = source.model
    if not model.classes:
        return
    spec = model.spec.with_new_head(())
    if model.provenance.data is None:
        spec = replace(spec, preprocessing=spec.preprocessing.with_default_decoding())
    headless = build_source(spec, model.state_dict(), source.name)
    headless.model.provenance = model.provenance
    source.model = headless.model
    source.dropped += headless.dropped
