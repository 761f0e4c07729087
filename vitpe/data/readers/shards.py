"""Read datasets whose images are packed into large files: Hugging Face datasets, parquet files and WebDataset.

All are read by index, so they shuffle, divide among ranks and resume as image files do. Their labels are columns,
which are chosen as those of a label file are.
"""

import json
import os
import re
import sys
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vitpe.data.classes import resolve_class_names
from vitpe.data.config import DataConfig
from vitpe.data.readers.assemble import Listing, Listings
from vitpe.data.readers.label_columns import Columns, choose_label_columns, find_column, is_label_header
from vitpe.data.readers.parsing import has_image_extension, to_cell
from vitpe.data.readers.split_detection import (
    choose_train_and_val,
    may_hold_membership,
    read_membership,
    split_word,
    unused_split_notes,
)
from vitpe.data.storage import ArrowRows, TarMembers, fingerprint_files
from vitpe.errors import UserError, first_few, first_line, import_extra
from vitpe.utils.atomic import write_atomically
from vitpe.utils.console import progress_bar

_SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")
_BRACE_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?(-[0-9a-f]{8,})?$")
_MAX_SHARDS = 1_000_000
_TEXT_EXTENSIONS = ("cls", "cls2", "class", "label", "index", "txt", "json")
_MAX_TEXT_BYTES = 2**20
# A smaller shard is indexed so quickly that a cached index is not worth a file.
_MIN_BYTES_TO_CACHE_INDEX = 2**26

# A WebDataset sample: its key, its images' [offset, length] by extension, and its other fields. Cached as JSON.
_Sample = tuple[str, dict[str, list[int]], dict[str, str]]


# Hugging Face datasets and parquet files


def read_hub(dataset_id: str, config: DataConfig, prefer_test: bool) -> Listings:
    """List the splits of a dataset on the Hugging Face Hub, which is downloaded if necessary."""
    return _list_splits(load_from_hub(dataset_id), list_arrow_split, dataset_id, config, prefer_test)


def read_saved_dataset(folder: Path, config: DataConfig, prefer_test: bool) -> Listings:
    """List the splits of a folder that the `datasets` library's `save_to_disk` wrote."""
    with _datasets_library(f"Cannot read {folder}") as datasets:
        saved = datasets.load_from_disk(folder)
    splits = saved if isinstance(saved, Mapping) else {folder.name: saved}
    return _list_splits(splits, list_arrow_split, str(folder), config, prefer_test)


def read_parquet(files: list[Path], origin: Path, config: DataConfig, prefer_test: bool) -> Listings:
    """List the splits of parquet files that hold images. `origin` is the path or pattern that the user gave.

    A shuffled read would decode a whole row group for each image, so the library first copies the files to its cache.
    """
    splits = _group_by_split(files, origin)
    used = [name for name in choose_train_and_val(splits, prefer_test) if name]
    with _datasets_library(f"Cannot read {origin}") as datasets:
        loaded = {name: datasets.Dataset.from_parquet([str(file) for file in splits[name]]) for name in used}
    listings = _list_splits(loaded, list_arrow_split, str(origin), config, prefer_test)
    return listings._replace(notes=unused_split_notes([name for name in splits if name not in used], origin))


def load_from_hub(dataset_id: str) -> Any:
    """Return the `DatasetDict` for an id of the form owner/name[:configuration][@revision]."""
    rest, _, revision = dataset_id.partition("@")
    repository, _, configuration = rest.partition(":")
    problem = f"There is no folder '{dataset_id}', and the Hugging Face Hub did not give a dataset of that name"
    with _datasets_library(problem) as datasets:
        return datasets.load_dataset(repository, configuration or None, revision=revision or None)


def is_saved_dataset(folder: Path) -> bool:
    """Return whether `save_to_disk` wrote a folder."""
    return any((folder / name).is_file() for name in _SAVE_TO_DISK_FILES) and any(folder.glob("**/*.arrow"))


def is_hugging_face(dataset: Any) -> bool:
    """Return whether an object is a `datasets.Dataset`, without importing that library."""
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def holds_encoded_images(dataset: Any) -> bool:
    """Return whether an object is a `datasets.Dataset` with a column of image files, and with no transform."""
    if not is_hugging_face(dataset) or dataset.format["type"] == "custom":
        return False
    return any(map(_is_image_field, dataset.data.schema))


def parquet_has_images(file: Path) -> bool:
    """Return whether a parquet file holds the images themselves, and not only their names."""
    parquet = import_extra("pyarrow.parquet", "datasets")
    with _datasets_library(f"Cannot read {file}"):
        schema = parquet.read_schema(file)
    return any(map(_is_image_field, schema))


@contextmanager
def _datasets_library(problem: str) -> Iterator[Any]:
    """Yield the `datasets` module, and turn any error in the block into a `UserError` that begins with `problem`."""
    datasets = import_extra("datasets", "datasets")
    try:
        yield datasets
    except Exception as error:  # The library passes on whatever the network or the file raised.
        raise UserError(f"{problem}: {first_line(error.__cause__ or error)}") from error


def list_arrow_split(
    name: str, dataset: Any, origin: Path | str, config: DataConfig, train: Listing | None, is_on_disk: bool = True
) -> Listing:
    """List one split, which is a `datasets.Dataset`. `is_on_disk` is as in `ArrowRows`."""
    image_header = _choose_image_column(name, dataset, origin, config)
    images = ArrowRows(f"{origin} ({name})", dataset, image_header, _table_rows(dataset), is_on_disk)
    listing = Listing(name, images, label_source=origin)

    headers = [
        field.name for field in dataset.data.schema if not _is_image_field(field) and "struct<" not in str(field.type)
    ]
    # A column that is declared or headed as the classes comes before any guess, and spares loading the others.
    label_headers = [header for header in headers if declared_classes(dataset, header) or is_label_header(header)]
    if config.label_column is None and label_headers:
        first_cells = {header: to_cell(dataset.data.column(header)[0].as_py()) for header in headers}
        headers = label_headers + [
            header for header, cell in first_cells.items() if may_hold_membership(header, cell, config)
        ]
        if len(label_headers) == 1:
            config = replace(config, label_column=label_headers[0])

    columns = {header: _load_column(dataset, header) for header in headers}
    add_labels_and_membership(listing, columns, dataset.column_names, config, train)
    if listing.label_columns is None:
        return listing
    chosen = listing.label_columns.headers
    if len(chosen) == 1:
        _apply_declared_classes(listing, declared_classes(dataset, chosen[0]))
    listing.notes.append(f"Read {origin}: images from {image_header}, labels from {first_few(chosen)}.")
    return listing


def _table_rows(dataset: Any) -> np.ndarray:
    """Return a dataset's rows in its table, which `select`, `filter` and `train_test_split` leave as it was."""
    # The public `flatten_indices` would copy every image.
    if dataset._indices is None:
        return np.arange(len(dataset))
    return dataset._indices.column(0).to_numpy().astype(np.int64)


def _choose_image_column(name: str, dataset: Any, origin: Path | str, config: DataConfig) -> str:
    headers = dataset.column_names
    candidates = [field.name for field in dataset.data.schema if _is_image_field(field)]
    if candidates and config.file_column is not None:
        requested = find_column(config.file_column, headers, "file_column", origin)
        candidates = [header for header in candidates if header == requested]
    if len(candidates) == 1 and len(dataset) > 0:
        return candidates[0]
    problem = "no column of images"
    if len(candidates) > 1:
        problem = f"images in {first_few(candidates)}. Choose with --data.file_column"
    raise UserError(f"'{name}' of {origin} has {problem}. Its columns are {first_few(headers, 12)}.")


def _is_image_field(field: Any) -> bool:
    """Return whether a field of an Arrow schema holds encoded images, alone or beside their paths."""
    dtype = str(field.type)
    return dtype in ("binary", "large_binary") or (dtype.startswith("struct<") and "bytes:" in dtype)


def declared_classes(dataset: Any, header: str) -> list[str]:
    """Return the class names of a column of `ClassLabel`, or of lists of them. Any other column has none."""
    feature = dataset.features[header]
    item_feature = getattr(feature, "feature", feature)
    return list(getattr(item_feature, "names", ()))


def _load_column(dataset: Any, header: str) -> list[str]:
    values = dataset.data.column(header).to_pylist()
    cells = [to_cell(values[row]) for row in _table_rows(dataset).tolist()]
    if declared_classes(dataset, header):
        # To a `ClassLabel`, -1 is no label.
        return ["" if cell == "-1" else cell for cell in cells]
    return cells


def _apply_declared_classes(listing: Listing, declared: list[str]) -> None:
    """Replace the listing's class indices with the declared names, provided that those are distinct."""
    if not declared:
        return
    # ImageNet's classes go by WordNet id, as in its folders, since two of them have the same English name.
    classes = list(resolve_class_names(len(declared), declared)[0])
    if len(set(classes)) == len(classes):
        listing.classes = classes
        listing.rename_labels({str(index): name for index, name in enumerate(classes)})


# WebDataset


def read_webdataset(files: list[Path], origin: Path, config: DataConfig, prefer_test: bool) -> Listings:
    """List the splits of tar shards. `origin` is the path or pattern that the user gave.

    The members that share a name up to its first dot are one sample. Each shard's headers are read once, into an
    index, after which any image is a single read. The format's own library reads only from start to end.
    """
    return _list_splits(_group_by_split(files, origin), _list_tar_split, origin, config, prefer_test)


def _list_tar_split(
    name: str, shards: list[Path], origin: Path | str, config: DataConfig, train: Listing | None
) -> Listing:
    """List one split, which is a list of tar files."""
    cache_dir = Path(config.root).expanduser() / "indexes"
    locations = []
    member_names: list[bytes] = []
    columns: dict[str, list[str]] = defaultdict(list)
    with progress_bar() as bar:
        task = bar.add_task(f"Indexing {name}", total=len(shards), detail="shards")
        for shard_index, shard in enumerate(shards):
            for key, images, fields in _load_index(shard, cache_dir):
                extension = _choose_image(images, config, f"{shard}/{key}")
                offset, length = images[extension]
                for header, cell in fields.items():
                    _pad_column(columns[header], len(member_names))
                    columns[header].append(cell)
                locations.append((shard_index, offset, length))
                member_names.append(os.fsencode(f"{key}.{extension}"))
            bar.advance(task)

    shard_paths = [str(shard) for shard in shards]
    if not member_names:
        raise UserError(f"There are no images in {first_few(shard_paths)}.")
    for cells in columns.values():
        _pad_column(cells, len(member_names))
    members = TarMembers(str(origin), shard_paths, np.array(locations, np.int64), np.array(member_names, np.bytes_))
    listing = Listing(name, members, label_source=origin)
    add_labels_and_membership(listing, columns, list(columns), config, train)
    if listing.label_columns is not None:
        listing.notes.append(f"Read {origin}: labels from each sample's {first_few(listing.label_columns.headers)}.")
    return listing


def _pad_column(cells: list[str], length: int) -> None:
    """Add a blank for each sample that lacked this field."""
    cells.extend([""] * (length - len(cells)))


def _choose_image(images: dict[str, list[int]], config: DataConfig, sample_name: str) -> str:
    """Return the extension of a sample's only image, or of the one that `data.file_column` names."""
    extensions = [extension for extension in images if config.file_column in (None, extension)]
    if len(extensions) != 1:
        raise UserError(f"{sample_name} has the images {first_few(list(images))}. Choose one with --data.file_column.")
    return extensions[0]


def _load_index(shard: Path, cache_dir: Path) -> list[_Sample]:
    """Return a shard's samples, from the cache if the shard has not changed since it was indexed."""
    cache_file = cache_dir / f"{fingerprint_files([str(shard)], os.fsencode(shard))}.json"
    with suppress(OSError, ValueError):
        return json.loads(cache_file.read_bytes())
    try:
        samples = _scan_shard(shard)
    except (OSError, tarfile.TarError) as error:
        raise UserError(
            f"Cannot read {shard}: {first_line(error)}. If it is compressed, unpack it to a plain .tar. "
            "Otherwise, copy or download it again."
        ) from error
    if shard.stat().st_size >= _MIN_BYTES_TO_CACHE_INDEX:
        with suppress(UserError):  # The cache only saves time.
            write_atomically(cache_file, json.dumps(samples))
    return samples


def _scan_shard(shard: Path) -> list[_Sample]:
    """Read a shard's headers and its small text members, and return the samples that have an image."""
    samples: dict[str, _Sample] = {}
    with tarfile.open(shard, "r:") as archive:
        for member in archive:
            folder, _, name = member.name.rpartition("/")
            stem, _, extension = name.partition(".")
            if not (member.isfile() and stem):
                continue
            key = f"{folder}/{stem}".removeprefix("/")
            _, images, fields = samples.setdefault(key, (key, {}, {}))
            if has_image_extension(name):
                if extension in images:
                    raise UserError(f"{shard} holds {member.name} twice. Each sample needs a name of its own.")
                images[extension] = [member.offset_data, member.size]
                continue
            last_extension = extension.rpartition(".")[2].lower()
            if last_extension in _TEXT_EXTENSIONS and member.size <= _MAX_TEXT_BYTES:
                file = archive.extractfile(member)
                assert file is not None
                fields |= _parse_fields(last_extension, file.read(), f"{shard}/{member.name}")

        # tarfile takes a truncated or damaged header for the end, which is properly marked by a block of zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it is cut short or damaged")
    return [(key, images, fields) for key, images, fields in samples.values() if images]


def _parse_fields(extension: str, content: bytes, member_name: str) -> dict[str, str]:
    """Return a text member as cells: those of a JSON object's values that are not objects, or else one cell."""
    try:
        parsed = json.loads(content) if extension == "json" else content.decode("utf-8-sig")
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {member_name}: {first_line(error)}") from error
    if not isinstance(parsed, dict):
        return {extension: to_cell(parsed)}
    return {key: to_cell(value) for key, value in parsed.items() if not isinstance(value, dict)}


# Steps that the formats share


def find_shards(folder: Path) -> list[Path]:
    """Return the parquet files below a folder, or else its tar files."""
    return sorted(folder.glob("**/[!.]*.parquet")) or sorted(folder.glob("**/[!.]*.tar"))


def expand_pattern(pattern: Path) -> list[Path]:
    """Return the files that a name with a * or a range such as {000..009} stands for. Any other name gives none."""
    brace_range = _BRACE_RANGE.search(pattern.name)
    if brace_range:
        num_digits = len(brace_range[1])
        first = int(brace_range[1])
        last = min(int(brace_range[2]), first + _MAX_SHARDS)
        files = []
        for number in range(first, last + 1):
            file = pattern.with_name(_BRACE_RANGE.sub(f"{number:0{num_digits}}", pattern.name, count=1))
            if not file.is_file():
                raise UserError(f"{pattern} names {file.name}, which is not there.")
            files.append(file)
        return files
    if "*" in pattern.name:
        return sorted(file for file in pattern.parent.glob(pattern.name) if file.is_file())
    return []


def _group_by_split(files: list[Path], origin: Path) -> dict[str, list[Path]]:
    """Group shards by the split in their names or folders. Those with none form the split "all"."""
    files_by_split: dict[str, list[Path]] = {}
    for file in files:
        files_by_split.setdefault(_split_of_shard(file, origin), []).append(file)

    for name, split_files in list(files_by_split.items()):
        folders = sorted({str(file.parent) for file in split_files})
        has_repeated_names = len({file.name for file in split_files}) < len(split_files)
        if len(folders) > 1 and has_repeated_names:
            raise UserError(
                f"{origin} holds '{name}' more than once, in {first_few(folders)}. Give one of those folders."
            )
        # Beside test-0000, test_hard-0000 is a separate split.
        prefixes = {file: _SHARD_NUMBER.sub("", file.stem) for file in split_files}
        shortest = min(prefixes.values(), key=len)
        for file, prefix in prefixes.items():
            if prefix != shortest and prefix.startswith(shortest) and split_word(shortest):
                split_files.remove(file)
                files_by_split.setdefault(prefix, []).append(file)
    return files_by_split


def _split_of_shard(file: Path, origin: Path) -> str:
    """Return the split's word in a shard's name, or else in its nearest folder below `origin`, or else "all"."""
    is_below_origin = file != origin and file.is_relative_to(origin)
    names = file.relative_to(origin).parts if is_below_origin else (file.name,)
    for name in reversed(names):
        word = split_word(name)
        if word:
            return word
    return "all"


def _list_splits(
    splits: Mapping[str, Any],
    list_split: Callable[..., Listing],
    origin: Path | str,
    config: DataConfig,
    prefer_test: bool,
) -> Listings:
    """Choose the training and evaluation splits by name, and list each of them with `list_split`."""
    train_name, val_name = choose_train_and_val(splits, prefer_test)
    train = list_split(train_name, splits[train_name], origin, config, train=None) if train_name else None
    val = list_split(val_name, splits[val_name], origin, config, train=train) if val_name else None
    unused = [name for name in splits if name not in (train_name, val_name)]
    return Listings(train, val, unused_split_notes(unused, origin))


def add_labels_and_membership(
    listing: Listing, columns: Columns, headers: Sequence[str], config: DataConfig, train: Listing | None
) -> None:
    """Fill in a listing's labels, splits, folds and groups from `columns`. `headers` names all of its columns."""
    listing.membership, columns = read_membership(columns, headers, config, listing.origin)
    train_columns = train.label_columns if train else None
    label_columns = choose_label_columns(columns, headers, config, listing.origin, train_columns=train_columns)
    # -1 stands for the hidden label of a test image.
    if label_columns is None or set(label_columns.labels) <= {(), ("-1",)}:
        return
    listing.labels = label_columns.labels
    listing.label_columns = label_columns
    listing.multi_label = label_columns.multi_label
