"""The gate through which every score gets its images. It leaves out those that would make the score too high."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.utils.image_record import ImageRecord, among

# A split that loses most of its images is scored only if this many are left.
MIN_IMAGES = 10


class Leak(NamedTuple):
    """Images that a score must not use.

    Attributes:
        hashes: Their signatures, the hashes of their pixels, or those of their groups.
        reason: Completes "images that ...".
        hint: What to do if too few others are left.
    """

    hashes: np.ndarray
    reason: str
    hint: str = "Name other images with --data.dataset."


class NoScore(UserError):
    """Too few images are left for a true score."""


def learned_by(name: str, record: ImageRecord) -> Leak:
    """Return the images that a model was trained, adapted or calibrated on."""
    leak = Leak(record.learned(), f"{name} has learned from")
    if not record.share:
        return leak
    return leak._replace(hint=f"{leak.hint} Its own split is --data.holdout {record.share} --data.seed {record.seed}.")


def selected_by(name: str, record: ImageRecord) -> Leak:
    """Return the validation images by which a checkpoint was found to be a run's best."""
    hint = "Score the run's last weights, or name other images with --data.dataset."
    return Leak(np.concatenate([record.scored, record.scored_pixels]), f"chose the weights of {name}", hint)


def copies_of_training(splits: DatasetSplits) -> Leak:
    assert splits.train is not None
    hint = "vitpe check lists them. Remove them, or score on part of the training images with --data.holdout 0.1."
    return Leak(splits.train.hashes(), "are among the training images too", hint)


def groups_in_training(splits: DatasetSplits, records: Iterable[ImageRecord], trains: bool) -> list[Leak]:
    """Return the groups that are trained on. The data's own split, or a stored holdout, may have parted one.

    Args:
        records: Of the models. Unless the job `trains` on the split, only what they have learned from counts.
    """
    train = splits.holdout.rest if splits.holdout else splits.train
    if train is None or train.groups is None:
        return []
    hint = "Name other images with --data.dataset. To score them all the same, add --data.group_column none."
    leak = Leak(train.groups, "share a group with a training image", hint)
    if splits.holdout or trains:
        return [leak]
    return [leak._replace(hashes=train.groups[among(train.content_hashes, each.learned())]) for each in records if each]


def without_leaks(split: Split, leaks: Iterable[Leak]) -> tuple[Split, list[str]]:
    """Return the images that can be scored, and a line for each leak that says how many it took.

    Raises:
        NoScore: Too few are left.
    """
    kept = np.ones(len(split), bool)
    lines = []
    for leak in leaks:
        if not len(leak.hashes):
            continue
        leaked = among(split.content_hashes, leak.hashes) | among(split.pixel_hashes, leak.hashes)
        if split.groups is not None:
            leaked |= among(split.groups, leak.hashes)
        indices = np.flatnonzero(leaked & kept)
        if not len(indices):
            continue
        kept &= ~leaked
        count = f"{len(indices):,} of the {len(split):,} images of '{split.name}'"
        which = f"that {leak.reason}, such as {split.images.name(indices[0])}"
        if kept.sum() < min(MIN_IMAGES, len(split) / 2):
            raise NoScore(f"Too few images are left for a true score: {count} are ones {which}. {leak.hint}")
        lines.append(f"Not scored: the {count} {which}.")
    if kept.all():
        return split, lines
    return split.take(np.flatnonzero(kept)), lines
