"""What the cells of a column of labels mean."""

import re
import unicodedata
from collections.abc import Sequence

from vitpe.data.config import DataConfig
from vitpe.data.readers.image_finder import composed, whole_number

# Kaggle's ImageNet files follow the WordNet id with boxes.
BOXES = re.compile(r"(n\d{8})(\s+\d.*)?")
_TICKS = {"1": True, "true": True, "0": False, "false": False}
# The items of a list as Python, JSON and NumPy print it.
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")
_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "-1")


def holds_ticks(cells: Sequence[str]) -> bool:
    return all(whole_number(cell).lower() in _TICKS for cell in set(cells))


def ticked(names: Sequence[str], cells: Sequence[str]) -> tuple[str, ...]:
    return tuple(composed(name) for name, cell in zip(names, cells, strict=True) if _TICKS[whole_number(cell).lower()])


def labels_by_cell(cells: set[str], config: DataConfig) -> tuple[dict[str, tuple[str, ...]], bool]:
    """Also gives whether the cells are vectors of 0 and 1, with a place for each class."""
    parts = {cell: _parts(cell, config) for cell in cells}
    lengths = {len(own) for own in parts.values()}
    if len(lengths) == 1 and (count := lengths.pop()) > 1 and all(map(holds_ticks, parts.values())):
        return {cell: ticked(list(map(str, range(count))), own) for cell, own in parts.items()}, True
    return {
        cell: tuple(dict.fromkeys(composed(whole_number(part)) for part in own)) for cell, own in parts.items()
    }, False


def _parts(cell: str, config: DataConfig) -> list[str]:
    if boxed := BOXES.fullmatch(cell):
        return [boxed[1]] if config.label_separator is None else re.findall(r"n\d{8}", cell)
    if cell.startswith("[") and cell.endswith("]") and config.multi_label is not False:
        return ["".join(item).removesuffix("." * bool(item[2])) for item in _ITEM.findall(cell[1:-1])]
    return [
        part.strip()
        for part in (cell.split(config.label_separator) if config.label_separator else [cell])
        if part.strip()
    ]


def class_warnings(classes: Sequence[str]) -> list[str]:
    """For a table's classes that may be mistakes."""
    said = [
        f"Warning: '{name}' is read as a class. If it means no label, remove those images."
        for name in classes
        if name in _MISSING
    ]
    spellings: dict[str, str] = {}
    for name in classes:
        if (other := spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)) != name:
            return [
                *said,
                f"Warning: '{other}' and '{name}' are read as two classes. If they are one, spell them alike.",
            ]
    for mark in "|;, ":
        # Commas and spaces stand in ordinary names too, but those seldom have fewer words than there are classes.
        few_words = len({part.strip() for name in classes for part in name.split(mark)}) < len(classes)
        if (few_words or mark in "|;") and (joined := next((name for name in classes if mark in name), None)):
            return [
                *said,
                f"Warning: '{joined}' is read as one class. If it is several, add --data.label_separator '{mark}'.",
            ]
    return said
