"""Which of a table's columns hold the labels, chosen once for the whole table."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vitpe.data.config import DataConfig
from vitpe.data.readers.label_cells import BOXES, holds_ticks, labels_by_cell, ticked
from vitpe.data.readers.table_files import LabelError
from vitpe.errors import first_few

_LABEL_HEADERS = ("label", "labels", "class", "class_id", "class_name", "category", "target", "predictionstring", "cls")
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
    """Return the header of the column that a key names."""
    found = matching_columns(wanted, names)
    if len(found) != 1:
        raise LabelError(f"data.{key} is '{wanted}', but the columns of {origin} are {first_few(names, 12)}.")
    return found[0]


def matching_columns(wanted: str | int, names: Sequence[str]) -> list[str]:
    """Return the columns with that header, or else with that header in any case, or else at that place from 1."""
    found = [name for name in names if name == wanted]
    found = found or [name for name in names if name.lower() == str(wanted).lower()]
    if not found and str(wanted).isdecimal() and 1 <= int(wanted) <= len(names):
        return [names[int(wanted) - 1]]
    return found


def wanted_label_columns(config: DataConfig) -> list[str | int]:
    if isinstance(config.label_column, list):
        return config.label_column
    return [] if config.label_column is None else [config.label_column]


def with_examples(columns: Columns, names: Sequence[str]) -> str:
    """Return the columns' headers, each with its first few values."""
    return first_few([f"{name} ({first_few(list(dict.fromkeys(columns[name])), 2)})" for name in names], 8)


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
        chosen = _choose(columns, origin)
    else:
        wanted = (find_column(each, names, "label_column", origin) for each in wanted_label_columns(config))
        chosen = [name for name in wanted if name in columns]
    if not chosen:
        return None
    headed = config.label_column is not None or len(chosen) > 1 or is_label_header(chosen[0])
    if by_place := len(chosen) > 1:
        if unticked := [name for name in chosen if not holds_ticks(columns[name])]:
            odd = next(cell for cell in columns[unticked[0]] if not holds_ticks([cell]))
            raise LabelError(
                f"In {origin}, a column for each class needs 1, 0 or a blank in every row, and {unticked[0]} has "
                f"{odd}. Write that as 1 or 0, remove those rows, or name other columns with --data.label_column."
            )
        rows = [ticked(chosen, row) for row in zip(*(columns[name] for name in chosen), strict=True)]
    else:
        meanings, by_place = labels_by_cell(set(columns[chosen[0]]), config, f"{origin}, {chosen[0]}")
        rows = [meanings[cell] for cell in columns[chosen[0]]]
    if not headed and not _could_be_classes(chosen[0], rows, origin, folders):
        return None
    # A row with nothing written in it may be a test image's, and so does not show that an image can have no label.
    written = map(any, zip(*(columns[name] for name in chosen), strict=True))
    several = any(
        len(row) > 1 or (by_place and has_cells and not row) for row, has_cells in zip(rows, written, strict=True)
    )
    several = several or config.label_separator is not None
    several = (several or bool(training and training.several)) if config.multi_label is None else config.multi_label
    return Labels(rows, chosen, several, headed, {name for name in names if name not in chosen and _has_header(name)})


def _choose(columns: Columns, origin: object) -> list[str]:
    """Return the column of labels, or the columns of 0 and 1 for each class. Where two readings differ, stop."""
    filled = [name for name, cells in columns.items() if any(cells) and not _is_saved_index(name, cells)]
    others = [name for name in filled if not counts_rows(columns[name])] or filled
    one_for_each_class = len(others) > 1 and all(
        _has_header(name) and _holds_findings(columns[name]) for name in others
    )
    if any(map(is_label_header, columns)):
        readings = [name for name in filled if is_label_header(name)]
        # A class may be called "target".
        if readings and one_for_each_class and len(others) > 2 and _is_one_hot(columns, others):
            raise LabelError(
                f"In {origin}, the labels could be the 0 and 1 of {readings[0]}, or each of {first_few(others, 8)} "
                f"could be a class. Add --data.label_column with {readings[0]}, or with a list of the classes."
            )
        if all(same_groups(columns[readings[0]], columns[name]) for name in readings):
            return sorted(readings, key=lambda name: not name.lower().startswith("label"))[:1]
    elif one_for_each_class:
        return others
    elif others and all(BOXES.fullmatch(cell) for cell in columns[others[0]]):
        # Tiny ImageNet's file has a box in the next four columns.
        return others[:1]
    else:
        readings = others
    if len(readings) > 1:
        raise LabelError(
            f"In {origin}, any of {with_examples(columns, readings)} could be the label. Name one with "
            "--data.label_column. If the file holds no labels, add --data.label_file none."
        )
    return readings


def _is_saved_index(name: str, cells: Sequence[str]) -> bool:
    return is_row_number_header(name) and len(set(cells)) == len(cells)


def _holds_findings(cells: Sequence[str]) -> bool:
    """Return whether the cells are 0 and 1, apart from the -1 with which some data sets mark a doubt."""
    return holds_ticks([cell for cell in set(cells) if cell not in ("-1", "-1.0")])


def _is_one_hot(columns: Columns, names: list[str]) -> bool:
    if not all(holds_ticks(columns[name]) for name in names):
        return False
    return all(len(ticked(names, row)) == 1 for row in zip(*(columns[name] for name in names), strict=True))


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
