"""From the `data` section to the splits that a command uses."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from vitpe import ranks
from vitpe.data.config import DataConfig
from vitpe.data.readers.label_files import read_class_list
from vitpe.data.readers.named import NAMES, read_named, read_path
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError, did_you_mean, first_few, require_range

DEFAULT_HOLDOUT = 0.1


def locate(dataset: str | None) -> str:
    """A data set's name, or its absolute path."""
    if not dataset:
        raise UserError(f"No data is named. Add --data.dataset with a folder's path or one of: {', '.join(NAMES)}.")
    folder = Path(dataset).expanduser()
    if dataset in NAMES:
        if folder.is_dir():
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


def read_dataset(config: DataConfig) -> DatasetSplits:
    """The data as it is stored, cut down to `data.classes`."""
    dataset = locate(config.dataset)
    root = Path(config.root).expanduser().absolute()
    splits = ranks.first_then_rest(lambda: read_named(dataset, root) if dataset in NAMES else read_path(Path(dataset)))
    if config.classes is None:
        return splits
    kept = {name: index for index, name in enumerate(_chosen_classes(config, splits.classes))}
    return splits.relabelled(list(kept), [kept.get(name, -1) for name in splits.classes])


def read_training_dataset(config: DataConfig) -> DatasetSplits:
    """As `read_dataset`, with labels on every image that a run would use."""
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
            f"The images in {split.folder} have no labels. Put them in one folder per class, or add a file "
            f"{Path(split.folder).name}.txt beside that folder with an image's name and its class on each line."
        )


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
