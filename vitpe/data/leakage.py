"""Keep out of a score the images that would make it too high.

Every score gets its images through `without_leaks`. Each `leak_from` function describes one kind of `Leak`.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.utils.image_record import ImageRecord, is_among

# A split that loses most of its images is scored only if this many are left.
MIN_IMAGES_TO_SCORE = 10
_DEFAULT_HINT = "Name other images with --data.dataset."


class Leak(NamedTuple):
    """Images that a score must not use.

    Attributes:
        hashes: Any mixture of their content hashes, their pixel hashes and the hashes of their groups.
        reason: Completes "images that ...".
        hint: What the user can do if too few other images are left.
    """

    hashes: np.ndarray
    reason: str
    hint: str = _DEFAULT_HINT


class TooFewImagesToScore(UserError):
    """Without its leaked images, a split is too small for a true score."""


def without_leaks(split: Split, leaks: Iterable[Leak]) -> tuple[Split, list[str]]:
    """Return the images that can be scored, and a note for each leak that says how many it removed.

    Raises:
        TooFewImagesToScore: Too few are left.
    """
    keep = np.ones(len(split), bool)
    notes = []
    for leak in leaks:
        if not len(leak.hashes):
            continue
        is_leaked = matches_hashes(split, leak.hashes)
        if split.groups is not None:
            is_leaked |= is_among(split.groups, leak.hashes)
        removed = np.flatnonzero(is_leaked & keep)
        if not len(removed):
            continue
        keep &= ~is_leaked

        count = f"{len(removed):,} of the {len(split):,} images of '{split.name}'"
        reason = f"that {leak.reason}, such as {split.images.name(removed[0])}"
        if keep.sum() < min(MIN_IMAGES_TO_SCORE, len(split) / 2):
            raise TooFewImagesToScore(
                f"Too few images are left for a true score: {count} are ones {reason}. {leak.hint}"
            )
        notes.append(f"Not scored: the {count} {reason}.")
    if keep.all():
        return split, notes
    return split.take(np.flatnonzero(keep)), notes


def matches_hashes(split: Split, hashes: np.ndarray) -> np.ndarray:
    """Return whether each image is among the hashes, by its file's content or by its pixels."""
    return is_among(split.content_hashes, hashes) | is_among(split.pixel_hashes, hashes)


def leak_from_learning(model_name: str, record: ImageRecord) -> Leak:
    """Return the images that a model was trained, adapted or calibrated on."""
    hint = _DEFAULT_HINT
    if record.share:
        hint += f" Its own split is --data.holdout {record.share} --data.seed {record.seed}."
    return Leak(record.learned_hashes(), f"{model_name} has learned from", hint)


def leak_from_selection(model_name: str, record: ImageRecord) -> Leak:
    """Return the validation images by which a checkpoint was found to be a run's best."""
    hint = "Score the run's last weights, or name other images with --data.dataset."
    return Leak(np.concatenate([record.scored, record.scored_pixels]), f"chose the weights of {model_name}", hint)


def leak_from_duplicates(splits: DatasetSplits) -> Leak:
    """Return the images of the training split, so that their copies in another split are not scored."""
    assert splits.train is not None
    hint = "vitpe check lists them. Remove them, or score on part of the training images with --data.holdout 0.1."
    return Leak(splits.train.all_hashes(), "are among the training images too", hint)


def leaks_from_groups(splits: DatasetSplits, records: Iterable[ImageRecord], uses_train_split: bool) -> list[Leak]:
    """Return the groups that are trained on. The dataset's stated splits, or a stored holdout, may have parted one.

    Args:
        splits: The dataset.
        records: The records of the models that are scored.
        uses_train_split: The job trains on the training split, or takes neighbours from it. Otherwise, and without a
            holdout, only the groups that the models have learned from count.
    """
    train = splits.holdout.train if splits.holdout else splits.train
    if train is None or train.groups is None:
        return []
    reason = "share a group with a training image"
    hint = f"{_DEFAULT_HINT} To score them all the same, add --data.group_column none."
    if splits.holdout or uses_train_split:
        return [Leak(train.groups, reason, hint)]

    leaks = []
    for record in records:
        if record:
            is_learned = is_among(train.content_hashes, record.learned_hashes())
            leaks.append(Leak(train.groups[is_learned], reason, hint))
    return leaks
