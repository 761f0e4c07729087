"""Which images are trained on and which are scored, so that a model is never scored unawares on its own."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vitpe.data.class_map import outputs_by_name
from vitpe.data.config import DataConfig
from vitpe.data.images.files import ImageFiles
from vitpe.data.split import DatasetSplits, Holdout, Split
from vitpe.errors import UserError
from vitpe.image_record import ImageRecord, among, places_of

DEFAULT_HOLDOUT = 0.1


class Memory(NamedTuple):
    """What a model knows of the data that it was trained on."""

    images: ImageRecord = ImageRecord()
    classes: Sequence[str] = ()


def choose_splits(
    splits: DatasetSplits, config: DataConfig, need_both: bool, memory: Memory | None = None
) -> DatasetSplits:
    """Apply the holdout and the limits.

    A set with one split is cut in two if `need_both`, or if `memory` has cut it before. Otherwise all of it is scored.
    """
    train, val, notes, holdout = splits.train, splits.val, splits.notes, None
    whole, share, memory = train or val, config.holdout, memory or Memory()
    assert whole is not None
    if not share and not (train and val):
        share = memory.images.share if _was_cut(whole, memory.images) else DEFAULT_HOLDOUT * need_both
    if share:
        holdout, line = _hold_out(whole, share, config.seed, memory, splits.classes)
        train, val, notes = holdout.rest, holdout.held, (*notes, line)
    elif val is None:
        train, val = None, train
    if not val or (holdout and not train):
        raise UserError(f"{config.dataset} has too few images to score. It needs two or more of each class.")
    train = train and train.balanced_subset(config.limit_train, config.seed)
    val = val.balanced_subset(config.limit_val, config.seed)
    return replace(splits, train=train, val=val, notes=notes, holdout=holdout)


def record_of(splits: DatasetSplits, seed: int, before: ImageRecord) -> ImageRecord:
    """For a model that trains on these splits."""
    assert splits.train is not None and splits.val is not None
    record = ImageRecord(splits.train.signatures, splits.val.signatures, seed=seed)
    if cut := splits.holdout:
        spared = np.setdiff1d(cut.rest.signatures, record.trained)
        record = replace(record, held=cut.held.signatures, spared=spared, share=cut.share)
    return record.having_learned(np.concatenate([before.trained, before.other]))


def as_recorded(split: Split, recorded: np.ndarray) -> Split:
    """The very images of a record, in its order. The error says what differs."""
    places = places_of(recorded, split.signatures)
    lost, new = len(recorded) - len(places), np.setdiff1d(np.arange(len(split)), places)
    changes = [f"{lost:,} of its {len(recorded):,} images gone or changed"] * bool(lost)
    changes += [f"{len(new):,} new, such as {split.images.name(new[0])}"] if len(new) else []
    if changes:
        raise UserError(f"'{split.name}' has {', and '.join(changes)}")
    return split if (places == np.arange(len(split))).all() else split.take(places)


def shared_images_warning(train: Split, val: Split) -> list[str]:
    shared = np.flatnonzero(among(val.signatures, train.signatures))
    if not len(shared):
        return []
    return [
        f"Warning: {len(shared):,} of the {len(val):,} images of '{val.name}' are also among the training images, "
        f"such as {val.images.name(shared[0])}, so its scores will be too high. vitpe check lists them."
    ]


def _was_cut(whole: Split, record: ImageRecord) -> bool:
    """Whether this is mostly the split from which the record's holdout came, with images of both its parts."""
    if not len(record.held):
        return False
    held, rest = (among(whole.signatures, part) for part in (record.held, np.append(record.trained, record.spared)))
    return bool(held.any() and (rest & ~held).any() and (held | rest).mean() > 0.5)


def _hold_out(whole: Split, share: float, seed: int, memory: Memory, classes: Sequence[str]) -> tuple[Holdout, str]:
    record, line = memory.images, f"Holding out {share:.0%} of each class of '{whole.name}' to score"
    kept, new = np.empty(0, np.int64), np.ones(len(whole), bool)
    if (share, seed) == (record.share, record.seed):
        new = ~np.isin(whole.signatures, np.concatenate([record.trained, record.spared, record.held]))
        kept = places_of(record.held, whole.signatures)
    if new.all():
        held = np.flatnonzero(whole.draw(share, seed, None if record else _as_once_spelt(whole, classes, memory)))
        line += f", with data.seed {seed}."
    else:
        drawn = whole.draw(share, seed)
        # The draw tells which of an image's copies was held out, as long as their names last.
        if np.array_equal(whole.signatures[drawn & ~new], whole.signatures[kept]):
            kept = np.flatnonzero(drawn & ~new)
        held = np.concatenate([kept, np.flatnonzero(drawn & new)])
        line += ": the images that the model's run held out"
        line += f", and {len(held) - len(kept):,} of {new.sum():,} new ones." if new.any() else "."
    rest = np.setdiff1d(np.arange(len(whole)), held)
    return Holdout(whole.take(rest), whole.take(held, "holdout"), share), line


def _as_once_spelt(whole: Split, classes: Sequence[str], memory: Memory) -> Callable[[int], bytes] | None:
    """With no record, the draw follows the paths. So a class folder counts under the name that the model knows."""
    found = zip(classes, outputs_by_name(classes, memory.classes, {}), strict=True)
    old = {os.fsencode(name): os.fsencode(memory.classes[at]) for name, at in found if at is not None}
    if not isinstance(whole.images, ImageFiles) or all(now == then for now, then in old.items()):
        return None
    return lambda index: b"/".join(old.get(part, part) for part in whole.images.identity(index).split(b"/"))
