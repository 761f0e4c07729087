"""Finding the image that a table's cell names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from vitpe.data.images.decode import EXTENSIONS


def composed(text: str) -> str:
    """macOS and Linux spell an accented letter with different code points."""
    return text if text.isascii() else unicodedata.normalize("NFC", text)


def whole_number(cell: str) -> str:
    """pandas and NumPy write whole numbers as 7.0 and 7.000e+00. Any other cell is given back."""
    if re.fullmatch(r"\d{1,15}[.,]0+|\d([.,]\d+)?[eE]\+0\d", cell):
        number = float(cell.replace(",", "."))
        if number.is_integer():
            return str(int(number))
    return cell


def has_extension(cell: str) -> bool:
    return cell.lower().endswith(EXTENSIONS)


class ImageFinder:
    """A cell may hold a path, a file's name, or that name without its extension and its leading zeros."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths

    def find(self, cell: str) -> tuple[list[int], bool]:
        """The images that fit best, and whether the cell's folder, if it has one, is theirs."""
        *folders, name = composed(cell).replace("\\", "/").split("/")
        folders = [folder for folder in folders if folder not in ("", ".")]
        stem = name.rpartition(".")[0] if has_extension(name) else name
        in_folder = self._indices.get(f"{folders[-1]}/{stem}") if folders else None
        found = in_folder or self._indices.get(stem) or self._indices.get(f"#{whole_number(stem)}") or []
        if has_extension(name):
            found = [index for index in found if self.paths[index].lower().endswith(name[len(stem) :].lower())]
        if len(found) > 1 and in_folder:
            shared = {index: _shared_ending(folders, composed(self.paths[index]).split("/")[:-1]) for index in found}
            found = [index for index in found if shared[index] == max(shared.values())]
        return found, bool(in_folder or not folders)

    @cached_property
    def _indices(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, path in enumerate(self.paths):
            *folders, name = composed(path).rsplit("/", 2)
            stem = name.rpartition(".")[0]
            indices[stem].append(index)
            if folders:
                indices[f"{folders[-1]}/{stem}"].append(index)
            if stem.isdecimal():
                indices[f"#{stem.lstrip('0') or 0}"].append(index)
        return dict(indices)


def _shared_ending(ours: list[str], theirs: list[str]) -> int:
    pairs = zip(reversed(ours), reversed(theirs), strict=False)
    return next((count for count, (one, other) in enumerate(pairs) if one != other), min(len(ours), len(theirs)))
