"""Choose which images are trained on and which are scored, and keep a model to that choice.

`choose_splits` draws a holdout by seed. `record_images` lists the outcome in the `ImageRecord` that travels with the
model, so that a later job holds out the same images. `infer_record` works that record out for a model that has none.

The file ends with the seeded draw, which is a stored format, and then with the code that reproduces a draw of format 1.
"""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vitpe.data.classes import find_outputs_by_name
from vitpe.data.config import DataConfig
from vitpe.data.in_memory import dataset_name, is_in_memory
from vitpe.data.readers.split_detection import split_role
from vitpe.data.split import DatasetSplits, Holdout, Split
from vitpe.data.storage import ImageFiles
from vitpe.errors import UserError
from vitpe.utils.image_record import NO_HASH, ImageRecord, is_among, locate_hashes
from vitpe.utils.private_paths import public_name

logger = logging.getLogger(__name__)

DEFAULT_HOLDOUT = 0.1

# Gives the bytes by which an image is shuffled, from its index. See `Split.holdout_key`.
HoldoutKey = Callable[[int], bytes]


def choose_splits(
    splits: DatasetSplits, config: DataConfig, need_both: bool, record: ImageRecord | None = None
) -> DatasetSplits:
    """Apply `data.holdout`, `data.limit_train` and `data.limit_val` to a dataset.

    Args:
        splits: The dataset as it is stored.
        config: The data settings.
        need_both: Cut a dataset that has only one split in two, even without `data.holdout`. Otherwise all of it is
            scored, unless `record` shows that it has been cut before.
        record: The record of the model that will see the images.
    """
    record = record or ImageRecord()
    train = splits.train
    val = splits.val
    whole = train or val
    assert whole is not None

    fraction = config.holdout
    if not fraction and not (train and val):
        if _is_source_of_holdout(whole, record):
            fraction = record.share
        elif need_both:
            fraction = DEFAULT_HOLDOUT

    holdout = None
    notes = splits.notes
    if fraction:
        holdout, note = _hold_out(whole, fraction, config.seed, record)
        train = holdout.train
        val = holdout.val
        notes = (*notes, note)
    elif val is None:
        val = train
        train = None

    if not val or (holdout and not train):
        needs = "images that are not copies of each other"
        if whole.groups is not None:
            needs = "groups, or --data.group_column none"
        raise UserError(
            f"{dataset_name(config.dataset)} has too few images to score. A class needs two or more {needs}."
        )
    if train:
        train = train.balanced_subset(config.limit_train, config.seed)
    val = val.balanced_subset(config.limit_val, config.seed)
    return replace(splits, train=train, val=val, notes=notes, holdout=holdout)


def _is_source_of_holdout(split: Split, record: ImageRecord) -> bool:
    """Return whether this is mostly the split that the record's holdout was cut from, with images of both its parts."""
    if not len(record.held):
        return False
    in_val = is_among(split.content_hashes, record.held)
    in_train = is_among(split.content_hashes, np.append(record.trained, record.spared))
    return bool(in_val.any() and (in_train & ~in_val).any() and (in_val | in_train).mean() > 0.5)


def _hold_out(split: Split, fraction: float, seed: int, record: ImageRecord) -> tuple[Holdout, str]:
    """Cut a split in two, and return the parts with a note that describes them.

    With the record's fraction and seed, the images that it lists stay on their sides.
    """
    is_new = np.ones(len(split), bool)
    if fraction == record.share and seed == record.seed:
        is_new = ~np.isin(split.content_hashes, np.concatenate([record.trained, record.spared, record.held]))

    note = f"Holding out {fraction:.0%} of each class of '{split.name}' to score"
    if is_new.all():
        val_indices = np.flatnonzero(draw_holdout(split, fraction, seed, find_clusters(split)))
        note += f", with data.seed {seed}."
    else:
        val_indices = locate_hashes(record.held, split.content_hashes)
        val_indices = _prefer_format_1_draw(split, record, is_new, val_indices)
        note += ": the images that the model's run held out"
        if is_new.any():
            added = _new_images_to_hold_out(split, record, is_new, val_indices)
            val_indices = np.concatenate([val_indices, added])
            note += f", and {len(added):,} of {is_new.sum():,} new ones"
        note += "."
    if split.groups is not None:
        note += f" In whole groups, that is {len(val_indices):,} of {len(split):,} images."

    train_indices = np.setdiff1d(np.arange(len(split)), val_indices)
    return Holdout(split.take(train_indices), split.take(val_indices, "holdout"), fraction), note


def _new_images_to_hold_out(
    split: Split, record: ImageRecord, is_new: np.ndarray, val_indices: np.ndarray
) -> np.ndarray:
    """Return the indices of the new images that join a recorded holdout. Each follows its copies and its group."""
    clusters = find_clusters(split)
    is_drawn = draw_holdout(split, record.share, record.seed, clusters)
    in_train = ~is_new
    in_train[val_indices] = False
    follows_val = np.isin(clusters, clusters[val_indices])
    follows_train = np.isin(clusters, clusters[in_train])
    return np.flatnonzero(is_new & (is_drawn | follows_val) & ~follows_train)


# ---- A model's record of its images ----


def record_images(splits: DatasetSplits, seed: int, previous: ImageRecord) -> ImageRecord:
    """Return the record of a model that trains on these splits.

    Args:
        splits: What `choose_splits` returned.
        seed: `data.seed`.
        previous: The model's record before this run. What it learned from then stays on record.
    """
    assert splits.train is not None and splits.val is not None
    record = ImageRecord(
        trained=splits.train.content_hashes,
        scored=splits.val.content_hashes,
        learned_pixels=splits.train.pixel_hashes,
        scored_pixels=splits.val.pixel_hashes,
        seed=seed,
    )
    holdout = splits.holdout
    if holdout:
        spared = np.setdiff1d(holdout.train.content_hashes, record.trained)
        record = replace(record, held=holdout.val.content_hashes, spared=spared, share=holdout.fraction)
    return record.with_learned(np.concatenate([previous.trained, previous.other]), previous.learned_pixels)


def restore_recorded_order(split: Split, content_hashes: np.ndarray) -> Split:
    """Return a split's images in the order of a record's hashes. If the images differ, raise an error that says how."""
    indices = locate_hashes(content_hashes, split.content_hashes)
    num_missing = len(content_hashes) - len(indices)
    new_indices = np.setdiff1d(np.arange(len(split)), indices)
    changes = []
    if num_missing:
        changes.append(f"{num_missing:,} of its {len(content_hashes):,} images gone or changed")
    if len(new_indices):
        changes.append(f"{len(new_indices):,} new, such as {split.images.name(new_indices[0])}")
    if changes:
        raise UserError(f"'{split.name}' has {', and '.join(changes)}")
    if np.array_equal(indices, np.arange(len(split))):
        return split
    return split.take(indices)


def infer_record(
    splits: DatasetSplits, config: DataConfig, trained_with: Mapping[str, Any], model_classes: Sequence[str]
) -> ImageRecord:
    """Work out the record of a model that has none, such as an export from another machine, from its settings.

    Data with the model's classes is taken for a copy of the model's dataset if it has the same name, or if the model
    was scored on a holdout and the data is cut as well.

    Args:
        splits: The dataset as it is stored.
        config: The data settings of this job.
        trained_with: The data settings of the model's run.
        model_classes: The names of the model's outputs.
    """
    whole = splits.train or splits.val
    assert whole is not None
    outputs = find_outputs_by_name(splits.classes, model_classes, descriptions={})
    has_model_classes = bool(outputs) and None not in outputs
    has_two_splits = bool(splits.train and splits.val)
    may_be_cut = bool(config.holdout) or not has_two_splits

    path = Path(splits.location)
    trained_name = public_name(trained_with.get("dataset") or "")
    is_copy_of_dataset = has_model_classes and has_two_splits and path.name == trained_name
    is_same_dataset = is_copy_of_dataset or splits.location == trained_with.get("dataset")
    is_split_of_dataset = has_model_classes and not has_two_splits and path.parent.name == trained_name

    if trained_with.get("holdout"):
        if may_be_cut and (is_same_dataset or has_model_classes):
            _warn_if_drawn_differently(whole, splits.location, trained_with.get("dataset") or "")
            return _redraw_record(whole, trained_with, splits.classes, model_classes, outputs)
        return ImageRecord()
    if may_be_cut and (is_same_dataset or (is_split_of_dataset and split_role(path.name) == "train")):
        return ImageRecord(trained=whole.content_hashes, learned_pixels=whole.pixel_hashes)
    if is_same_dataset or (is_split_of_dataset and split_role(path.name) == "val"):
        return ImageRecord(scored=(splits.val or whole).content_hashes)
    return ImageRecord()


def _warn_if_drawn_differently(split: Split, location: str, trained_on: str) -> None:
    """Warn if one holdout may be drawn by the images' names, and the other, of a dataset in memory, by their pixels."""
    if is_in_memory(trained_on):
        is_drawn_alike = public_name(trained_on) == public_name(location)
    else:
        is_drawn_alike = not split.images.is_known_by_pixels
    if not is_drawn_alike:
        logger.warning(
            f"The model has no record of its images, and its holdout was drawn from {public_name(trained_on)}. If "
            "these are the same pictures in another form, some that are scored may have been trained on."
        )


def _redraw_record(
    split: Split,
    trained_with: Mapping[str, Any],
    classes: Sequence[str],
    model_classes: Sequence[str],
    outputs: Sequence[int | None],
) -> ImageRecord:
    """Draw a run's holdout again, and return its record. `outputs` has each class's index in `model_classes`."""
    fraction = trained_with["holdout"]
    seed = trained_with.get("seed", 0)
    renames = {name: model_classes[output] for name, output in zip(classes, outputs, strict=True) if output is not None}
    key = _key_with_renamed_folders(split, renames)
    if _is_format_1(trained_with):
        in_val = _draw_format_1_holdout(split, fraction, seed, key)
    else:
        in_val = draw_holdout(split, fraction, seed, find_clusters(split), key)

    lacks_a_model_class = len(set(outputs) - {None}) < len(model_classes)
    if lacks_a_model_class and split.has_labels and not split.multi_label:
        # A class that has been renamed is drawn differently, so any of its images may have been trained on.
        is_known_class = np.array([output is not None for output in outputs])
        in_val &= is_known_class[split.labels]
    return ImageRecord(
        trained=split.content_hashes[~in_val],
        scored=split.content_hashes[in_val],
        held=split.content_hashes[in_val],
        learned_pixels=split.pixel_hashes[~in_val],
        share=fraction,
        seed=seed,
    )


def _key_with_renamed_folders(split: Split, renames: Mapping[str, str]) -> HoldoutKey | None:
    """Return a key that spells each class folder as the model does, or None if that changes nothing.

    The draw follows the files' paths, so a folder that was `cat` in the model's run must not count as `Cat`.
    """
    encoded = {os.fsencode(name): os.fsencode(model_name) for name, model_name in renames.items() if name != model_name}
    if not encoded or not isinstance(split.images, ImageFiles):
        return None

    def key(index: int) -> bytes:
        parts = split.images.holdout_key(index).split(b"/")
        return b"/".join(encoded.get(part, part) for part in parts)

    return key


# ---- The seeded draw. A run that has no record of its images depends on it, so it must never change. ----


def draw_holdout(
    split: Split, fraction: float, seed: int, clusters: np.ndarray | None = None, key: HoldoutKey | None = None
) -> np.ndarray:
    """Return a mask of `fraction` of every class: at least one image of a class that has two, and never all.

    The images are shuffled by a hash of the seed and of each one's name or pixels. So dropping some classes, or adding
    a few files, leaves most images on their sides.

    Args:
        split: The images to draw from.
        fraction: How much of each class to hold out.
        seed: `data.seed`.
        clusters: From `find_clusters`. A cluster stays on one side, and the fraction is then approximate.
        key: What each image is shuffled by, in place of the source's `holdout_key`.
    """
    key = key or split.holdout_key
    salt = f"{seed}/".encode()
    digests = [hashlib.sha256(salt + key(index)).digest() for index in range(len(split))]
    order = np.argsort(digests, kind="stable")
    _, labels, counts = np.unique(split.strata()[order], return_inverse=True, return_counts=True)
    quotas = np.minimum(np.maximum((counts * fraction).round(), 1), counts - 1)

    if clusters is not None and len(np.unique(clusters)) < len(split):
        chosen = _choose_clusters(clusters[order].tolist(), labels.tolist(), quotas.tolist())
        return np.isin(clusters, list(chosen))
    in_val = np.empty(len(split), bool)
    in_val[order] = split.ranks_within_class(order) < quotas[labels]
    return in_val


def find_clusters(split: Split) -> np.ndarray:
    """Return each image's cluster: the lowest index among the images that it must stay on one side with.

    Two images are joined by equal content, equal pixels or a shared group, or by a chain of those. This is union-find.
    """
    parents = np.arange(len(split))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for hashes in (split.content_hashes, split.pixel_hashes, split.groups):
        if hashes is None:
            continue
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        first_with_hash = first_indices[inverse]
        is_repeat = (first_with_hash != np.arange(len(split))) & (hashes != NO_HASH)
        for index in np.flatnonzero(is_repeat).tolist():
            low, high = sorted((find_root(index), find_root(first_with_hash[index])))
            parents[high] = low
    while (parents != parents[parents]).any():
        parents = parents[parents]
    return parents


def _choose_clusters(clusters: list[int], labels: list[int], quotas: list[float]) -> set[int]:
    """Return the clusters to hold out, taking each in turn if it brings its classes nearer to their quotas.

    Args:
        clusters: Each image's cluster, in shuffled order.
        labels: Each image's class, in the same order.
        quotas: How many images of each class to hold out.
    """
    labels_by_cluster: dict[int, list[int]] = {}
    for cluster, label in zip(clusters, labels, strict=True):
        labels_by_cluster.setdefault(cluster, []).append(label)
    class_sizes = Counter(labels)
    num_held: Counter[int] = Counter()
    chosen = set()

    def hold_unless_a_class_would_leave_training(cluster: int, counts: Counter[int]) -> None:
        if all(num_held[label] + count < class_sizes[label] for label, count in counts.items()):
            chosen.add(cluster)
            num_held.update(counts)

    for cluster, cluster_labels in labels_by_cluster.items():
        counts = Counter(cluster_labels)
        error_without = sum(abs(num_held[label] - quotas[label]) for label in counts)
        error_with = sum(abs(num_held[label] + count - quotas[label]) for label, count in counts.items())
        if error_with < error_without:
            hold_unless_a_class_would_leave_training(cluster, counts)
    # Where every cluster of a class is too large for its quota, the smallest is taken.
    for cluster, cluster_labels in sorted(labels_by_cluster.items(), key=lambda item: len(item[1])):
        if any(not num_held[label] for label in cluster_labels):
            hold_unless_a_class_would_leave_training(cluster, Counter(cluster_labels))
    return chosen


# ---- Format 1, which drew each image alone, whatever its copies and its group ----


def _is_format_1(trained_with: Mapping[str, Any]) -> bool:
    """Return whether a run's data settings were stored by format 1, which had no `group_column`."""
    return "group_column" not in trained_with


def _draw_format_1_holdout(split: Split, fraction: float, seed: int, key: HoldoutKey | None = None) -> np.ndarray:
    """Return the mask of the images that format 1 held out."""
    return draw_holdout(split, fraction, seed, clusters=None, key=key)


def _prefer_format_1_draw(split: Split, record: ImageRecord, is_new: np.ndarray, val_indices: np.ndarray) -> np.ndarray:
    """Return the indices that format 1 draws if they give the recorded holdout, and else `val_indices`.

    Format 1 could hold out one of two equal files. Their hashes cannot tell which, and its draw can, as long as their
    names are unchanged.
    """
    is_drawn = _draw_format_1_holdout(split, record.share, record.seed) & ~is_new
    if np.array_equal(split.content_hashes[is_drawn], split.content_hashes[val_indices]):
        return np.flatnonzero(is_drawn)
    return val_indices
