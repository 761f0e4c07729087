"""The names of a head's outputs: as a checkpoint stores them, or as `model.classes` gives them."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from vitpe.checkpoints.assemble import assemble
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.stated import stated_values
from vitpe.data.class_map import is_unnamed
from vitpe.data.class_names import name_outputs
from vitpe.errors import UserError, first_few, first_line
from vitpe.models.config import Architecture
from vitpe.models.spec import ModelSpec

_INDEX_KEYS = ("class_to_idx", "idx_to_class", "class_to_index", "index_to_class", "label2id", "id2label", "class_map")
_LIST_KEYS = ("classes", "class_names", "classnames", "label_names", "CLASSES")
_SEPARATORS = ",;\t:"
_MAX_FILE_BYTES = 10_000_000


def name_from_checkpoint(source: Source, content: Any, path: Path) -> None:
    """Name the head by the classes that a checkpoint stores. A mapping to indices comes before a plain list."""
    spec = source.model.spec
    for keys in (_INDEX_KEYS, _LIST_KEYS):
        stored = {_in_order(value) for value in stated_values(content, *keys)}
        fitting = sorted(names for names in stored if names and _fits(names, spec))
        if len(fitting) > 1:
            raise UserError(
                f"{path} stores its classes in several ways: {'; '.join(map(first_few, fitting))}. "
                "Give those of its head, in order, with --model.classes."
            )
        if fitting:
            source.model.spec = _with_names(spec, fitting[0])
            source.notes.append(f"Its classes are those that it stores: {first_few(source.model.classes)}.")
            return


def base_classes_note(source: Source) -> list[str]:
    """Return a note if a head that was trained again has the names of its base model's, which is as large."""
    classes = source.model.classes
    if is_unnamed(classes):
        return []
    return [f"Assumed: its classes are its base model's, {first_few(classes)}. --model.classes names others."]


def describe_head(source: Source, architecture: Architecture) -> None:
    """Apply what the user says of the head, which comes before what the files say."""
    model = source.model
    if architecture.classes == []:
        source.head_problem = None
        drop_head(source)
        return
    if architecture.classes is None and architecture.multi_label is None:
        return
    if source.head_problem and not model.classes:
        return
    if not model.classes:
        raise UserError(f"{source.name} has no classifier, so leave out model.classes and model.multi_label.")
    if architecture.multi_label is not None:
        model.spec = replace(model.spec, multi_label=architecture.multi_label)
    if architecture.classes is not None:
        names = _given_names(architecture.classes)
        _require_names_fit(names, model.spec, source.name)
        model.spec = _with_names(model.spec, names)


def drop_head(source: Source) -> None:
    """Leave a classifier out, so that the model gives features."""
    model = source.model
    if model.classes:
        spec = model.spec.with_new_head(())
        if model.provenance.data is None:
            spec = replace(spec, preprocessing=spec.preprocessing.with_default_decoding())
        headless = assemble(spec, model.state_dict(), source.name)
        headless.model.provenance = model.provenance
        source.model = headless.model
        source.dropped += headless.dropped


def drop_regression_head(source: Source, config: Mapping[str, Any]) -> None:
    """Leave out the head of a transformers model whose outputs are numbers, and no classes."""
    if config.get("problem_type") == "regression" and source.model.classes:
        drop_head(source)
        source.head_problem = "Its problem_type is 'regression', and vitpe gives only classes and their probabilities."


def _fits(names: Sequence[str], spec: ModelSpec) -> bool:
    return len(names) == len(spec.classes) or (len(names), len(spec.classes)) == (2, 1)


def _with_names(spec: ModelSpec, names: Sequence[str]) -> ModelSpec:
    # Of two classes for one logit, it stands for the second, whose label is 1.
    classes, descriptions = name_outputs(len(spec.classes), names[-len(spec.classes) :])
    return replace(spec, classes=classes, descriptions=descriptions, class_order=None)


def _require_names_fit(names: Sequence[str], spec: ModelSpec, origin: str) -> None:
    if not _fits(names, spec):
        hint = " If the first line is a title, take it out." if len(names) == len(spec.classes) + 1 else ""
        raise UserError(
            f"model.classes has {len(names):,} names ({first_few(names)}), and the head of {origin} has "
            f"{len(spec.classes):,} outputs. Give one name for each, in the head's order.{hint}"
        )
    if len(set(names)) < len(names) and not name_outputs(len(names), names)[1]:
        twin = next(name for name in names if names.count(name) > 1)
        raise UserError(f"model.classes names '{twin}' twice. Give each output a name of its own.")


def _given_names(given: str | Sequence[str | int]) -> tuple[str, ...]:
    if not isinstance(given, str):
        return tuple(map(str, given))
    path = Path(given).expanduser()
    if not path.is_file():
        raise UserError(f"model.classes is {given}, which is no file. Give a file of names, or a list: '[cat, dog]'.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise UserError(f"{path} is past the limit of {_MAX_FILE_BYTES:,} bytes for a file of class names.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        names = _in_order(json.loads(text)) if path.suffix.lower() == ".json" else _parse_lines(text)
    except (ValueError, RecursionError, csv.Error) as error:
        raise UserError(f"Cannot read {path} as class names in UTF-8: {first_line(error)}") from error
    if not names:
        raise UserError(f"{path} holds neither a list of names, nor names with the numbers from 0 up.")
    return names


def _parse_lines(text: str) -> tuple[str, ...]:
    """Read a name on each line, a table of names and their indices, or names on one line."""
    lines = [line.strip() for line in text.splitlines() if line.strip(f" {_SEPARATORS}")]
    for separator in _SEPARATORS:
        rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=separator)]
        if len(rows) == 1 and len(rows[0]) > 1 and separator != ":":
            return tuple(cell for cell in rows[0] if cell)
        # A title and a header hold no index.
        while rows and not any(cell.isdecimal() for cell in rows[0]):
            del rows[0]
        if len(rows) < 2 or any(len(row) != 2 for row in rows):
            continue
        if any(all(row[column].isdecimal() for row in rows) for column in (0, 1)):
            names = _in_order({row[0]: row[1] for row in rows})
            return names if len(names) == len(rows) else ()
    for pattern in (r"(?P<index>\d+) +(?P<name>.+)", r"(?P<name>.+?) +(?P<index>\d+)"):
        matches = [found for line in lines if (found := re.fullmatch(pattern, line))]
        names = _in_order({found["index"]: found["name"] for found in matches})
        if len(set(names)) == len(lines):
            return names
    return tuple(re.sub(r'^"(.*)"$', r"\1", line.rstrip(",;")) for line in lines)


def _in_order(value: Any) -> tuple[str, ...]:
    """Return the names of a list, or of a mapping to or from the indices 0 to n - 1. Anything else has none."""
    if isinstance(value, list | tuple):
        return tuple(map(str, value)) if all(isinstance(name, str | int) for name in value) else ()
    if not isinstance(value, Mapping) or any(isinstance(item, Tensor | Mapping | list) for item in value.values()):
        return ()
    indices = [str(index) for index in range(len(value))]
    to_name = {str(key): str(name) for key, name in value.items()}
    from_name = {name: key for key, name in to_name.items()}
    # Where the names are numbers too, the side that is stored as numbers holds the indices.
    readings = [from_name, to_name] if all(isinstance(item, int) for item in value.values()) else [to_name, from_name]
    for by_index in readings:
        if set(by_index) == set(indices):
            return tuple(by_index[index] for index in indices)
    return ()
