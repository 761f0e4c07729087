"""Finding the tables that label a folder's images, whatever they are called."""

import re
from collections.abc import Sequence
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.readers.image_finder import ImageFinder, has_extension
from vitpe.data.readers.label_columns import same_groups
from vitpe.data.readers.label_tables import LabelTable, read_table
from vitpe.data.readers.split_names import split_word
from vitpe.data.readers.table_files import SUFFIXES, LabelError

_USUAL = ("{}", "{}_labels", "{}labels", "{}_annotations", "loc_{}_solution", "labels", "metadata", "_classes")
# More text files than this in one folder are a file for each image, or somebody's downloads.
_MOST_TRIED, _PEEK_BYTES, _LEAST_MENTIONS = 32, 2**22, 20


def is_usual(table: Path, folder: Path) -> bool:
    """Whether its name alone says that it labels the folder."""
    names = {folder.name.lower(), split_word(folder.name), split_word(table.stem)}
    return table.stem.lower() in {pattern.format(name) for pattern in _USUAL for name in names}


def tables_near(folder: Path, root: Path, flat: bool) -> list[Path]:
    """In the folder and above it, up to `root`. A flat folder that is the root also looks beside itself."""
    places = [place for place in (folder, *folder.parents) if place.is_relative_to(root)]
    found = []
    for place in places + [root.parent] * (flat and folder == root):
        tables = sorted(path for path in place.glob("[!.]*.*") if path.suffix.lower() in SUFFIXES and path.is_file())
        found += [table for table in tables if len(tables) <= _MOST_TRIED or is_usual(table, folder)]
    return found


def read_if_about(
    path: Path,
    folder: Path,
    root: Path,
    finder: ImageFinder,
    config: DataConfig,
    folders: Sequence[str] | None,
    notes: list[str],
) -> LabelTable | None:
    """The table, unless it is about something else, or yields to the images' class `folders`."""
    usual = is_usual(path, folder)
    if not usual and not _mentions(path, finder, numbers_count=path.is_relative_to(root)):
        return None
    try:
        table = read_table(path, finder, config, folders)
    except LabelError as error:
        if usual or folders is None:
            raise
        notes.append(f"Warning: the folders' names are the labels, and a table is not used. {error}")
        return None
    # A competition's sample answers are no labels.
    if "submission" in path.stem.lower():
        table.labels = {}
    if folders is None or not table.labels:
        return table
    if same_groups(list(table.labels.values()), [folders[image] for image in table.labels]) and not table.several:
        notes.append(f"{path} groups the images as their folders do, so the folders' names are the labels.")
    elif usual or table.headed:
        table.account += " They differ from the folders' names, which --data.label_file none would use."
        return table
    else:
        notes.append(f"Warning: the folders' names are the labels. For those in {path}, add --data.label_file {path}.")
    return None


def _mentions(path: Path, finder: ImageFinder, numbers_count: bool) -> bool:
    """A look at its start, so that no large table about something else is read whole."""
    if path.suffix.lower() == ".parquet":
        return False
    try:
        with path.open("rb") as file:
            text = file.read(_PEEK_BYTES).replace(b"\0", b"").decode(errors="ignore")
    except OSError:
        return False
    cells = {*re.split(r'\s*[\n,;|"\t]\s*', text), *text.split()}
    named = sum(bool(finder.find(cell)[0]) for cell in cells if numbers_count or has_extension(cell))
    return named >= min(_LEAST_MENTIONS, len(finder.paths) / 2)
