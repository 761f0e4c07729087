"""Which images are trained on and which are scored, and the record by which a model keeps to that."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vitpe.data.class_map import outputs_by_name
from vitpe.data.config import DataConfig
from vitpe.data.holdout_draw import draw_holdout, find_clusters
from vitpe.data.images.files import ImageFiles
from vitpe.data.readers.split_names import role
from vitpe.data.split import DatasetSplits, Holdout, Split
from vitpe.errors import UserError
from vitpe.utils.image_record import ImageRecord, among, places_of
from vitpe.utils.private_paths import public_name

DEFAULT_HOLDOUT = 0.1


def choose_splits(
    splits: DatasetSplits, config: DataConfig, need_both: bool, record: ImageRecord | None = None
) -> DatasetSplits:
    """Apply the holdout and the limits.

    A set with one split is cut in two if `need_both`, or if a model's `record` has cut it before. Otherwise all of it
    is scored.
    """
    train, val, notes, holdout = splits.train, splits.val, splits.notes, None
    whole, share = train or val, config.holdout
    record = record or ImageRecord()
    assert whole is not None
    if not share and not (train and val):
        share = record.share if _was_cut(whole, record) else DEFAULT_HOLDOUT * need_both
    if share:
        holdout, line = _hold_out(whole, share, config.seed, record)
        train, val, notes = holdout.rest, holdout.held, (*notes, line)
    elif val is None:
        train, val = None, train
    if not val or (holdout and not train):
        needs = "images that are not copies of each other"
        if whole.groups is not None:
            needs = "groups, or --data.group_column none"
        raise UserError(f"{config.dataset} has too few images to score. A class needs two or more {needs}.")
    train = train and train.balanced_subset(config.limit_train, config.seed)
    val = val.balanced_subset(config.limit_val, config.seed)
    return replace(splits, train=train, val=val, notes=notes, holdout=holdout)


def record_of(splits: DatasetSplits, seed: int, before: ImageRecord) -> ImageRecord:
    """Return the record of a model that trains on these splits, and that had the record `before`."""
    assert splits.train is not None and splits.val is not None
    record = ImageRecord(
        splits.train.content_hashes,
        splits.val.content_hashes,
        learned_pixels=splits.train.pixel_hashes,
        scored_pixels=splits.val.pixel_hashes,
        seed=seed,
    )
    if cut := splits.holdout:
        spared = np.setdiff1d(cut.rest.content_hashes, record.trained)
        record = replace(record, held=cut.held.content_hashes, spared=spared, share=cut.share)
    return record.having_learned(np.concatenate([before.trained, before.other]), before.learned_pixels)


def infer_record(
    splits: DatasetSplits, config: DataConfig, trained_with: Mapping[str, Any], model_classes: Sequence[str]
) -> ImageRecord:
    """Work out the record of a model that has none, such as an export from another machine, from its settings.

    Data with the model's classes is taken for a copy of its own if it has the same name, or if the model was scored on
    a holdout and the data is cut as well.

    Args:
        splits: The data as it is stored.
        config: Today's data settings.
        trained_with: The data settings of the model's run.
        model_classes: The names of the model's outputs.
    """
    whole = splits.train or splits.val
    assert whole is not None
    share, seed = trained_with.get("holdout", 0.0), trained_with.get("seed", 0)
    outputs = outputs_by_name(splits.classes, model_classes, {})
    has_its_classes = bool(outputs) and None not in outputs
    name = public_name(trained_with.get("dataset") or "")
    place = Path(splits.location)
    has_two_splits = bool(splits.train and splits.val)
    is_same_set = splits.location == trained_with.get("dataset")
    is_same_set |= has_its_classes and has_two_splits and place.name == name
    is_part_of_it = has_its_classes and not has_two_splits and place.parent.name == name
    is_cut_now = bool(config.holdout) or not has_two_splits
    if not share:
        if is_cut_now and (is_same_set or (is_part_of_it and role(place.name) == "train")):
            return ImageRecord(whole.content_hashes, learned_pixels=whole.pixel_hashes)
        if is_same_set or (is_part_of_it and role(place.name) == "val"):
            return ImageRecord(scored=(splits.val or whole).content_hashes)
        return ImageRecord()
    if not (is_cut_now and (is_same_set or has_its_classes)):
        return ImageRecord()

    # Format 1 drew each image alone.
    clusters = find_clusters(whole) if "group_column" in trained_with else None
    held = draw_holdout(whole, share, seed, clusters, _as_once_spelt(whole, splits.classes, model_classes))
    if len(set(outputs) - {None}) < len(model_classes) and whole.labelled and not whole.multi_label:
        # A class that has been renamed is drawn differently, so any of its images may have been trained on.
        held &= np.array([output is not None for output in outputs])[whole.labels]
    return ImageRecord(
        trained=whole.content_hashes[~held],
        scored=whole.content_hashes[held],
        held=whole.content_hashes[held],
        learned_pixels=whole.pixel_hashes[~held],
        share=share,
        seed=seed,
    )


def as_recorded(split: Split, recorded: np.ndarray) -> Split:
    """The very images of a record, in its order. The error says what differs."""
    places = places_of(recorded, split.content_hashes)
    lost, new = len(recorded) - len(places), np.setdiff1d(np.arange(len(split)), places)
    changes = [f"{lost:,} of its {len(recorded):,} images gone or changed"] * bool(lost)
    changes += [f"{len(new):,} new, such as {split.images.name(new[0])}"] if len(new) else []
    if changes:
        raise UserError(f"'{split.name}' has {', and '.join(changes)}")
    return split if (places == np.arange(len(split))).all() else split.take(places)


def _was_cut(whole: Split, record: ImageRecord) -> bool:
    """Whether this is mostly the split from which the record's holdout came, with images of both its parts."""
    if not len(record.held):
        return False
    held, rest = (among(whole.content_hashes, part) for part in (record.held, np.append(record.trained, record.spared)))
    return bool(held.any() and (rest & ~held).any() and (held | rest).mean() > 0.5)


def _hold_out(whole: Split, share: float, seed: int, record: ImageRecord) -> tuple[Holdout, str]:
    """Return the cut, and a line that describes it. With the record's share and seed, its images keep their sides."""
    line = f"Holding out {share:.0%} of each class of '{whole.name}' to score"
    new = np.ones(len(whole), bool)
    if (share, seed) == (record.share, record.seed):
        new = ~np.isin(whole.content_hashes, np.concatenate([record.trained, record.spared, record.held]))
    if new.all():
        held = np.flatnonzero(draw_holdout(whole, share, seed, find_clusters(whole)))
        line += f", with data.seed {seed}."
    elif new.any():
        kept = _recorded_holdout(whole, record, new)
        joins = _new_images_to_hold_out(whole, record, new, kept)
        held = np.concatenate([kept, joins])
        line += f": the images that the model's run held out, and {len(joins):,} of {new.sum():,} new ones."
    else:
        held = _recorded_holdout(whole, record, new)
        line += ": the images that the model's run held out."
    if whole.groups is not None:
        line += f" In whole groups, that is {len(held):,} of {len(whole):,} images."
    rest = np.setdiff1d(np.arange(len(whole)), held)
    return Holdout(whole.take(rest), whole.take(held, "holdout"), share), line


def _new_images_to_hold_out(whole: Split, record: ImageRecord, new: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return the indices of those that join the holdout `kept`. A new image follows its copies and its group."""
    clusters = find_clusters(whole)
    drawn = draw_holdout(whole, record.share, record.seed, clusters)
    recorded_rest = ~new
    recorded_rest[kept] = False
    joins = new & (drawn | np.isin(clusters, clusters[kept])) & ~np.isin(clusters, clusters[recorded_rest])
    return np.flatnonzero(joins)


def _recorded_holdout(whole: Split, record: ImageRecord, new: np.ndarray) -> np.ndarray:
    """Return the indices of the record's held-out images, in its order."""
    kept = places_of(record.held, whole.content_hashes)
    # Format 1 could hold out one of two equal files. Its draw tells which, as long as their names last.
    drawn = draw_holdout(whole, record.share, record.seed) & ~new
    return np.flatnonzero(drawn) if np.array_equal(whole.content_hashes[drawn], whole.content_hashes[kept]) else kept


def _as_once_spelt(whole: Split, classes: Sequence[str], model_classes: Sequence[str]) -> Callable[[int], bytes] | None:
    """With no record, the draw follows the paths. So a class folder counts under the name that the model knows."""
    found = zip(classes, outputs_by_name(classes, model_classes, {}), strict=True)
    old = {os.fsencode(name): os.fsencode(model_classes[at]) for name, at in found if at is not None}
    if not isinstance(whole.images, ImageFiles) or all(now == then for now, then in old.items()):
        return None
    return lambda index: b"/".join(old.get(part, part) for part in whole.images.identity(index).split(b"/"))
