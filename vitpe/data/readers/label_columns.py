"""Which of a table's columns hold the labels, chosen once for the whole table, and what their cells mean."""

import ast
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from vitpe.data.config import DataConfig
from vitpe.data.readers.image_finder import composed, whole_number
from vitpe.data.readers.table_files import LabelError
from vitpe.errors import first_few

_LABEL_HEADERS = ("label", "labels", "class", "class_id", "class_name", "category", "target", "predictionstring", "cls")
# Kaggle's ImageNet files follow the WordNet id with boxes.
_BOXES = re.compile(r"(n\d{8})(\s+\d.*)?")
_FRACTION = re.compile(r"-?\d+[.,]\d+")
_TICKS = {"1": True, "true": True, "0": False, "false": False}
# More rows than this, with a label of its own for each, are captions or ids.
_MOST_CLASSES_OF_ONE = 20
Columns = Mapping[str, Sequence[str]]


class Labels(NamedTuple):
    """Each row's labels, and the columns that they are from. `headed` is whether those were surely meant as labels."""

    rows: list[tuple[str, ...]]
    columns: list[str]
    several: bool
    headed: bool


def is_label_header(name: str) -> bool:
    return name.lower().removesuffix(" (again)") in _LABEL_HEADERS


def is_row_number_header(name: str) -> bool:
    """What pandas, R and pyarrow call the index that they save."""
    return bool(re.fullmatch(r"|index|x|unnamed: \d+(\.\d+)?|__index_level_\d__|column \d+ \(unnamed\)", name.lower()))


def counts_rows(cells: Sequence[str]) -> bool:
    return len(cells) > 2 and any(list(cells) == list(map(str, range(first, first + len(cells)))) for first in (0, 1))


def same_groups(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    """Whether two labellings differ only in what they call the classes."""
    return len(set(ours)) == len(set(theirs)) == len(set(zip(ours, theirs, strict=True)))


def find_column(wanted: str | int, names: Sequence[str], key: str, origin: object) -> str:
    """By its header, or by its place from 1."""
    found = [name for name in names if name == wanted] or [
        name for name in names if name.lower() == str(wanted).lower()
    ]
    if not found and str(wanted).isdecimal() and 1 <= int(wanted) <= len(names):
        found = [names[int(wanted) - 1]]
    if len(found) != 1:
        raise LabelError(f"data.{key} is '{wanted}', but the columns of {origin} are {first_few(names, 12)}.")
    return found[0]


def choose_labels(
    columns: Columns, names: Sequence[str], config: DataConfig, origin: object, folders: Sequence[str] | None = None
) -> Labels | None:
    """None if the table holds no labels. `names` are all its columns, and `folders` each row's class folder."""
    if config.label_file == "none":
        return None
    if config.label_column is None:
        chosen = _choose(columns, origin, folders)
    else:
        wanted = config.label_column if isinstance(config.label_column, list) else [config.label_column]
        # A table of test images need not have the column.
        chosen = [find_column(each, names, "label_column", origin) for each in wanted] if columns else []
        chosen = [name for name in chosen if name in columns]
    if not chosen:
        return None
    headed = config.label_column is not None or len(chosen) > 1 or is_label_header(chosen[0])
    if len(chosen) > 1:
        if unticked := [name for name in chosen if not _holds_ticks(columns[name])]:
            raise LabelError(f"In {origin}, a column for each class needs 0 or 1 in every row, unlike {unticked[0]}.")
        ticks = zip(*(columns[name] for name in chosen), strict=True)
        rows = [tuple(composed(name) for name, cell in zip(chosen, row, strict=True) if _ticked(cell)) for row in ticks]
        return Labels(rows, chosen, any(len(row) != 1 for row in rows), headed)
    meanings = {cell: _labels_in(cell, config.label_separator) for cell in set(columns[chosen[0]])}
    rows = [meanings[cell] for cell in columns[chosen[0]]]
    if not headed and any(_FRACTION.fullmatch(label) for labels in meanings.values() for label in labels):
        raise LabelError(
            f"In {origin}, {chosen[0]} holds fractions, which look like measurements. If they are the classes, add "
            f"--data.label_column '{chosen[0]}'. If the file holds no labels, add --data.label_file none."
        )
    if not headed and len(meanings) == len(rows) > _MOST_CLASSES_OF_ONE and not all(map(str.isdecimal, meanings)):
        return None
    return Labels(rows, chosen, config.label_separator is not None or any(len(row) > 1 for row in rows), headed)


def class_warnings(classes: Sequence[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            return [f"Warning: '{other}' and '{name}' are read as two classes. If they are one, spell them alike."]
    # Classes that are made of fewer words than there are classes may be lists of labels.
    for mark in "|;, ":
        if len({part.strip() for name in classes for part in name.split(mark)}) < len(classes):
            joined = next(name for name in classes if mark in name)
            return [f"Warning: '{joined}' is read as one class. If it is several, add --data.label_separator '{mark}'."]
    return []


def _choose(columns: Columns, origin: object, folders: Sequence[str] | None) -> list[str]:
    filled = [name for name, cells in columns.items() if any(cells) and not _is_saved_index(name, cells)]
    if any(map(is_label_header, columns)):
        headed = [name for name in filled if is_label_header(name)]
        fitting = headed[:1] if all(same_groups(columns[headed[0]], columns[name]) for name in headed) else headed
    else:
        fitting = [name for name in filled if not counts_rows(columns[name])] or filled
        if (
            len(fitting) > 1
            and not fitting[0].startswith("column ")
            and all(_holds_ticks(columns[name]) for name in fitting)
        ):
            return fitting
        # Tiny ImageNet's file has a box in the next four columns.
        if fitting and all(_BOXES.fullmatch(cell) for cell in columns[fitting[0]]):
            return fitting[:1]
    if len(fitting) > 1:
        if as_folders := [name for name in fitting if folders and same_groups(columns[name], folders)]:
            return as_folders[:1]
        raise LabelError(
            f"In {origin}, any of {first_few(fitting, 8)} could be the label. Head its column with 'label', or name it "
            "with --data.label_column. If the file holds no labels, add --data.label_file none."
        )
    return fitting


def _is_saved_index(name: str, cells: Sequence[str]) -> bool:
    return is_row_number_header(name) and len(set(cells)) == len(cells)


def _holds_ticks(cells: Sequence[str]) -> bool:
    return all(whole_number(cell).lower() in _TICKS for cell in set(cells))


def _ticked(cell: str) -> bool:
    return _TICKS[whole_number(cell).lower()]


def _labels_in(cell: str, separator: str | None) -> tuple[str, ...]:
    if boxed := _BOXES.fullmatch(cell):
        return (boxed[1],) if separator is None else tuple(dict.fromkeys(re.findall(r"n\d{8}", cell)))
    parts = cell.split(separator) if separator else [cell]
    if cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            parts = [str(part) for part in ast.literal_eval(cell)]
    return tuple(dict.fromkeys(composed(whole_number(part.strip())) for part in parts if part.strip()))
