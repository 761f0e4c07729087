"""Which of a table's columns hold the labels, chosen once for the whole table."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vitpe.data.config import DataConfig
from vitpe.data.readers.label_cells import BOXES, holds_ticks, labels_by_cell, ticked
from vitpe.data.readers.table_files import LabelError
from vitpe.errors import first_few

_LABEL_HEADERS = ("label", "labels", "class", "class_id", "class_name", "category", "target", "predictionstring", "cls")
_FLAG_HEADERS = ("is_valid", "is_val", "is_train", "is_test", "fold", "kfold")
_FRACTION = re.compile(r"-?\d+[.,]\d+")
# More rows than this, each with several words of its own, are captions.
_MOST_CLASSES_OF_ONE = 20
Columns = Mapping[str, Sequence[str]]


class Labels(NamedTuple):
    """Each row's labels, and the columns that they are from. `headed` is whether those were surely meant as labels."""

    rows: list[tuple[str, ...]]
    columns: list[str]
    several: bool
    headed: bool
    passed_over: set[str]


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
    columns: Columns,
    names: Sequence[str],
    config: DataConfig,
    origin: object,
    folders: Sequence[str] | None = None,
    training: Labels | None = None,
) -> Labels | None:
    """None if the table holds no labels.

    `names` are all its columns, `folders` each row's class folder, and `training` the choice for the training split.
    """
    # Test images often come with every column but the labels.
    columns = {name: cells for name, cells in columns.items() if not (training and name in training.passed_over)}
    if config.label_file == "none" or not columns:
        return None
    if config.label_column is None:
        chosen = _choose(columns, origin, folders)
    else:
        wanted = config.label_column if isinstance(config.label_column, list) else [config.label_column]
        chosen = [name for each in wanted if (name := find_column(each, names, "label_column", origin)) in columns]
    if not chosen:
        return None
    headed = config.label_column is not None or len(chosen) > 1 or is_label_header(chosen[0])
    if by_place := len(chosen) > 1:
        if unticked := [name for name in chosen if not holds_ticks(columns[name])]:
            raise LabelError(f"In {origin}, a column for each class needs 0 or 1 in every row, unlike {unticked[0]}.")
        rows = [ticked(chosen, row) for row in zip(*(columns[name] for name in chosen), strict=True)]
    else:
        meanings, by_place = labels_by_cell(set(columns[chosen[0]]), config)
        rows = [meanings[cell] for cell in columns[chosen[0]]]
    if not headed and not _could_be_classes(chosen[0], rows, origin, folders):
        return None
    several = any(len(row) > 1 or (by_place and not row) for row in rows) or config.label_separator is not None
    several = (several or bool(training and training.several)) if config.multi_label is None else config.multi_label
    return Labels(rows, chosen, several, headed, {name for name in names if name not in chosen and _has_header(name)})


def _choose(columns: Columns, origin: object, folders: Sequence[str] | None) -> list[str]:
    filled = [
        name
        for name, cells in columns.items()
        if any(cells)
        and name.lower() not in _FLAG_HEADERS
        and not (is_row_number_header(name) and len(set(cells)) == len(cells))
    ]
    plausible = [name for name in filled if not counts_rows(columns[name])] or filled
    one_for_each_class = len(plausible) > 1 and all(
        _has_header(name) and holds_ticks(columns[name]) for name in plausible
    )
    if not any(map(is_label_header, columns)):
        # Tiny ImageNet's file has a box in the next four columns.
        boxes = plausible and all(BOXES.fullmatch(cell) for cell in columns[plausible[0]])
        if one_for_each_class or boxes:
            return plausible if one_for_each_class else plausible[:1]
        fitting = plausible
    # A class may be called "target".
    elif (
        one_for_each_class
        and len(plausible) > 2
        and all(len(ticked(plausible, row)) == 1 for row in zip(*map(columns.__getitem__, plausible), strict=True))
    ):
        return plausible
    else:
        headed = [name for name in filled if is_label_header(name)]
        headed = [name for name in headed if name.lower().startswith("label")] or headed
        fitting = headed[:1] if all(same_groups(columns[headed[0]], columns[name]) for name in headed) else headed
    if len(fitting) > 1:
        if as_folders := [name for name in fitting if folders and same_groups(columns[name], folders)]:
            return as_folders[:1]
        raise LabelError(
            f"In {origin}, any of {first_few(fitting, 8)} could be the label. Head its column with 'label', or name it "
            "with --data.label_column. If the file holds no labels, add --data.label_file none."
        )
    return fitting


def _has_header(name: str) -> bool:
    return not re.match(r"column \d", name)


def _could_be_classes(name: str, rows: list[tuple[str, ...]], origin: object, folders: Sequence[str] | None) -> bool:
    """For a column that nothing marks as the labels. Captions and running numbers differ in every row."""
    labels = {label for row in set(rows) for label in row}
    if any(map(_FRACTION.fullmatch, labels)):
        raise LabelError(
            f"In {origin}, {name} holds fractions, which look like measurements. If they are the classes, add "
            f"--data.label_column '{name}'. If the file holds no labels, add --data.label_file none."
        )
    if len(set(rows)) < len(rows):
        return True
    return folders is None and (len(rows) <= _MOST_CLASSES_OF_ONE or not any(" " in label for label in labels))
