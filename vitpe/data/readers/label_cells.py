"""What the cells of a column of labels mean."""

import re
import unicodedata
from collections.abc import Collection, Sequence

from vitpe.data.config import DataConfig
from vitpe.data.readers.image_finder import composed, whole_number
from vitpe.data.readers.table_files import LabelError

# Kaggle's ImageNet files follow the WordNet id with boxes.
BOXES = re.compile(r"(n\d{8})(\s+\d.*)?")
_TICKS = {"1": True, "true": True, "0": False, "false": False, "yes": True, "no": False, "": False}
# The items of a list as Python, JSON and NumPy print it.
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")
_INTERVAL = re.compile(r"\[\s*(-?[\d.]+)\s*[,; ]\s*(-?[\d.]+|inf)\s*]")
_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "-1", "-1.0")
_AS_WRITTEN = "add --data.labels_as_written true"


def holds_ticks(cells: Sequence[str]) -> bool:
    """Return whether every cell is a yes or a no. A blank is a no."""
    return all(whole_number(cell).lower() in _TICKS for cell in set(cells))


def is_ticked(cell: str) -> bool:
    return _TICKS[whole_number(cell).lower()]


def ticked(names: Sequence[str], cells: Sequence[str]) -> tuple[str, ...]:
    return tuple(composed(name) for name, cell in zip(names, cells, strict=True) if is_ticked(cell))


def whole_numbers(cells: Collection[str]) -> list[str]:
    """Return 7 for 7.0, if that is how a library wrote the whole column. Otherwise return the cells as they are."""
    numbers = {cell: whole_number(cell) for cell in set(cells)}
    if all(number != cell for cell, number in numbers.items() if cell):
        return [numbers[cell] for cell in cells]
    return list(cells)


def labels_by_cell(cells: set[str], config: DataConfig, where: str) -> tuple[dict[str, tuple[str, ...]], bool]:
    """Return each cell's labels, and whether the cells are vectors of 0 and 1 with a place for each class."""
    parts = {cell: _parts(cell, config) for cell in cells}
    lengths = {len(items) for items in parts.values()}
    if len(lengths) == 1 and (count := lengths.pop()) > 1 and all(map(holds_ticks, parts.values())):
        return {cell: ticked(list(map(str, range(count))), items) for cell, items in parts.items()}, True
    if config.multi_label is None and any(cells) and all(_INTERVAL.fullmatch(cell) for cell in cells if cell):
        example = max(cells)
        raise LabelError(
            f"In {where}, {example} could be one class, a range, or the two labels {' and '.join(parts[example])}. "
            "Add --data.multi_label false for the first, or true for the second."
        )
    written = {item for items in parts.values() for item in items}
    names = dict(zip(written, map(composed, whole_numbers(written)), strict=True))
    return {cell: tuple(dict.fromkeys(names[item] for item in items)) for cell, items in parts.items()}, False


def _parts(cell: str, config: DataConfig) -> list[str]:
    if boxed := BOXES.fullmatch(cell):
        return [boxed[1]] if config.label_separator is None else re.findall(r"n\d{8}", cell)
    if cell.startswith("[") and cell.endswith("]") and config.multi_label is not False:
        return ["".join(item).removesuffix("." * bool(item[2])) for item in _ITEM.findall(cell[1:-1])]
    parts = cell.split(config.label_separator) if config.label_separator else [cell]
    return [part.strip() for part in parts if part.strip()]


def require_plain_classes(classes: Sequence[str], origin: object, multi_label: bool) -> None:
    """Stop at a label that may be no class: a missing value, another spelling of a class, or several joined."""
    for name in classes:
        if name in _MISSING:
            raise LabelError(
                f"In {origin}, '{name}' could be a class, or mean that an image has no label. "
                f"If it is a class, {_AS_WRITTEN}. Otherwise remove those images."
            )
    spellings: dict[str, str] = {}
    for name in classes:
        other = spellings.setdefault(_without_spelling(name), name)
        if other != name:
            raise LabelError(
                f"In {origin}, '{other}' and '{name}' could be one class or two. "
                f"If they are two, {_AS_WRITTEN}. Otherwise spell them alike."
            )
    if multi_label:
        return
    for mark in "|;, ":
        joined = next((name for name in classes if mark in name), None)
        # Commas and spaces stand in ordinary names too, but those seldom have fewer words than there are classes.
        words = {part.strip() for name in classes for part in name.split(mark)}
        if joined and (mark in "|;" or len(words) < len(classes)):
            raise LabelError(
                f"In {origin}, '{joined}' could be one class, or the labels {joined.split(mark)}. "
                f"If it is one, {_AS_WRITTEN}. Otherwise add --data.label_separator '{mark}'."
            )


def _without_spelling(name: str) -> str:
    plain = whole_number(unicodedata.normalize("NFKC", name).casefold().rstrip("."))
    return plain.lstrip("0") if plain.isdecimal() else plain
