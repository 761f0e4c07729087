"""Cut a label file into cells of text, and interpret single cells as images, numbers, flags or class names."""

import csv
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vitpe.data.decode import IMAGE_EXTENSIONS
from vitpe.errors import UserError, first_line, import_extra

LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".parquet")
# The cells of each row, by line number from 1. The keys of a JSON Lines or parquet file are a header at line 0.
Rows = dict[int, list[str]]
_LineParser = Callable[[list[str]], Iterator[tuple[int, list[str]]]]

_MAX_SAMPLE_LINES = 500
_FILE_NAME_THEN_REST = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_EXTENSIONS))}))\s+(.*)", re.IGNORECASE)
_INTEGER_AS_FLOAT = re.compile(r"\d{1,15}[.,]0+|\d([.,]\d+)?[eE]\+0\d")
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
_MISSING_VALUES = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "-1", "-1.0")
_AS_WRITTEN_HINT = "add --data.labels_as_written true"


class LabelError(UserError):
    """An error in the labels of images that could otherwise be listed."""


def read_rows(path: Path, finder: "ImageFinder") -> Rows:
    """Return the rows of a label file that are not blank, headers included. `finder` helps to detect the separator."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet_rows(path)
    lines = _read_text(path).split("\n")
    if suffix == ".jsonl":
        return _records_to_rows(_parse_json_lines(lines, path))

    rows = {}
    try:
        parse = _choose_line_parser(lines, finder)
        for line_number, row in parse(lines):
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows[line_number] = cells
    except csv.Error as error:
        raise LabelError(f"Cannot read {path}: {error}. Look for a quotation mark that is not closed.") from error
    return rows


def read_class_list(path: Path, classes: Sequence[str]) -> list[str]:
    """Read a file with one class on each line.

    A line that is not one of `classes` is cut after its first word, since ImageNet's synset lists follow each id with
    a description.
    """
    known = set(classes)
    lines = [line.strip(' \t",;') for line in _read_text(path).split("\n") if not line.startswith("#")]
    return [line if line in known else re.split(r'[\s,;"]', line)[0] for line in lines if line]


def _read_text(path: Path) -> str:
    not_utf8 = f"{path} is not UTF-8 text. Save it again as UTF-8."
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LabelError(not_utf8) from error
    except OSError as error:
        raise LabelError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise LabelError(not_utf8)
    return text


def _choose_line_parser(lines: list[str], finder: "ImageFinder") -> _LineParser:
    """Return the first parser that puts the most images' names in cells of their own, on a sample of the lines."""
    stride = len(lines) // _MAX_SAMPLE_LINES + 1
    sample = [line for line in lines if line.strip()][::stride]

    def count_images(parse: _LineParser) -> int:
        # Lines are parsed singly, so that an open quotation mark does not swallow the next one.
        rows = (row for line in sample for _, row in parse([line]) if len(row) > 1)
        matches = (finder.find(cell.strip()) for row in rows for cell in row)
        return len({images[0] for images in matches if images})

    parsers: list[_LineParser] = [partial(_parse_delimited, delimiter) for delimiter in "\t;,|"]
    # A file name or a label may contain spaces too, so cutting each line once is tried before cutting at every space.
    parsers.append(partial(_parse_two_cells, _cut_after_file_name))
    parsers.append(partial(_parse_two_cells, _cut_at_last_space))
    parsers.append(partial(_parse_delimited, " "))
    return max(parsers, key=count_images)


def _parse_delimited(delimiter: str, lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        yield reader.line_num, row


def _parse_two_cells(cut: Callable[[str], Sequence[str]], lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    for line_number, line in enumerate(lines, start=1):
        yield line_number, [cell.strip('"') for cell in cut(line.strip())]


def _cut_after_file_name(line: str) -> Sequence[str]:
    """Cut a line at the space after an image's extension, or else at its first space."""
    match = _FILE_NAME_THEN_REST.fullmatch(line)
    return match.groups() if match else line.split(maxsplit=1)


def _cut_at_last_space(line: str) -> Sequence[str]:
    return line.rsplit(maxsplit=1)


def _read_parquet_rows(path: Path) -> Rows:
    try:
        parquet = import_extra("pyarrow.parquet", "datasets")
        return _records_to_rows(parquet.read_table(path).to_pylist())
    except (OSError, ValueError) as error:
        raise LabelError(f"Cannot read {path}: {first_line(error)}") from error


def _parse_json_lines(lines: list[str], path: Path) -> Iterator[dict[str, Any]]:
    """Yield the object on each line, or an empty one for a blank line."""
    for line_number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise LabelError(f"{path}, line {line_number}, is not a JSON object. Each line needs one.")
        yield record


def _records_to_rows(records: Iterable[dict[str, Any]]) -> Rows:
    record_by_line = {line_number: record for line_number, record in enumerate(records, start=1) if record}
    header = list(dict.fromkeys(key for record in record_by_line.values() for key in record))
    rows = {0: header}
    for line_number, record in record_by_line.items():
        rows[line_number] = [to_cell(record.get(key)) for key in header]
    return rows


def to_cell(value: Any) -> str:
    """Return a value as the text that pandas would write for it in a CSV file."""
    return "" if value is None else str(value).strip()


# Cells that name images


class ImageFinder:
    """An index that finds the image that a cell names.

    A cell may hold a path, a file name, or that name without its extension and its leading zeros.

    Args:
        paths: The images' paths, with forward slashes. An image is identified by its index here.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def find(self, cell: str) -> list[int]:
        """Return the images that match a cell best: none, one, or several if it is ambiguous."""
        return self.match(cell)[0]

    def match(self, cell: str) -> tuple[list[int], bool]:
        """Return the images that match a cell best, and whether its folder agrees with theirs or it has none."""
        *folders, name = normalize_unicode(cell).replace("\\", "/").split("/")
        folders = [folder for folder in folders if folder not in ("", ".")]
        has_extension = has_image_extension(name)
        stem = name.rpartition(".")[0] if has_extension else name

        in_same_folder = self._index.get(f"{folders[-1]}/{stem}") if folders else None
        images = in_same_folder or self._index.get(stem) or self._index.get(f"#{normalize_integer(stem)}") or []
        if has_extension:
            extension = name[len(stem) :].lower()
            images = [image for image in images if self.paths[image].lower().endswith(extension)]
        if len(images) > 1 and in_same_folder:
            num_shared = {image: _count_shared_folders(folders, self.paths[image]) for image in images}
            max_shared = max(num_shared.values())
            images = [image for image in images if num_shared[image] == max_shared]
        return images, bool(in_same_folder or not folders)

    @cached_property
    def _index(self) -> dict[str, list[int]]:
        """The images by each key that may name them. For cats/007.png those are "007", "cats/007" and "#7"."""
        index = defaultdict(list)
        for image, path in enumerate(self.paths):
            *folders, name = normalize_unicode(path).rsplit("/", 2)
            stem = name.rpartition(".")[0]
            index[stem].append(image)
            if folders:
                index[f"{folders[-1]}/{stem}"].append(image)
            if stem.isdecimal():
                index[f"#{stem.lstrip('0') or '0'}"].append(image)
        return dict(index)


def _count_shared_folders(folders: list[str], path: str) -> int:
    """Count how many of `folders` match those of `path`, from the innermost outwards."""
    path_folders = normalize_unicode(path).split("/")[:-1]
    count = 0
    for folder, path_folder in zip(reversed(folders), reversed(path_folders), strict=False):
        if folder != path_folder:
            break
        count += 1
    return count


def has_image_extension(cell: str) -> bool:
    """Return whether a cell ends in the extension of an image file, in any case."""
    return cell.lower().endswith(IMAGE_EXTENSIONS)


# Cells that hold numbers, flags and class names


def normalize_unicode(text: str) -> str:
    """Return text in NFC form, since macOS and Linux spell an accented letter with different code points."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def normalize_integer(cell: str) -> str:
    """Return "7" for "7.0" or "7.000e+00", as pandas and NumPy write it. Return any other cell unchanged."""
    if _INTEGER_AS_FLOAT.fullmatch(cell):
        number = float(cell.replace(",", "."))
        if number.is_integer():
            return str(int(number))
    return cell


def normalize_integer_column(cells: Collection[str]) -> list[str]:
    """Apply `normalize_integer` to a column, but only if a library wrote every filled cell in that form."""
    normalized = {cell: normalize_integer(cell) for cell in set(cells)}
    if all(integer != cell for cell, integer in normalized.items() if cell):
        return [normalized[cell] for cell in cells]
    return list(cells)


def is_boolean_column(cells: Iterable[str]) -> bool:
    """Return whether every cell is a yes or a no. A blank is a no."""
    return all(normalize_integer(cell).lower() in _BOOLEANS for cell in set(cells))


def parse_boolean(cell: str) -> bool:
    """Return the value of a cell that `is_boolean_column` accepts."""
    return _BOOLEANS[normalize_integer(cell).lower()]


def require_unambiguous_classes(classes: Sequence[str], origin: Path | str, multi_label: bool) -> None:
    """Raise a `LabelError` for a name that may be a missing value, a second spelling of a class, or several labels.

    Args:
        classes: The distinct labels.
        origin: The file that they are from, for messages.
        multi_label: Whether cells that hold several labels have been taken apart already.
    """
    for name in classes:
        if name in _MISSING_VALUES:
            raise LabelError(
                f"In {origin}, '{name}' could be a class, or mean that an image has no label. "
                f"If it is a class, {_AS_WRITTEN_HINT}. Otherwise remove those images."
            )

    first_spellings: dict[str, str] = {}
    for name in classes:
        first_spelling = first_spellings.setdefault(_canonical_spelling(name), name)
        if first_spelling != name:
            raise LabelError(
                f"In {origin}, '{first_spelling}' and '{name}' could be one class or two. "
                f"If they are two, {_AS_WRITTEN_HINT}. Otherwise spell them alike."
            )

    if multi_label:
        return
    for separator in "|;, ":
        joined = [name for name in classes if separator in name]
        # Commas and spaces occur in ordinary names too, but those seldom have fewer words than there are classes.
        words = {word.strip() for name in classes for word in name.split(separator)}
        if joined and (separator in "|;" or len(words) < len(classes)):
            raise LabelError(
                f"In {origin}, '{joined[0]}' could be one class, or the labels {joined[0].split(separator)}. "
                f"If it is one, {_AS_WRITTEN_HINT}. Otherwise add --data.label_separator '{separator}'."
            )


def _canonical_spelling(name: str) -> str:
    """Return a name without its case, its final full stop and its leading zeros."""
    spelling = normalize_integer(unicodedata.normalize("NFKC", name).casefold().rstrip("."))
    return spelling.lstrip("0") if spelling.isdecimal() else spelling
