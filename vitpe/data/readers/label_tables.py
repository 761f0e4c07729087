"""A table that gives images their labels. Its file column is chosen once, for the whole table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.readers.image_finder import ImageFinder, has_extension
from vitpe.data.readers.label_columns import (
    Columns,
    Labels,
    choose_labels,
    counts_rows,
    find_column,
    is_label_header,
    is_row_number_header,
    with_examples,
)
from vitpe.data.readers.split_columns import read_membership
from vitpe.data.readers.split_names import role
from vitpe.data.readers.table_files import LabelError, Rows, read_rows
from vitpe.errors import first_few

_FILE_HEADER = re.compile(r"file|image|img|path|^id$", re.IGNORECASE)


@dataclass
class LabelTable:
    """What a table says of the images, by their indices.

    Attributes:
        named: Those that it has a row for, with or without labels.
        membership: For "split", "fold" and "group", where a column gives one, each image's.
        absent: The names in it of images that are not there.
    """

    path: Path
    named: set[int] = field(default_factory=set)
    labels: dict[int, tuple[str, ...]] = field(default_factory=dict)
    membership: dict[str, dict[int, str]] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    choice: Labels | None = None
    account: str = ""


def read_table(
    path: Path,
    finder: ImageFinder,
    config: DataConfig,
    folders: Sequence[str] | None = None,
    training: Labels | None = None,
) -> LabelTable:
    """`folders` has each image's class folder, and `training` is the choice of columns for the training split."""
    lines, columns = _columns(read_rows(path, finder), finder)
    file_column = _file_column(columns, finder, config, path)
    if file_column is None:
        return LabelTable(path)
    cells = columns[file_column]
    images = _images_by_row(cells, lines, finder, path)
    absent = [f"line {lines[row]} ({cell})" for row, cell in enumerate(cells) if row not in images]
    table = LabelTable(path, set(images.values()), absent=absent)

    others = {name: [own[row] for row in images] for name, own in columns.items() if name != file_column}
    membership, used = read_membership(others, list(columns), config, path, has_class_folders=folders is not None)
    table.membership = {kind: dict(zip(images.values(), own, strict=True)) for kind, own in membership.items()}
    others = {name: own for name, own in others.items() if name not in used}
    splits = table.membership.get("split", {})
    own_folders = None if folders is None else [folders[image] for image in images.values()]
    table.choice = chosen = (
        choose_labels(others, list(columns), config, path, own_folders, training) if images else None
    )
    if chosen is None:
        return table
    for (row, image), labels in zip(images.items(), chosen.rows, strict=True):
        joined = tuple(dict.fromkeys(table.labels.get(image, ()) + labels))
        if not labels and image in splits and role(splits[image]) in ("test", None):
            continue
        if not chosen.several and len(joined) != 1:
            problem = (
                f"is given two labels, {' and '.join(joined[:2])}. Keep one" if joined else "has no label. Add one"
            )
            raise LabelError(
                f"{path}, line {lines[row]}: {finder.paths[image]} {problem}, or set --data.multi_label true."
            )
        table.labels[image] = joined
    kind = "several labels for each" if chosen.several else "labels"
    table.account = f"Read {path}: files from {file_column}, {kind} from {first_few(chosen.columns)}."
    if table.absent:
        table.account += f" {len(table.absent):,} of its rows name no image, such as {table.absent[0]}."
    return table


def _images_by_row(cells: Sequence[str], lines: list[int], finder: ImageFinder, path: Path) -> dict[int, int]:
    found = [finder.find(cell) for cell in cells]
    placed = {images[0] for images, in_its_folder in found if len(images) == 1 and in_its_folder}

    def is_anothers(cell: str, image: int) -> bool:
        """A cell's folder may be stale, but not one that is there, nor if the image has a row with its own folder."""
        folder = Path(cell.replace("\\", "/")).parent
        return image in placed or (
            folder.name not in finder.paths[image].split("/") and (path.parent / folder).is_dir()
        )

    images = {}
    for row, (fitting, in_its_folder) in enumerate(found):
        if len(fitting) > 1 and in_its_folder:
            either = first_few([finder.paths[at] for at in fitting], 2)
            raise LabelError(
                f"{path}, line {lines[row]}: {cells[row]} could be any of {either}. "
                "Write its folder and extension too, or name the table after the one split that it is for."
            )
        if len(fitting) == 1 and (in_its_folder or not is_anothers(cells[row], fitting[0])):
            images[row] = fitting[0]
    return images


def _columns(rows: Rows, finder: ImageFinder) -> tuple[list[int], dict[str, list[str]]]:
    """Each data row's line, and the cells by column. A header stands above the first line that names an image."""
    top = next(iter(rows), 0)
    named = (line for line, row in rows.items() if line and any(finder.find(cell)[0] for cell in row if cell))
    first = next(
        (line for line in named if line != top or not _is_numbered(rows[top]) or finder.find(rows[top][0])[0]), None
    )
    if first is None:
        return [], {}
    header = _header([row for line, row in rows.items() if line < first], rows[first])
    start = first if header is None else next(line for line, row in rows.items() if row is header) + 1
    kept = {
        line: row
        for line, row in rows.items()
        if line >= start and (row[0][:1] != "#" or any(finder.find(cell)[0] for cell in row))
    }
    width, names = max(map(len, kept.values())), list[str]()
    for place in range(width):
        said = header[place].lstrip("# ") if header and place < len(header) else ""
        said = f"{said} (again)" if said in names else said
        by_place = f"column {place + 1}{' (unnamed)' * bool(header and not said)}"
        names.append(said if said and said not in names else by_place)
    return list(kept), {
        name: [row[place] if place < len(row) else "" for row in kept.values()] for place, name in enumerate(names)
    }


def _is_numbered(row: list[str]) -> bool:
    """Columns may be headed by numbers: by pandas where they have no name, and by the classes of a one-hot table."""
    return len(row) > 2 and row[1:] == list(map(str, range(len(row) - 1)))


def _header(above: list[list[str]], first: list[str]) -> list[str] | None:
    """Of the lines that are as wide as the data, one that names a label, or else the first."""
    fitting, filled = [], max(sum(map(bool, first)) - 1, min(len(first), 2))
    for row in above:
        numbered = not row[0] or _is_numbered(row)
        is_absent_image = any(map(str.isdecimal, row[:2])) and not numbered and not any(map(is_label_header, row))
        if is_absent_image or any(map(has_extension, row)):
            break
        if len(row) >= len(first) and sum(map(bool, row)) + (not row[0]) >= filled:
            fitting.append(row)
    return next((row for row in fitting if any(map(is_label_header, row))), fitting[0] if fitting else None)


def _file_column(columns: Columns, finder: ImageFinder, config: DataConfig, path: Path) -> str | None:
    """Return the column that names the images. Where two would pair the rows with different images, stop."""
    if config.file_column is not None and columns:
        return find_column(config.file_column, list(columns), "file_column", path)
    counts = {name: sum(bool(finder.find(cell)[0]) for cell in set(cells) if cell) for name, cells in columns.items()}
    file_names = [name for name, cells in columns.items() if 2 * sum(map(has_extension, cells)) > len(cells)]
    readings = [name for name in file_names if counts[name]]
    if not readings:
        readings = _bare_name_columns(columns, counts, config)
        # Numbers fit images such as 7.png by chance, so they never stand in for names that are not found.
        if any(cell.isdecimal() for name in readings for cell in columns[name]):
            readings += file_names
    if len({str([finder.find(cell)[0] for cell in columns[name]]) for name in readings}) > 1:
        raise LabelError(
            f"In {path}, any of {with_examples(columns, readings)} could name the images, such as {finder.paths[0]}. "
            "Say which with --data.file_column, or correct the names."
        )
    return next(iter(readings), None)


def _bare_name_columns(columns: Columns, counts: dict[str, int], config: DataConfig) -> list[str]:
    """Return the columns that could name the images without extensions. `counts` is how many each of them finds."""
    others = [name for name in columns if not is_label_header(name) and name != config.label_column]
    distinct = [name for name in others if 2 * len(set(columns[name])) > len(columns[name])]
    # What pandas saves as its index is the images' names only if no other column could be.
    indexes = [name for name in others if is_row_number_header(name) and counts_rows(columns[name])]
    named = [name for name in others if name not in indexes]
    most = max((counts[name] for name in named), default=0)
    readings = [name for name in named if counts[name] and (name in distinct or counts[name] == most)]
    if any(name in distinct for name in readings):
        return readings
    indexes = [name for name in indexes if counts[name]]
    if not indexes:
        return readings
    return indexes + [name for name in named if name in distinct or _FILE_HEADER.search(name)]
