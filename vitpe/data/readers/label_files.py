"""Files that give each image its class, and files that list classes."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

from vitpe.data.images.decode import EXTENSIONS
from vitpe.errors import UserError, first_few

_LABEL_HEADERS = ("label", "labels", "class", "class_id", "class_name", "category", "target", "predictionstring")
_BOXES = re.compile(r"(n\d{8})\s.*")


def read_labels(path: Path, images: Sequence[str]) -> list[str]:
    """The label of each of `images`.

    A line holds an image's name, with or without folder and extension, then its label. Lines above the first that
    names an image are titles and headers. With more than two columns, a header can say which holds the label.
    """
    finder = _ImageFinder(images)
    labels: dict[int, str] = {}
    header: list[str] = []
    missing: list[str] = []
    for number, line in enumerate(_lines(path), start=1):
        cells, places = _cells(line, finder)
        if not places:
            named = [cell for cell in cells if cell.lower().endswith(EXTENSIONS)]
            if cells and not line.startswith("#") and (labels or named):
                missing.append(f"line {number} ({(named or cells)[0]})")
            elif not labels and cells:
                header = [cell.lower() for cell in cells]
            continue
        where = f"{path}, line {number}"
        column, image = places[0]
        label = _label(cells, column, header, where)
        if labels.setdefault(image, label) != label:
            raise UserError(f"{where}: {images[image]} is given two labels, {labels[image]} and {label}. Keep one.")
    if unlabelled := [name for index, name in enumerate(images) if index not in labels]:
        hint = f" It names images that are not there: {first_few(missing)}." if missing else ""
        raise UserError(f"{path} has no label for {first_few(unlabelled)}. Add a line for each, or move them.{hint}")
    return [labels[index] for index in range(len(images))]


def read_class_list(path: Path, known: Sequence[str]) -> list[str]:
    """One class per line. Words after a class's id, as in ImageNet's synset lists, are ignored."""
    names = set(known)
    lines = [line.strip(' \t",;') for line in _lines(path) if not line.startswith("#")]
    return [line if line in names else re.split(r'[\s,;"]', line)[0] for line in lines if line]


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text. Save it again as UTF-8.")
    return [line.strip() for line in text.splitlines()]


class _ImageFinder:
    """Finds an image by its path, its file name, or its name without the extension."""

    def __init__(self, images: Sequence[str]) -> None:
        self._indices: dict[str, int | None] = {}
        for index, path in enumerate(images):
            name = path.rpartition("/")[2]
            for key in {path, name, name.rpartition(".")[0]}:
                self._indices[key] = None if key in self._indices else index

    def find(self, cell: str) -> int | None:
        parts = cell.replace("\\", "/").split("/")
        found = (self._indices.get("/".join(parts[start:])) for start in range(len(parts)))
        return next((index for index in found if index is not None), None)


def _cells(line: str, finder: _ImageFinder) -> tuple[list[str], list[tuple[int, int]]]:
    """Cut a line at the first separator that sets an image's name apart. Also gives (column, image) for each name."""
    cuts = [next(csv.reader([line], delimiter=mark, skipinitialspace=True)) for mark in "\t;,|" if mark in line]
    cuts += [line.split(maxsplit=1), line.rsplit(maxsplit=1)]
    cuts = [[cell.strip() for cell in cut] for cut in cuts]
    for cells in cuts:
        places = [(column, image) for column, cell in enumerate(cells) if (image := finder.find(cell)) is not None]
        if places:
            # A numeric label or row number may equal another image's stem, so a full file name comes first.
            return cells, sorted(places, key=lambda place: not cells[place[0]].lower().endswith(EXTENSIONS))
    return (cuts[0] if any(cuts[0]) else []), []


def _label(cells: list[str], image_column: int, header: list[str], where: str) -> str:
    others = [cell for column, cell in enumerate(cells) if column != image_column and cell]
    named = [cell for title, cell in zip(header, cells, strict=False) if title in _LABEL_HEADERS]
    if named and len(others) > 1 and len(header) == len(cells):
        others = named[:1]
    if not any(others):
        raise UserError(f"{where}: {cells[image_column]} has no label. Add one.")
    # Kaggle's and Tiny ImageNet's files follow the WordNet id with boxes.
    if boxed := _BOXES.fullmatch(" ".join(others)):
        return boxed[1]
    if len(others) > 1:
        raise UserError(f"{where}: any of {first_few(others)} could be the label. Head its column with 'label'.")
    # pandas and NumPy write whole numbers as 7.0 and 7.000e+00.
    if re.fullmatch(r"\d+[.,]0+|\d([.,]\d+)?[eE]\+?0?\d", others[0]):
        number = float(others[0].replace(",", "."))
        return str(int(number)) if number.is_integer() else others[0]
    return others[0]
