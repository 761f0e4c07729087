"""Turn a `DataConfig` into splits: locate the dataset, run the reader for its format, and assemble the result."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.in_memory import dataset_name, find_datasets, holds_data, is_in_memory, to_dataset_setting
from vitpe.data.readers import folders, named, shards, torch_datasets
from vitpe.data.readers.assemble import Listings, assemble
from vitpe.data.readers.parsing import LABEL_FILE_SUFFIXES, LabelError, read_class_list
from vitpe.data.readers.split_detection import SplitError, split_role
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError, did_you_mean, first_few, require_range
from vitpe.utils import distributed
from vitpe.utils.private_paths import is_path_token, public_name
from vitpe.utils.settings import Settings, to_jsonable

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.:@-]+")


def read_dataset(config: DataConfig) -> DatasetSplits:
    """Return the dataset's splits as they are stored, with only the classes that `data.classes` keeps."""
    splits = distributed.rank_zero_first(lambda: _read_splits(config))
    if config.classes is None:
        return splits
    return _keep_classes(splits, _choose_classes(config, splits.classes))


def _read_splits(config: DataConfig, prefer_test: bool = False) -> DatasetSplits:
    """Read the splits with all of their classes.

    Args:
        config: The `data` settings.
        prefer_test: If the dataset has both a validation and a test split, return the test split as `val`. It means
            the same throughout this package.
    """
    config = with_absolute_paths(config)
    assert config.dataset is not None
    if is_in_memory(config.dataset):
        listings = torch_datasets.read_datasets(config.dataset, config, prefer_test)
    elif _is_hub_id(config.dataset):
        listings = shards.read_hub(config.dataset, config, prefer_test)
    else:
        path = Path(fetch_dataset(config))
        # CIFAR and the built-in sample are arrays whose labels are numbered already.
        arrays = named.read_arrays(path)
        if arrays is not None:
            return _finalize(arrays, config, label_sources=[])
        listings = read_path(path, config, prefer_test)
    splits = assemble(listings, config, prefer_test)
    return _finalize(splits, config, listings.label_sources())


def read_path(path: Path, config: DataConfig, prefer_test: bool = False) -> Listings:
    """List the splits of a folder, a file or a pattern of shards, with the reader for its format."""
    if path.is_file():
        files = [path]
    elif not path.is_dir():
        files = shards.expand_pattern(path)
    elif shards.is_saved_dataset(path):
        return shards.read_saved_dataset(path, config, prefer_test)
    else:
        # Images come before shards, since the archive that they were unpacked from may still be there.
        files = [] if folders.contains_images(path) else shards.find_shards(path)
        if not files:
            return folders.read_folder(path, config, prefer_test)

    suffix = files[0].suffix.lower()
    if suffix == ".tar":
        return shards.read_webdataset(files, path, config, prefer_test)
    if suffix == ".parquet" and shards.parquet_has_images(files[0]):
        return shards.read_parquet(files, path, config, prefer_test)
    if suffix in LABEL_FILE_SUFFIXES and len(files) == 1:
        return folders.read_listed_images(files[0], config)
    raise UserError(
        f"vitpe cannot read {path} as data. Give a folder, one label file ({', '.join(LABEL_FILE_SUFFIXES)}), "
        "parquet files or plain .tar shards. Unpack an archive, and save a spreadsheet as CSV."
    )


def _finalize(splits: DatasetSplits, config: DataConfig, label_sources: Collection[str]) -> DatasetSplits:
    """Check that the user's label file and group column were used, and fill in `location` and `allows_flip`."""
    assert config.dataset is not None
    if config.label_file not in (None, "none") and config.label_file not in label_sources:
        raise UserError(
            f"data.label_file is {config.label_file}, but {dataset_name(config.dataset)} took no labels from it."
        )
    has_groups = any(split.groups is not None for split in (splits.train, splits.val) if split)
    if config.group_column not in (None, "none") and not has_groups:
        raise UserError(
            f"data.group_column is '{config.group_column}', but {dataset_name(config.dataset)} has no such column."
        )
    allows_flip = splits.allows_flip or named.are_flip_invariant(splits.classes)
    return replace(splits, location=config.dataset, allows_flip=allows_flip)


def read_training_dataset(config: DataConfig) -> DatasetSplits:
    """Read the dataset, and require two classes and a label for every image that training would use."""
    splits = read_dataset(config)
    if splits.train and splits.val and split_role(splits.val.name) == "test" and not splits.val.has_labels:
        # Competitions publish their test images without labels.
        notes = (*splits.notes, f"'{splits.val.name}' has no labels, so it is not used.")
        splits = replace(splits, val=None, notes=notes)
    if splits.train:
        require_labels(splits.train, splits.notes)
    holdout_replaces_val = bool(config.holdout and splits.train)
    if splits.val and not holdout_replaces_val:
        require_labels(splits.val, splits.notes)
    if not splits.classes:
        raise UserError(
            f"{dataset_name(config.dataset)} has no classes, since none of its images has a label. Training needs two."
        )
    if len(splits.classes) == 1:
        raise UserError(f"{dataset_name(config.dataset)} has one class, {splits.classes[0]}. Training needs two.")
    return splits


def read_images(config: DataConfig) -> DatasetSplits:
    """Read the dataset for a job that needs no labels, which an unreadable or ambiguous label file must not stop."""
    with suppress(LabelError, SplitError):
        return read_dataset(config)
    without_labels = replace(config, label_file="none")
    with suppress(SplitError):
        return read_dataset(without_labels)
    return read_dataset(replace(without_labels, split_column=False, val_fold=None, group_column="none"))


def read_test_split(config: DataConfig, classes: Sequence[str]) -> Split | None:
    """Return the labelled test split, or else the validation split, with labels that index `classes`.

    The result is None unless the dataset has a training split too.
    """
    splits = _keep_classes(_read_splits(config, prefer_test=True), classes)
    if not (splits.train and splits.val and splits.val.has_labels):
        return None
    return splits.val.balanced_subset(config.limit_val, config.seed)


def require_labels(split: Split, notes: Sequence[str] = ()) -> None:
    """Raise a `UserError` if the split has no labels. The `notes` on how it was read are added to the message."""
    if split.has_labels:
        return
    folder = split.images.location
    if not split.images.is_encoded:
        raise UserError(f"The images of {folder} have no labels. Pass a dataset of (image, label), or leave it out.")
    message = (
        f"The images in {folder} have no labels. Put them in one folder per class, or add a file "
        f"{Path(folder).name}.txt beside that folder with an image's name and its class on each line."
    )
    raise UserError("\n".join([message, *notes]))


def locate_dataset(dataset: str | None, root: str = "") -> str:
    """Check a value of `data.dataset`, and return it as a dataset's name, an absolute path, a Hub id or a token.

    Args:
        dataset: What the user gave.
        root: `data.root`. Unlike any other folder here, it may have the name of the dataset that it holds.
    """
    names = ", ".join(named.DATASET_NAMES)
    if not dataset:
        raise UserError(f"No data is named. Add --data.dataset with a folder's path or one of: {names}.")
    if is_in_memory(dataset):
        find_datasets(dataset)
        return dataset
    if is_path_token(dataset):
        raise UserError(
            f"The model was trained on '{public_name(dataset)}', on another machine. Name the data with --data.dataset."
        )

    path = Path(dataset).expanduser()
    if dataset in named.DATASET_NAMES:
        if path.is_dir() and path.absolute() != Path(root).expanduser().absolute():
            if named.is_unpacked_in(dataset, path):
                return str(path.resolve())
            raise UserError(
                f"'{dataset}' is both a dataset's name and a folder here. Add --data.dataset ./{dataset} for the "
                "folder, or rename the folder for the named dataset."
            )
        return dataset
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or shards.expand_pattern(path):
        return _absolute_file_path(path)
    # A mistyped folder looks like an id on the Hub, but its parent exists.
    if _HUB_ID.fullmatch(dataset) and not path.parent.is_dir() and path.suffix not in (*LABEL_FILE_SUFFIXES, ".tar"):
        return dataset
    raise UserError(
        f"There is no folder '{dataset}'.{did_you_mean(dataset, named.DATASET_NAMES)} data.dataset takes the path of "
        f"a folder, a label file or shards, a Hugging Face id with its owner, or one of: {names}."
    )


def fetch_dataset(config: DataConfig) -> Path | str:
    """Download the dataset if necessary, and return its path, its Hugging Face id or its token."""
    dataset = locate_dataset(config.dataset, config.root)
    if is_in_memory(dataset):
        return dataset
    if dataset in named.DATASET_NAMES:
        return named.find_or_download(dataset, Path(config.root).expanduser().absolute())
    if _is_hub_id(dataset):
        shards.load_from_hub(dataset)
        return dataset
    return Path(dataset)


def with_absolute_paths(config: DataConfig) -> DataConfig:
    """Return a copy of the config whose `dataset` and `label_file` mean the same from any working directory."""
    config = replace(config, dataset=locate_dataset(config.dataset, config.root))
    if config.label_file is None or config.label_file == "none":
        return config
    label_file = Path(config.label_file).expanduser()
    if not label_file.is_file():
        raise UserError(f"data.label_file is {label_file}, but there is no such file.")
    return replace(config, label_file=_absolute_file_path(label_file))


def data_settings(data: Any) -> Settings:
    """Convert the `data` argument of a public function to settings for the `data` section.

    The dataset is checked at once, so that a mistake in it is reported before any model is downloaded.

    Args:
        data: What `to_dataset_setting` takes, one of vitpe's datamodules, a mapping of settings, or None. Only the
            key `dataset` of a mapping of settings can hold a dataset, so a mapping with one elsewhere is of splits.
    """
    if data is None:
        return {}
    if callable(getattr(data, "settings", None)) and not holds_data(data):
        settings = data.settings()
    elif isinstance(data, Mapping) and not any(holds_data(data[key]) for key in data if key != "dataset"):
        settings = dict(data)
    else:
        settings = {"dataset": data}
    if settings.get("dataset") is not None:
        settings["dataset"] = to_dataset_setting(settings["dataset"])
    settings = to_jsonable(settings)
    if "dataset" in settings:
        locate_dataset(settings["dataset"], settings.get("root") or "")
    return settings


def _is_hub_id(dataset: str) -> bool:
    """Return whether a result of `locate_dataset` is a Hugging Face id."""
    return dataset not in named.DATASET_NAMES and not Path(dataset).is_absolute()


def _absolute_file_path(path: Path) -> str:
    """Resolve a file's folder but keep its name: in the Hub's cache, a file is a link to one with no usable name."""
    return str(path.absolute().parent.resolve() / path.name)


def _choose_classes(config: DataConfig, classes: tuple[str, ...]) -> list[str]:
    """Return the classes that `data.classes` keeps, in the dataset's order."""
    if isinstance(config.classes, int):
        require_range("data.classes", config.classes, 1)
        shuffled = np.random.default_rng(config.seed).permutation(len(classes))
        wanted = {classes[index] for index in shuffled[: config.classes]}
    elif isinstance(config.classes, str):
        wanted = set(read_class_list(Path(config.classes).expanduser(), classes))
    else:
        wanted = set(config.classes or ())
    if not wanted:
        raise UserError("data.classes names no class. Name some, or leave it unset for all.")
    unknown = sorted(wanted - set(classes))
    if unknown:
        raise UserError(
            f"data.classes names classes that {dataset_name(config.dataset)} lacks: {first_few(unknown)}. "
            f"Its classes are {first_few(classes)}."
        )
    return [name for name in classes if name in wanted]


def _keep_classes(splits: DatasetSplits, classes: Sequence[str]) -> DatasetSplits:
    """Renumber the labels to index `classes`, and drop the images of other classes."""
    class_to_index = {name: index for index, name in enumerate(classes)}
    return splits.relabel(classes, [class_to_index.get(name, -1) for name in splits.classes])
