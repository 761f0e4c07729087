"""Finding the tables that label a folder's images, whatever they are called."""

import re
from pathlib import Path

from vitpe.data.readers.image_finder import ImageFinder, has_extension
from vitpe.data.readers.split_names import split_word
from vitpe.data.readers.table_files import SUFFIXES, read_rows
from vitpe.errors import UserError

_USUAL = ("{}", "{}_labels", "{}labels", "{}_annotations", "loc_{}_solution", "labels", "metadata", "_classes")
_LIST_WORDS = ("list", "files", "images", "ids", "set", "split", "data", "labels", "annotations")
# More text files than this in one folder are a file for each image, or somebody's downloads.
_MOST_TRIED, _PEEK_BYTES, _LEAST_MENTIONS = 32, 2**22, 20


def is_usual(table: Path, folder: Path) -> bool:
    """Whether its name alone says that it labels the folder."""
    names = {folder.name.lower(), split_word(folder.name), split_word(table.stem)}
    return table.stem.lower() in {pattern.format(name) for pattern in _USUAL for name in names}


def is_split_list(table: Path) -> bool:
    """Whether its name says that it lists a split's images, as test_list.txt does and test_results.csv does not."""
    word = split_word(table.stem)
    return bool(word and re.fullmatch(rf"{word}[-_ ]?({'|'.join(_LIST_WORDS)})?", table.stem.lower()))


def tables_near(folder: Path, root: Path, flat: bool) -> list[Path]:
    """In the folder and above it, up to `root`. A flat folder that is the root also looks beside itself."""
    places = [place for place in (folder, *folder.parents) if place.is_relative_to(root)]
    found = []
    for place in places + [root.parent] * (flat and folder == root):
        tables = sorted(path for path in place.glob("[!.]*.*") if path.suffix.lower() in SUFFIXES and path.is_file())
        found += [table for table in tables if len(tables) <= _MOST_TRIED or is_usual(table, folder)]
    return found


def unread_tables(folder: Path, root: Path) -> list[Path]:
    """Return the files that are named as the labels are, in a format that is not read."""
    places = (place for place in (folder, *folder.parents) if place.is_relative_to(root))
    files = (
        file for place in places for suffix in ("xlsx", "xls", "ods", "json") for file in place.glob(f"*.{suffix}")
    )
    return [file for file in files if is_usual(file, folder)]


def is_about(path: Path, folder: Path, root: Path, finder: ImageFinder) -> bool:
    return (
        is_usual(path, folder)
        or is_split_list(path)
        or _mentions(path, finder, numbers_count=path.is_relative_to(root))
    )


def holds_guesses(path: Path) -> bool:
    """A competition's sample answers, and a model's, are no labels."""
    return bool(re.search(r"submission|^sample$|predict|^preds?\b", path.stem.lower()))


def _mentions(path: Path, finder: ImageFinder, numbers_count: bool) -> bool:
    """A look at its start, so that no large table about something else is read whole."""
    try:
        if path.suffix.lower() == ".parquet":
            rows = read_rows(path, finder) if path.stat().st_size < 4 * _PEEK_BYTES else {}
            cells = {cell for row in rows.values() for cell in row}
        else:
            with path.open("rb") as file:
                text = file.read(_PEEK_BYTES).replace(b"\0", b"").decode(errors="ignore")
            cells = {*re.split(r'\s*[\n,;|"\t]\s*', text), *text.split()}
    except (OSError, UserError):
        return False
    named = sum(bool(finder.find(cell)[0]) for cell in cells if numbers_count or has_extension(cell))
    return named >= min(_LEAST_MENTIONS, len(finder.paths) / 2)
