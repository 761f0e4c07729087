"""Find the label files near a folder of images, and read one by matching its rows to the images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vitpe.data.config import DataConfig
from vitpe.data.readers.label_columns import (
    Columns,
    LabelColumns,
    choose_label_columns,
    describe_columns,
    find_column,
    is_index_header,
    is_label_header,
    is_row_numbers,
)
from vitpe.data.readers.parsing import (
    LABEL_FILE_SUFFIXES,
    ImageFinder,
    LabelError,
    Rows,
    has_image_extension,
    read_rows,
)
from vitpe.data.readers.split_detection import read_membership, split_role, split_word
from vitpe.errors import UserError, first_few

_FILE_HEADER = re.compile(r"file|image|img|path|^id$", re.IGNORECASE)
# File names without their suffix. {} stands for the name of the images' folder or split.
_STANDARD_NAMES = (
    "{}",
    "{}_labels",
    "{}labels",
    "{}_annotations",
    "loc_{}_solution",
    "labels",
    "metadata",
    "_classes",
)
_SPLIT_LIST_ENDINGS = "list|files|images|ids|set|split|data|labels|annotations"
_PREDICTIONS_NAME = re.compile(r"submission|^sample$|predict|^preds?\b")
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".json")
# More text files than this in one folder are a file for each image, or somebody's downloads.
_MAX_CANDIDATES_PER_FOLDER = 32
_PEEK_BYTES = 2**22
_MAX_PARQUET_PEEK_BYTES = 4 * _PEEK_BYTES
_MIN_MENTIONS = 20


@dataclass
class LabelFile:
    """What one label file says about the images, each of which is an index into the `ImageFinder`'s paths.

    Attributes:
        path: The file.
        images: The images that it has a row for, with or without labels.
        labels: Each image's class names.
        label_columns: The columns that the labels are from, or None if it holds no labels.
        membership: For each of "split", "fold" and "group" that it has a column for, each image's cell.
        unmatched_rows: The line and file name of each row whose image is not there.
        note: A sentence for the user on which columns were chosen.
    """

    path: Path
    images: set[int] = field(default_factory=set)
    labels: dict[int, tuple[str, ...]] = field(default_factory=dict)
    label_columns: LabelColumns | None = None
    membership: dict[str, dict[int, str]] = field(default_factory=dict)
    unmatched_rows: list[str] = field(default_factory=list)
    note: str = ""

    def contradicts(self, other: "LabelFile") -> bool:
        """Return whether this file holds labels, by its header or its classes, that differ from `other`'s."""
        if self.label_columns is None:
            return False
        shares_classes = not set(self.labels.values()).isdisjoint(other.labels.values())
        if not (self.label_columns.explicit or shares_classes):
            return False
        return any(other.labels.get(image, labels) != labels for image, labels in self.labels.items())


def read_label_file(
    path: Path,
    finder: ImageFinder,
    config: DataConfig,
    class_folders: Sequence[str] | None = None,
    train_columns: LabelColumns | None = None,
) -> LabelFile:
    """Read a label file. Its columns are chosen once, for the whole file, and never row by row.

    Args:
        path: The file.
        finder: The images that it may name.
        config: The `data` settings.
        class_folders: Each image's class folder, if the labels could come from those instead.
        train_columns: The columns that gave the training split its labels, if this file is for another split.
    """
    line_numbers, columns = _rows_to_columns(read_rows(path, finder), finder)
    file_header = _choose_file_column(columns, finder, config, path)
    if file_header is None:
        return LabelFile(path)

    file_names = columns[file_header]
    image_by_row = _match_rows_to_images(file_names, line_numbers, finder, path)
    images = list(image_by_row.values())
    unmatched = [f"line {line_numbers[row]} ({name})" for row, name in enumerate(file_names) if row not in image_by_row]
    label_file = LabelFile(path, images=set(images), unmatched_rows=unmatched)

    # From here on, only the rows that matched an image count.
    headers = list(columns)
    columns = {
        header: [cells[row] for row in image_by_row] for header, cells in columns.items() if header != file_header
    }
    has_class_folders = class_folders is not None
    membership, columns = read_membership(columns, headers, config, path, has_class_folders=has_class_folders)
    label_file.membership = {kind: dict(zip(images, cells, strict=True)) for kind, cells in membership.items()}
    if not images:
        return label_file

    label_file.label_columns = choose_label_columns(
        columns, headers, config, path, train_columns=train_columns, has_class_folders=has_class_folders
    )
    if label_file.label_columns is not None:
        label_file.labels = _collect_labels(label_file, image_by_row, line_numbers, finder)
        label_file.note = _describe_choice(label_file, file_header)
    return label_file


def _collect_labels(
    label_file: LabelFile, image_by_row: dict[int, int], line_numbers: list[int], finder: ImageFinder
) -> dict[int, tuple[str, ...]]:
    """Return each image's labels from all of its rows. Unless the file is multi-label, it needs exactly one."""
    label_columns = label_file.label_columns
    assert label_columns is not None
    splits = label_file.membership.get("split", {})
    labels: dict[int, tuple[str, ...]] = {}
    for (row, image), row_labels in zip(image_by_row.items(), label_columns.labels, strict=True):
        # A row of the test split, or of an unknown one, may be blank.
        if not row_labels and image in splits and split_role(splits[image]) in ("test", None):
            continue
        merged = tuple(dict.fromkeys(labels.get(image, ()) + row_labels))
        if not label_columns.multi_label and len(merged) != 1:
            problem = "has no label. Add one"
            if merged:
                problem = f"is given two labels, {merged[0]} and {merged[1]}. Keep one"
            raise LabelError(
                f"{label_file.path}, line {line_numbers[row]}: {finder.paths[image]} {problem}, "
                "or set --data.multi_label true."
            )
        labels[image] = merged
    return labels


def _describe_choice(label_file: LabelFile, file_header: str) -> str:
    label_columns = label_file.label_columns
    assert label_columns is not None
    kind = "several labels for each" if label_columns.multi_label else "labels"
    note = f"Read {label_file.path}: files from {file_header}, {kind} from {first_few(label_columns.headers)}."
    unmatched = label_file.unmatched_rows
    if unmatched:
        note += f" {len(unmatched):,} of its rows name no image, such as {unmatched[0]}."
    return note


# Separating the header from the data


def _rows_to_columns(rows: Rows, finder: ImageFinder) -> tuple[list[int], Columns]:
    """Return the line number of each data row, and the cells by header. Titles and comments are dropped."""
    first_image_line = _find_first_image_line(rows, finder)
    if first_image_line is None:
        return [], {}
    header_line = _find_header_line(rows, first_image_line)
    if header_line is None:
        header_row = None
        start = first_image_line
    else:
        header_row = rows[header_line]
        start = header_line + 1

    # A line that begins with # is a comment, unless it names an image.
    data = {
        line: row
        for line, row in rows.items()
        if line >= start and (not row[0].startswith("#") or any(finder.find(cell) for cell in row))
    }
    num_columns = max(map(len, data.values()))
    columns = {}
    for index, header in enumerate(_name_columns(header_row, num_columns)):
        columns[header] = [row[index] if index < len(row) else "" for row in data.values()]
    return list(data), columns


def _find_first_image_line(rows: Rows, finder: ImageFinder) -> int | None:
    top_line = next(iter(rows), 0)
    for line, row in rows.items():
        # Line 0 holds the keys of a JSON Lines or parquet file.
        if line == 0 or not any(finder.find(cell) for cell in row if cell):
            continue
        # In a header such as "file,0,1,2", the numbers match images such as 0.png by chance.
        if line == top_line and _is_numbered_header(row) and not finder.find(row[0]):
            continue
        return line
    return None


def _find_header_line(rows: Rows, first_image_line: int) -> int | None:
    """Of the lines above the data that are as wide as it, return one that has a label header, or else the first."""
    data_row = rows[first_image_line]
    # A header may leave one column unnamed, but a title fills only one cell.
    min_filled = max(_count_filled(data_row) - 1, min(len(data_row), 2))
    candidates = []
    for line, row in rows.items():
        if line >= first_image_line or _looks_like_data(row):
            break
        num_filled = _count_filled(row)
        if not row[0]:
            num_filled += 1  # pandas leaves the header of its index blank.
        if len(row) >= len(data_row) and num_filled >= min_filled:
            candidates.append(line)

    for line in candidates:
        if any(map(is_label_header, rows[line])):
            return line
    return candidates[0] if candidates else None


def _looks_like_data(row: list[str]) -> bool:
    """Return whether a row that matches no image is data all the same, for an image that is not there."""
    if any(map(has_image_extension, row)):
        return True
    if not row[0] or _is_numbered_header(row) or any(map(is_label_header, row)):
        return False
    return any(cell.isdecimal() for cell in row[:2])


def _is_numbered_header(row: list[str]) -> bool:
    """Return whether the cells after the first count from 0, as unnamed pandas columns and one-hot classes do."""
    return len(row) > 2 and row[1:] == [str(number) for number in range(len(row) - 1)]


def _count_filled(row: list[str]) -> int:
    return len(row) - row.count("")


def _name_columns(header_row: list[str] | None, num_columns: int) -> list[str]:
    """Return a distinct header for each column. `label_columns` recognises the ones that are made up here."""
    if header_row is None:
        return [f"column {index + 1}" for index in range(num_columns)]
    headers: list[str] = []
    for index in range(num_columns):
        header = header_row[index].lstrip("# ") if index < len(header_row) else ""
        if not header:
            header = f"column {index + 1} (unnamed)"
        elif header in headers:
            header = f"{header} (again)"
            if header in headers:
                header = f"column {index + 1}"
        headers.append(header)
    return headers


# Matching rows to images


def _choose_file_column(columns: Columns, finder: ImageFinder, config: DataConfig, path: Path) -> str | None:
    """Return the header of the column that names the images, or None if none does.

    Raises:
        LabelError: If two columns could, and they would pair the rows with different images.
    """
    if config.file_column is not None and columns:
        return find_column(config.file_column, list(columns), "file_column", path)

    num_matches = {
        header: sum(1 for cell in set(cells) if cell and finder.find(cell)) for header, cells in columns.items()
    }
    with_extensions = [
        header for header, cells in columns.items() if 2 * sum(map(has_image_extension, cells)) > len(cells)
    ]
    candidates = [header for header in with_extensions if num_matches[header]]
    if not candidates:
        candidates = _find_bare_name_columns(columns, num_matches, config)
        # Numbers match images such as 7.png by chance, so they never stand in for file names that are not found.
        if any(cell.isdecimal() for header in candidates for cell in columns[header]):
            candidates += with_extensions
    if not candidates:
        return None

    pairings = [[finder.find(cell) for cell in columns[header]] for header in candidates]
    if any(pairing != pairings[0] for pairing in pairings[1:]):
        raise LabelError(
            f"In {path}, any of {describe_columns(columns, candidates)} could name the images, such as "
            f"{finder.paths[0]}. Say which with --data.file_column, or correct the names."
        )
    return candidates[0]


def _find_bare_name_columns(columns: Columns, num_matches: dict[str, int], config: DataConfig) -> list[str]:
    """Return the columns that could name the images without their extensions.

    Args:
        columns: The file's cells, by header.
        num_matches: For each column, how many of its distinct cells match an image.
        config: The `data` settings.
    """
    headers = [header for header in columns if not is_label_header(header) and header != config.label_column]
    mostly_unique = [header for header in headers if 2 * len(set(columns[header])) > len(columns[header])]
    index_headers = [header for header in headers if is_index_header(header) and is_row_numbers(columns[header])]
    data_headers = [header for header in headers if header not in index_headers]

    max_matches = max((num_matches[header] for header in data_headers), default=0)
    matching = [header for header in data_headers if num_matches[header]]
    candidates = [header for header in matching if header in mostly_unique or num_matches[header] == max_matches]

    # The index that pandas saves is the images' names only if no other column could be.
    matching_indexes = [header for header in index_headers if num_matches[header]]
    if not matching_indexes or any(header in mostly_unique for header in candidates):
        return candidates
    alternatives = [header for header in data_headers if header in mostly_unique or _FILE_HEADER.search(header)]
    return matching_indexes + alternatives


def _match_rows_to_images(
    file_names: Sequence[str], line_numbers: list[int], finder: ImageFinder, path: Path
) -> dict[int, int]:
    """Return the image that each row names. A row that names none is left out."""
    matches = [finder.match(name) for name in file_names]
    matched_in_folder = {images[0] for images, folder_agrees in matches if len(images) == 1 and folder_agrees}

    def is_for_another_folder(file_name: str, image: int) -> bool:
        # A row's folder may just be out of date, but not if it exists, nor if another row gives the image's folder.
        folder = Path(file_name.replace("\\", "/")).parent
        if image in matched_in_folder:
            return True
        return folder.name not in finder.paths[image].split("/") and (path.parent / folder).is_dir()

    image_by_row = {}
    for row, (images, folder_agrees) in enumerate(matches):
        if len(images) > 1 and folder_agrees:
            examples = first_few([finder.paths[image] for image in images], 2)
            raise LabelError(
                f"{path}, line {line_numbers[row]}: {file_names[row]} could be any of {examples}. "
                "Write its folder and extension too, or name the label file after the one split that it is for."
            )
        if len(images) == 1 and (folder_agrees or not is_for_another_folder(file_names[row], images[0])):
            image_by_row[row] = images[0]
    return image_by_row


# Finding label files


def find_label_files(folder: Path, root: Path, *, beside_root: bool = False) -> list[Path]:
    """Return the files in and above a folder that could be label files, nearest first.

    Args:
        folder: The folder of images.
        root: The folder that the user named, where the search ends.
        beside_root: If `folder` is `root`, search its parent too, as suits a folder with no class folders.
    """
    directories = _folders_up_to(folder, root)
    if beside_root and folder == root:
        directories.append(root.parent)
    label_files = []
    for directory in directories:
        paths = [
            path for path in directory.glob("[!.]*.*") if path.suffix.lower() in LABEL_FILE_SUFFIXES and path.is_file()
        ]
        if len(paths) > _MAX_CANDIDATES_PER_FOLDER:
            paths = [path for path in paths if has_standard_name(path, folder)]
        label_files += sorted(paths)
    return label_files


def find_unsupported_label_files(folder: Path, root: Path) -> list[Path]:
    """Return the files in and above a folder that are named as label files are, in a format that is not read."""
    paths = []
    for directory in _folders_up_to(folder, root):
        for suffix in _UNSUPPORTED_SUFFIXES:
            paths += [path for path in directory.glob(f"*{suffix}") if has_standard_name(path, folder)]
    return paths


def _folders_up_to(folder: Path, root: Path) -> list[Path]:
    return [directory for directory in (folder, *folder.parents) if directory.is_relative_to(root)]


def has_standard_name(path: Path, folder: Path) -> bool:
    """Return whether a file's name alone, such as train.csv or labels.csv, says that it labels the folder."""
    names = {folder.name.lower(), split_word(folder.name), split_word(path.stem)} - {None}
    return path.stem.lower() in {pattern.format(name) for pattern in _STANDARD_NAMES for name in names}


def is_split_list(path: Path) -> bool:
    """Return whether a file's name says that it lists a split: test_list.txt does, and test_results.csv does not."""
    word = split_word(path.stem)
    if word is None:
        return False
    return bool(re.fullmatch(rf"{word}[-_ ]?({_SPLIT_LIST_ENDINGS})?", path.stem.lower()))


def is_predictions_file(path: Path) -> bool:
    """Return whether a file's name marks it as a model's predictions or a competition's sample submission."""
    return bool(_PREDICTIONS_NAME.search(path.stem.lower()))


def mentions_images(path: Path, finder: ImageFinder, *, allow_bare_names: bool) -> bool:
    """Return whether a file names enough of the images to be about them.

    Args:
        path: The file. Only its start is read, in case it is large and about something else.
        finder: The images.
        allow_bare_names: Whether a name without an extension counts.
    """
    try:
        cells = _peek_cells(path, finder)
    except (OSError, UserError):
        return False
    num_mentions = sum(1 for cell in cells if (allow_bare_names or has_image_extension(cell)) and finder.find(cell))
    return num_mentions >= min(_MIN_MENTIONS, len(finder.paths) / 2)


def _peek_cells(path: Path, finder: ImageFinder) -> set[str]:
    """Return whatever could be a cell at the start of a file, under any separator. A large parquet file gives none."""
    if path.suffix.lower() == ".parquet":
        if path.stat().st_size >= _MAX_PARQUET_PEEK_BYTES:
            return set()
        return {cell for row in read_rows(path, finder).values() for cell in row}
    with path.open("rb") as file:
        text = file.read(_PEEK_BYTES).replace(b"\0", b"").decode(errors="ignore")
    return {*re.split(r'\s*[\n,;|"\t]\s*', text), *text.split()}
