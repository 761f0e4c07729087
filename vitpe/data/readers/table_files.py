"""A table's cells as text, from a delimited file, JSON Lines or parquet. Also files that list classes."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from vitpe.data.images.decode import EXTENSIONS
from vitpe.data.readers.image_finder import ImageFinder
from vitpe.errors import UserError, first_line, import_extra

SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet")
# Each row, under the number of its line.
Rows = dict[int, list[str]]
_SAMPLE = 500
_NAME_THEN_REST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, EXTENSIONS))}))\s+(.*)", re.IGNORECASE)


class LabelError(UserError):
    """The images can be listed, but their labels cannot be read."""


def read_rows(path: Path, finder: ImageFinder) -> Rows:
    """The rows that hold anything, headers included. The separator is the one that sets most images' names apart."""
    if path.suffix.lower() == ".parquet":
        try:
            return _from_records(enumerate(import_extra("pyarrow.parquet", "datasets").read_table(path).to_pylist(), 1))
        except (OSError, ValueError) as error:
            raise LabelError(f"Cannot read {path}: {first_line(error)}") from error
    lines = _text(path).split("\n")
    if path.suffix.lower() == ".jsonl":
        return _from_records(_json_objects(path, lines))
    sample = [line for line in lines if line.strip()][:: len(lines) // _SAMPLE + 1]

    def images_set_apart(cut: Callable[[list[str]], Iterable[tuple[int, list[str]]]]) -> int:
        cells = (cell.strip() for line in sample for _, row in cut([line]) if len(row) > 1 for cell in row)
        return len({found[0] for cell in cells if (found := finder.find(cell)[0])})

    try:
        cut = max(
            [*(partial(_delimited, mark) for mark in "\t;,|"), *_AT_SPACES, partial(_delimited, " ")],
            key=images_set_apart,
        )
        rows = ((number, [cell.strip() for cell in row]) for number, row in cut(lines))
        return {number: row for number, row in rows if any(row)}
    except csv.Error as error:
        raise LabelError(f"Cannot read {path}: {error}. Look for a quotation mark that is not closed.") from error


def read_class_list(path: Path, known: Sequence[str]) -> list[str]:
    """One class per line. Words after a class's id, as in ImageNet's synset lists, are ignored."""
    names = set(known)
    lines = [line.strip(' \t",;') for line in _text(path).split("\n") if not line.startswith("#")]
    return [line if line in names else re.split(r'[\s,;"]', line)[0] for line in lines if line]


def _text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LabelError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise LabelError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise LabelError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    return text


def _delimited(mark: str, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=mark, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader)


def _cut_each(cut: Callable[[str], Sequence[str]], lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    return ((number, [cell.strip('"') for cell in cut(line.strip())]) for number, line in enumerate(lines, 1))


# Spaces may also stand within a name or a label, so a line is cut only once.
_AT_SPACES = [
    partial(
        _cut_each, lambda line: found.groups() if (found := _NAME_THEN_REST.fullmatch(line)) else line.split(None, 1)
    ),
    partial(_cut_each, lambda line: line.rsplit(None, 1)),
]


def _json_objects(path: Path, lines: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise LabelError(f"{path}, line {number}, is not a JSON object. Each line needs one.")
        yield number, record


def _from_records(records: Iterable[tuple[int, dict[str, Any]]]) -> Rows:
    filled = {number: record for number, record in records if record}
    header = list(dict.fromkeys(key for record in filled.values() for key in record))
    return {0: header} | {number: [as_cell(record.get(key)) for key in header] for number, record in filled.items()}


def as_cell(value: Any) -> str:
    """As pandas would write it into a CSV file."""
    return "" if value is None else str(value).strip()
