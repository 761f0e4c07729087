"""From the `data` section to the splits that a command uses."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitpe import ranks
from vitpe.data.config import DataConfig
from vitpe.data.readers.label_files import read_class_list
from vitpe.data.readers.named import NAMES, find_named, read_path
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError, did_you_mean, first_few, require_range

DEFAULT_HOLDOUT = 0.1


def locate(dataset: str | None, root: str = "") -> str:
    """A data set's name, or its absolute path. `root` may bear the name of the set that it holds."""
    if not dataset:
        raise UserError(f"No data is named. Add --data.dataset with a folder's path or one of: {', '.join(NAMES)}.")
    folder = Path(dataset).expanduser()
    if dataset in NAMES:
        if folder.is_dir() and folder.absolute() != Path(root).expanduser().absolute():
            raise UserError(
                f"'{dataset}' is both a data set's name and a folder here. "
                f"Write ./{dataset} for the folder, or run from elsewhere for the named set."
            )
        return dataset
    if not folder.is_dir():
        raise UserError(
            f"There is no folder '{dataset}'.{did_you_mean(dataset, NAMES)} "
            f"data.dataset takes a folder's path or one of: {', '.join(NAMES)}."
        )
    return str(folder.resolve())


def find(config: DataConfig) -> Path:
    """The folder that holds the data. A named set is downloaded if need be."""
    dataset = locate(config.dataset, config.root)
    return find_named(dataset, Path(config.root).expanduser().absolute()) if dataset in NAMES else Path(dataset)


def read_dataset(config: DataConfig) -> DatasetSplits:
    """The data as it is stored, cut down to `data.classes`."""
    splits = ranks.first_then_rest(lambda: read_path(find(config)))
    splits = replace(splits, location=locate(config.dataset, config.root))
    return splits if config.classes is None else _with_classes(splits, _chosen_classes(config, splits.classes))


def read_test_split(config: DataConfig, classes: Sequence[str]) -> Split | None:
    """The labelled split that is not for training, `test` before `val`, with labels that index `classes`."""
    splits = _with_classes(read_path(find(config), prefer_test=True), classes)
    usable = splits.train and splits.val and splits.val.labelled
    return splits.val.balanced_subset(config.limit_val, config.seed) if usable and splits.val else None


def read_training_dataset(config: DataConfig) -> DatasetSplits:
    """As `read_dataset`, with labels on every image that training would use."""
    splits = read_dataset(config)
    val = splits.val
    if splits.train and val and val.name.lower().startswith("test") and not val.labelled:
        # Competitions publish their test images without labels.
        notes = (*splits.notes, f"'{val.name}' has no labels, so it is not used.")
        splits = replace(splits, val=None, notes=notes)
    for split in (splits.train, None if config.holdout and splits.train else splits.val):
        if split:
            require_labels(split)
    if len(splits.classes) < 2:
        raise UserError(f"{config.dataset} has one class, {splits.classes[0]}. Training needs two.")
    return splits


def choose_splits(splits: DatasetSplits, config: DataConfig, need_both: bool) -> DatasetSplits:
    """Apply the holdout and the limits.

    A set with one split is cut in two if `need_both`; otherwise, all of it is the split to score.
    """
    train, val, notes = splits.train, splits.val, splits.notes
    if config.holdout or (need_both and (train is None or val is None)):
        whole, share = train or val, config.holdout or DEFAULT_HOLDOUT
        assert whole is not None
        train, val = whole.stratified_split(share, config.seed, "holdout")
        notes += (f"Holding out {share:.0%} of each class of '{whole.name}' to score, with data.seed {config.seed}.",)
    elif val is None:
        train, val = None, train
    if not val:
        raise UserError(f"{config.dataset} has too few images to score. It needs two or more of each class.")
    train = train and train.balanced_subset(config.limit_train, config.seed)
    return replace(splits, train=train, val=val.balanced_subset(config.limit_val, config.seed), notes=notes)


def require_labels(split: Split) -> None:
    if not split.labelled:
        raise UserError(
            f"The images in {split.images.location} have no labels. Put them in one folder per class, or add a file "
            f"{Path(split.images.location).name}.txt beside that folder "
            "with an image's name and its class on each line."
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
