"""Hugging Face data sets: by their id on the Hub, as `save_to_disk` folders, and as parquet files."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vitpe.data.class_names import name_outputs
from vitpe.data.config import DataConfig
from vitpe.data.images.arrow_rows import ArrowRows
from vitpe.data.readers.assemble import Listing, assemble
from vitpe.data.readers.label_columns import find_column, is_label_header
from vitpe.data.readers.shards import by_split, read_columns
from vitpe.data.readers.split_columns import may_hold_membership
from vitpe.data.readers.split_names import choose_roles, not_used
from vitpe.data.readers.table_files import as_cell
from vitpe.data.split import DatasetSplits
from vitpe.errors import UserError, first_few, first_line, import_extra

MARKERS = ("dataset_dict.json", "state.json")


def download(name: str) -> Any:
    """`name` is owner/name, then perhaps :configuration and @revision."""
    rest, _, revision = name.partition("@")
    repository, _, configuration = rest.partition(":")
    problem = f"There is no folder '{name}', and the Hugging Face Hub did not give a data set of that name"
    return _loaded(
        lambda datasets: datasets.load_dataset(repository, configuration or None, revision=revision or None), problem
    )


def read_hub(name: str, config: DataConfig, prefer_test: bool) -> DatasetSplits:
    return _read(download(name), name, config, prefer_test)


def read_saved(folder: Path, config: DataConfig, prefer_test: bool) -> DatasetSplits:
    saved = _loaded(lambda datasets: datasets.load_from_disk(folder), f"Cannot read {folder}")
    return _read(saved if isinstance(saved, Mapping) else {folder.name: saved}, str(folder), config, prefer_test)


def read_parquet(files: list[Path], origin: Path, config: DataConfig, prefer_test: bool) -> DatasetSplits:
    """A shuffle would decode a whole row group for each image, so the library first copies the files to its cache."""
    groups = by_split(files, origin)
    wanted = {name: list(map(str, groups[name])) for name in choose_roles(groups, prefer_test) if name}
    parts = _loaded(
        lambda datasets: {name: datasets.Dataset.from_parquet(own) for name, own in wanted.items()},
        f"Cannot read {origin}",
    )
    return _read(parts, str(origin), config, prefer_test, groups.keys() - wanted.keys())


def holds_images(file: Path) -> bool:
    """Whether a parquet file holds the images themselves, and not only their names."""
    parquet = import_extra("pyarrow.parquet", "datasets")
    return any(map(_is_image, _loaded(lambda _: parquet.read_schema(file), f"Cannot read {file}")))


def _loaded(load: Callable[[Any], Any], problem: str) -> Any:
    datasets = import_extra("datasets", "datasets")
    try:
        return load(datasets)
    except Exception as error:  # The library passes on whatever the network or the file raised.
        raise UserError(f"{problem}: {first_line(error.__cause__ or error)}") from error


def _is_image(column: Any) -> bool:
    kind = str(column.type)
    return kind in ("binary", "large_binary") or (kind.startswith("struct<") and "bytes:" in kind)


def _read(
    parts: Mapping[str, Any], origin: str, config: DataConfig, prefer_test: bool, unread: Iterable[str] = ()
) -> DatasetSplits:
    chosen = choose_roles(parts, prefer_test)
    train = _listing(chosen[0], parts[chosen[0]], origin, config, None) if chosen[0] else None
    val = _listing(chosen[1], parts[chosen[1]], origin, config, train) if chosen[1] else None
    return assemble(train, val, config, prefer_test, not_used([*parts, *unread], chosen, origin))


def _listing(name: str, dataset: Any, origin: str, config: DataConfig, training: Listing | None) -> Listing:
    names, images = dataset.column_names, [column.name for column in dataset.data.schema if _is_image(column)]
    if config.file_column is not None:
        images = [
            column for column in images if column == find_column(config.file_column, names, "file_column", origin)
        ]
    if len(images) != 1 or not len(dataset):
        problem = (
            f"images in {first_few(images)}. Choose with --data.file_column"
            if len(images) > 1
            else "no column of images"
        )
        raise UserError(f"'{name}' of {origin} has {problem}. Its columns are {first_few(names, 12)}.")
    listing = Listing(name, ArrowRows(f"{origin} ({name})", dataset, images[0], np.arange(len(dataset))), table=origin)

    def class_names(column: str) -> list[str]:
        feature = dataset.features[column]
        return list(getattr(getattr(feature, "feature", feature), "names", ()))

    others = [
        column.name for column in dataset.data.schema if not _is_image(column) and "struct<" not in str(column.type)
    ]
    # A column that the data set itself declares as classes comes before any guess.
    labelling = [column for column in others if class_names(column) or is_label_header(column)]
    if config.label_column is None and labelling:
        first_cells = {column: as_cell(dataset.data.column(column)[0].as_py()) for column in others}
        others = labelling + [column for column in others if may_hold_membership(column, first_cells[column], config)]
    cells = {column: [as_cell(value) for value in dataset.data.column(column).to_pylist()] for column in others}
    for column in filter(class_names, cells):
        cells[column] = ["" if cell == "-1" else cell for cell in cells[column]]
    if config.label_column is None and len(labelling) == 1:
        config = replace(config, label_column=labelling[0])
    chosen = read_columns(listing, cells, names, config, training)
    if chosen is None:
        return listing
    stated = class_names(chosen.columns[0]) if len(chosen.columns) == 1 else []
    # ImageNet's classes go by WordNet id, as in its folders. Two of their words are the same.
    stated = list(name_outputs(len(stated), stated)[0]) if stated else []
    if stated and len(set(stated)) == len(stated):
        listing.classes = stated
        listing.rename({str(number): word for number, word in enumerate(stated)})
    listing.notes.append(f"Read {origin}: images from {images[0]}, labels from {first_few(chosen.columns)}.")
    return listing
