"""From the `data` section to the splits that a command uses."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.readers import hugging_face, shards
from vitpe.data.readers.formats import read_path
from vitpe.data.readers.named import NAMES, are_known_to_allow_flips, find_named
from vitpe.data.readers.split_columns import SplitError
from vitpe.data.readers.split_names import role
from vitpe.data.readers.table_files import SUFFIXES, LabelError, read_class_list
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError, did_you_mean, first_few, require_range
from vitpe.utils import distributed
from vitpe.utils.private_paths import is_token, public_name
from vitpe.utils.settings import Settings, to_jsonable


def locate(dataset: str | None, root: str = "") -> str:
    """A data set's name, or its absolute path. `root` may bear the name of the set that it holds."""
    if not dataset:
        raise UserError(f"No data is named. Add --data.dataset with a folder's path or one of: {', '.join(NAMES)}.")
    if is_token(dataset):
        raise UserError(
            f"The model was trained on '{public_name(dataset)}', on another machine. Name the data with --data.dataset."
        )
    folder = Path(dataset).expanduser()
    if dataset in NAMES:
        if folder.is_dir() and folder.absolute() != Path(root).expanduser().absolute():
            raise UserError(
                f"'{dataset}' is both a data set's name and a folder here. "
                f"Write ./{dataset} for the folder, or run from elsewhere for the named set."
            )
        return dataset
    if folder.exists() or shards.expand(folder):
        # In the Hub's cache, a file is a link to one with no name.
        return str(folder.resolve() if folder.is_dir() else folder.absolute().parent.resolve() / folder.name)
    # A mistyped folder looks like an id on the Hub, but its parent exists.
    if (
        re.fullmatch(r"\w[\w.-]*/[\w.:@-]+", dataset)
        and not folder.parent.is_dir()
        and folder.suffix not in (*SUFFIXES, ".tar")
    ):
        return dataset
    raise UserError(
        f"There is no folder '{dataset}'.{did_you_mean(dataset, NAMES)} data.dataset takes the path of a folder, "
        f"a table or shards, a Hugging Face id with its owner, or one of: {', '.join(NAMES)}."
    )


def fetch(config: DataConfig) -> Path | str:
    """The data's path, or its id on the Hub. It is downloaded if need be."""
    dataset = locate(config.dataset, config.root)
    if dataset in NAMES:
        return find_named(dataset, Path(config.root).expanduser().absolute())
    if Path(dataset).is_absolute():
        return Path(dataset)
    hugging_face.download(dataset)
    return dataset


def with_full_paths(config: DataConfig) -> DataConfig:
    """So that it means the same from any folder."""
    config = replace(config, dataset=locate(config.dataset, config.root))
    if config.label_file is None or config.label_file == "none":
        return config
    if not (table := Path(config.label_file).expanduser()).is_file():
        raise UserError(f"data.label_file is {table}, but there is no such file.")
    return replace(config, label_file=str(table.absolute().parent.resolve() / table.name))


def _read(config: DataConfig, prefer_test: bool = False) -> DatasetSplits:
    config = with_full_paths(config)
    assert config.dataset is not None
    if config.dataset in NAMES or Path(config.dataset).is_absolute():
        splits = read_path(Path(fetch(config)), config, prefer_test)
    else:
        splits = hugging_face.read_hub(config.dataset, config, prefer_test)
    if config.label_file not in (None, "none") and not any(
        f"Read {config.label_file}:" in line for line in splits.notes
    ):
        raise UserError(f"data.label_file is {config.label_file}, but {config.dataset} took no labels from it.")
    if config.group_column not in (None, "none") and not any(
        split and split.groups is not None for split in (splits.train, splits.val)
    ):
        raise UserError(f"data.group_column is '{config.group_column}', but {config.dataset} has no such column.")
    allows_flip = splits.allows_flip or are_known_to_allow_flips(splits.classes)
    return replace(splits, location=config.dataset, allows_flip=allows_flip)


def read_dataset(config: DataConfig) -> DatasetSplits:
    """The data as it is stored, cut down to `data.classes`."""
    splits = distributed.rank_zero_first(lambda: _read(config))
    return splits if config.classes is None else _with_classes(splits, _chosen_classes(config, splits.classes))


def read_images(config: DataConfig) -> DatasetSplits:
    """As `read_dataset`, for a job that needs no labels, and so is not stopped by a table that cannot be read."""
    with suppress(LabelError, SplitError):
        return read_dataset(config)
    config = replace(config, label_file="none")
    with suppress(SplitError):
        return read_dataset(config)
    return read_dataset(replace(config, split_column=False, val_fold=None, group_column="none"))


def read_test_split(config: DataConfig, classes: Sequence[str]) -> Split | None:
    """The labelled split that is not for training, `test` before `val`, with labels that index `classes`."""
    splits = _with_classes(_read(config, prefer_test=True), classes)
    usable = splits.train and splits.val and splits.val.labelled
    return splits.val.balanced_subset(config.limit_val, config.seed) if usable and splits.val else None


def read_training_dataset(config: DataConfig) -> DatasetSplits:
    """As `read_dataset`, with labels on every image that training would use."""
    splits = read_dataset(config)
    val = splits.val
    if splits.train and val and role(val.name) == "test" and not val.labelled:
        # Competitions publish their test images without labels.
        notes = (*splits.notes, f"'{val.name}' has no labels, so it is not used.")
        splits = replace(splits, val=None, notes=notes)
    for split in (splits.train, None if config.holdout and splits.train else splits.val):
        if split:
            require_labels(split, splits.notes)
    if len(splits.classes) < 2:
        raise UserError(f"{config.dataset} has one class, {splits.classes[0]}. Training needs two.")
    return splits


def require_labels(split: Split, notes: Sequence[str] = ()) -> None:
    if not split.labelled:
        raise UserError(
            f"The images in {split.images.location} have no labels. Put them in one folder per class, or add a file "
            f"{Path(split.images.location).name}.txt beside that folder "
            "with an image's name and its class on each line." + "".join(f"\n{line}" for line in notes)
        )


def _with_classes(splits: DatasetSplits, classes: Sequence[str]) -> DatasetSplits:
    kept = {name: index for index, name in enumerate(classes)}
    return splits.relabelled(classes, [kept.get(name, -1) for name in splits.classes])


def _chosen_classes(config: DataConfig, known: tuple[str, ...]) -> list[str]:
    if isinstance(config.classes, int):
        require_range("data.classes", config.classes, 1)
        wanted = {
            known[index] for index in np.random.default_rng(config.seed).permutation(len(known))[: config.classes]
        }
    elif isinstance(config.classes, str):
        wanted = set(read_class_list(Path(config.classes).expanduser(), known))
    else:
        wanted = set(config.classes or ())
    if not wanted:
        raise UserError("data.classes names no class. Name some, or leave it unset for all.")
    if strangers := sorted(wanted - set(known)):
        raise UserError(
            f"data.classes names classes that {config.dataset} lacks: {first_few(strangers)}. "
            f"Its classes are {first_few(known)}."
        )
    return [name for name in known if name in wanted]


def data_settings(data: Any) -> Settings:
    """Checked at once, before any model is downloaded."""
    if isinstance(data, str | os.PathLike):
        data = {"dataset": data}
    elif callable(getattr(data, "settings", None)):
        data = data.settings()
    elif not isinstance(data, Mapping | None):
        raise UserError(
            f"data is a folder, a data set's name or one of vitpe's datamodules, not a {type(data).__name__}. "
            "Each size is cut from the images themselves, which a loader has resized already."
        )
    settings = to_jsonable(dict(data or {}))
    if "dataset" in settings:
        locate(settings["dataset"], settings.get("root") or "")
    return settings
