"""Choose the columns that hold the labels, in a label file, a Hugging Face dataset or shards, and parse them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vitpe.data.config import DataConfig
from vitpe.data.readers.parsing import (
    LabelError,
    is_boolean_column,
    normalize_integer_column,
    normalize_unicode,
    parse_boolean,
)
from vitpe.errors import first_few

# The cells of each column, by header.
Columns = Mapping[str, Sequence[str]]

_LABEL_HEADERS = ("label", "labels", "class", "class_id", "class_name", "category", "target", "predictionstring", "cls")
_INDEX_HEADER = re.compile(r"|index|x|unnamed: \d+(\.\d+)?|__index_level_\d__|column \d+ \(unnamed\)")
_MADE_UP_HEADER = re.compile(r"column \d")
_FRACTION = re.compile(r"-?\d+[.,]\d+")
# Kaggle's ImageNet files follow the WordNet id with bounding boxes.
_WORDNET_ID_WITH_BOXES = re.compile(r"(n\d{8})(\s+\d.*)?")
# An item of a list as Python, JSON or NumPy prints it: in single quotes, in double quotes, or bare.
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")
_INTERVAL = re.compile(r"\[\s*(-?[\d.]+)\s*[,; ]\s*(-?[\d.]+|inf)\s*]")
# More rows than this, all different and with several words, are captions.
_MAX_SINGLE_IMAGE_CLASSES = 20


class LabelColumns(NamedTuple):
    """The columns that were chosen as the labels, and what they hold.

    Attributes:
        headers: One column of labels, or a column of 0 and 1 for each class.
        labels: Each row's class names.
        multi_label: Whether a row may have any number of labels.
        explicit: Whether the columns are surely meant as labels, and were not just the only ones left.
        other_headers: The headers of the columns that were not chosen.
    """

    headers: list[str]
    labels: list[tuple[str, ...]]
    multi_label: bool
    explicit: bool
    other_headers: set[str]


def choose_label_columns(
    columns: Columns,
    headers: Sequence[str],
    config: DataConfig,
    origin: Path | str,
    *,
    train_columns: LabelColumns | None = None,
    has_class_folders: bool = False,
) -> LabelColumns | None:
    """Choose the columns of labels and parse them. Return None if there are none.

    Args:
        columns: The columns to choose from, without those of images, splits, folds and groups.
        headers: The headers of all the file's columns, since a setting may give a column by its position.
        config: The `data` settings.
        origin: The file, for messages.
        train_columns: The choice for the training split, if this is another split.
        has_class_folders: Whether the labels could come from class folders instead.
    """
    if train_columns is not None:
        # Test images often come with every column of the training split but the labels.
        columns = {header: cells for header, cells in columns.items() if header not in train_columns.other_headers}
    if config.label_file == "none" or not columns:
        return None

    if config.label_column is None:
        chosen = _detect_label_columns(columns, origin)
    else:
        requested = [find_column(key, headers, "label_column", origin) for key in requested_label_columns(config)]
        chosen = [header for header in requested if header in columns]
    if not chosen:
        return None

    if len(chosen) > 1:
        labels = _parse_class_columns(columns, chosen, origin)
        is_multi_hot = True
    else:
        labels, is_multi_hot = _parse_label_column(columns[chosen[0]], config, f"{origin}, {chosen[0]}")
    explicit = config.label_column is not None or len(chosen) > 1 or is_label_header(chosen[0])
    if not explicit and not _could_be_classes(chosen[0], labels, origin, has_class_folders):
        return None

    multi_label = config.multi_label
    if multi_label is None:
        multi_label = (
            config.label_separator is not None
            or (train_columns is not None and train_columns.multi_label)
            or any(len(row_labels) > 1 for row_labels in labels)
            or (is_multi_hot and _has_all_zero_row(labels, [columns[header] for header in chosen]))
        )
    other_headers = {header for header in headers if header not in chosen and not _is_made_up_header(header)}
    return LabelColumns(chosen, labels, multi_label, explicit, other_headers)


def _detect_label_columns(columns: Columns, origin: Path | str) -> list[str]:
    """Return the header of the column of labels, or those of the columns of 0 and 1 for each class.

    Raises:
        LabelError: If two choices would give different labels.
    """
    filled = [header for header, cells in columns.items() if any(cells) and not _is_saved_index(header, cells)]
    candidates = [header for header in filled if not is_row_numbers(columns[header])] or filled
    is_column_per_class = len(candidates) > 1 and all(
        not _is_made_up_header(header) and _could_be_class_column(columns[header]) for header in candidates
    )

    if any(map(is_label_header, columns)):
        label_headers = [header for header in filled if is_label_header(header)]
        if not label_headers:
            return []
        first = label_headers[0]
        # A class may be called "target".
        if is_column_per_class and len(candidates) > 2 and _is_one_hot(columns, candidates):
            raise LabelError(
                f"In {origin}, the labels could be the 0 and 1 of {first}, or each of {first_few(candidates, 8)} "
                f"could be a class. Add --data.label_column with {first}, or with a list of the classes."
            )
        if not all(same_grouping(columns[first], columns[header]) for header in label_headers):
            raise _ambiguous_columns_error(columns, label_headers, origin)
        preferred = [header for header in label_headers if header.lower().startswith("label")]
        return preferred[:1] or [first]

    if is_column_per_class or len(candidates) <= 1:
        return candidates
    if all(_WORDNET_ID_WITH_BOXES.fullmatch(cell) for cell in columns[candidates[0]]):
        # Tiny ImageNet's file has a bounding box in the next four columns.
        return candidates[:1]
    raise _ambiguous_columns_error(columns, candidates, origin)


def _ambiguous_columns_error(columns: Columns, candidates: list[str], origin: Path | str) -> LabelError:
    return LabelError(
        f"In {origin}, any of {describe_columns(columns, candidates)} could be the label. Name one with "
        "--data.label_column. If the file holds no labels, add --data.label_file none."
    )


def _is_saved_index(header: str, cells: Sequence[str]) -> bool:
    return is_index_header(header) and len(set(cells)) == len(cells)


def _could_be_class_column(cells: Sequence[str]) -> bool:
    """Return whether the cells are 0 and 1, apart from the -1 with which some datasets mark an uncertain label."""
    return is_boolean_column(set(cells) - {"-1", "-1.0"})


def _is_one_hot(columns: Columns, headers: list[str]) -> bool:
    class_columns = [columns[header] for header in headers]
    if not all(map(is_boolean_column, class_columns)):
        return False
    return all(sum(map(parse_boolean, row)) == 1 for row in zip(*class_columns, strict=True))


def _has_all_zero_row(labels: list[tuple[str, ...]], class_columns: list[Sequence[str]]) -> bool:
    """Return whether a row states that its image has no label. A blank row does not: it may be a test image's."""
    rows = zip(*class_columns, strict=True)
    return any(not row_labels and any(cells) for row_labels, cells in zip(labels, rows, strict=True))


def _could_be_classes(header: str, labels: list[tuple[str, ...]], origin: Path | str, has_class_folders: bool) -> bool:
    """Return whether a column that nothing marks as the labels could hold them.

    Captions and running numbers differ in every row, whereas classes repeat.
    """
    names = {name for row_labels in set(labels) for name in row_labels}
    if any(map(_FRACTION.fullmatch, names)):
        raise LabelError(
            f"In {origin}, {header} holds fractions, which look like measurements. If they are the classes, add "
            f"--data.label_column '{header}'. If the file holds no labels, add --data.label_file none."
        )
    if len(set(labels)) < len(labels):
        return True
    if has_class_folders:
        return False
    return len(labels) <= _MAX_SINGLE_IMAGE_CLASSES or not any(" " in name for name in names)


# Parsing the chosen columns


def _parse_class_columns(columns: Columns, classes: list[str], origin: Path | str) -> list[tuple[str, ...]]:
    """Return each row's labels from a column of 0 and 1 for each class."""
    for name in classes:
        if not is_boolean_column(columns[name]):
            invalid = next(cell for cell in columns[name] if not is_boolean_column([cell]))
            raise LabelError(
                f"In {origin}, a column for each class needs 1, 0 or a blank in every row, and {name} has "
                f"{invalid}. Write that as 1 or 0, remove those rows, or name other columns with --data.label_column."
            )
    rows = zip(*(columns[name] for name in classes), strict=True)
    return [_decode_multi_hot(row, classes) for row in rows]


def _parse_label_column(cells: Sequence[str], config: DataConfig, origin: str) -> tuple[list[tuple[str, ...]], bool]:
    """Return each row's labels from one column, and whether its cells are multi-hot vectors such as [1, 0, 1]."""
    items_by_cell = {cell: _split_cell(cell, config) for cell in set(cells)}

    lengths = {len(items) for items in items_by_cell.values()}
    if len(lengths) == 1 and max(lengths) > 1 and all(map(is_boolean_column, items_by_cell.values())):
        classes = [str(index) for index in range(max(lengths))]
        labels_by_cell = {cell: _decode_multi_hot(items, classes) for cell, items in items_by_cell.items()}
        return [labels_by_cell[cell] for cell in cells], True

    filled = [cell for cell in items_by_cell if cell]
    if config.multi_label is None and filled and all(map(_INTERVAL.fullmatch, filled)):
        example = max(filled)
        raise LabelError(
            f"In {origin}, {example} could be one class, a range, or the two labels "
            f"{' and '.join(items_by_cell[example])}. Add --data.multi_label false for the first, or true for the "
            "second."
        )

    distinct_items = list({item for items in items_by_cell.values() for item in items})
    names = map(normalize_unicode, normalize_integer_column(distinct_items))
    name_by_item = dict(zip(distinct_items, names, strict=True))
    labels_by_cell = {
        cell: tuple(dict.fromkeys(name_by_item[item] for item in items)) for cell, items in items_by_cell.items()
    }
    return [labels_by_cell[cell] for cell in cells], False


def _split_cell(cell: str, config: DataConfig) -> list[str]:
    """Return the items in one cell of labels."""
    with_boxes = _WORDNET_ID_WITH_BOXES.fullmatch(cell)
    if with_boxes:
        if config.label_separator is None:
            return [with_boxes[1]]
        return re.findall(r"n\d{8}", cell)
    if cell.startswith("[") and cell.endswith("]") and config.multi_label is not False:
        # NumPy prints the float 1.0 as "1.".
        return [single or double or bare.removesuffix(".") for single, double, bare in _LIST_ITEM.findall(cell[1:-1])]
    items = cell.split(config.label_separator) if config.label_separator else [cell]
    return [item.strip() for item in items if item.strip()]


def _decode_multi_hot(cells: Sequence[str], classes: Sequence[str]) -> tuple[str, ...]:
    return tuple(normalize_unicode(name) for name, cell in zip(classes, cells, strict=True) if parse_boolean(cell))


# Looking up and describing columns


def find_column(key: str | int, headers: Sequence[str], setting: str, origin: Path | str) -> str:
    """Return the header of the one column that the user named.

    Args:
        key: A header, or a position from 1.
        headers: The headers of all the columns.
        setting: The `data` setting that `key` is the value of, for the message.
        origin: The file, for the message.
    """
    matches = matching_columns(key, headers)
    if len(matches) != 1:
        raise LabelError(f"data.{setting} is '{key}', but the columns of {origin} are {first_few(headers, 12)}.")
    return matches[0]


def matching_columns(key: str | int, headers: Sequence[str]) -> list[str]:
    """Return the headers that equal `key`, or else those that do in any case, or else the one at that position."""
    matches = [header for header in headers if header == key]
    if not matches:
        matches = [header for header in headers if header.lower() == str(key).lower()]
    if not matches and str(key).isdecimal() and 1 <= int(key) <= len(headers):
        matches = [headers[int(key) - 1]]
    return matches


def requested_label_columns(config: DataConfig) -> list[str | int]:
    """Return `data.label_column` as a list, which is empty if it is unset."""
    if isinstance(config.label_column, list):
        return config.label_column
    return [] if config.label_column is None else [config.label_column]


def describe_columns(columns: Columns, headers: Sequence[str]) -> str:
    """Return some columns' headers for a message, each with its first few values."""
    descriptions = []
    for header in headers:
        values = list(dict.fromkeys(columns[header]))
        descriptions.append(f"{header} ({first_few(values, 2)})")
    return first_few(descriptions, 8)


def is_label_header(header: str) -> bool:
    """Return whether a header, such as "label" or "class", marks its column as the labels."""
    return header.lower().removesuffix(" (again)") in _LABEL_HEADERS


def is_index_header(header: str) -> bool:
    """Return whether a header is what pandas, R or pyarrow call the index that they save."""
    return bool(_INDEX_HEADER.fullmatch(header.lower()))


def _is_made_up_header(header: str) -> bool:
    return bool(_MADE_UP_HEADER.match(header))


def is_row_numbers(cells: Sequence[str]) -> bool:
    """Return whether a column of three cells or more counts up from 0 or from 1."""
    if len(cells) < 3 or cells[0] not in ("0", "1"):
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, start=int(cells[0])))


def same_grouping(first: Sequence[object], second: Sequence[object]) -> bool:
    """Return whether two labellings of the same rows differ only in what they call the classes."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))
