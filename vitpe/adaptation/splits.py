"""Choosing and checking the images of an `adapt` job."""

import itertools
import logging
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from vitpe.adaptation.validation import MIN_VAL_IMAGES
from vitpe.choices import ADAPT_MIN_IMAGES
from vitpe.config.resolve import resolve_data
from vitpe.data.classes import UnknownClassOrder, match_classes_to_outputs
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits
from vitpe.data.leakage import TooFewImagesToScore, matches_hashes, without_leaks
from vitpe.data.readers.dataset import read_images
from vitpe.data.readers.named import are_flip_invariant
from vitpe.data.split import DatasetSplits, Split
from vitpe.data.value_range import require_decodable, require_unclipped
from vitpe.errors import UserError
from vitpe.evaluation.seen_images import find_model_leaks, infer_image_record
from vitpe.models.vit import ViT
from vitpe.utils.image_record import NO_HASH
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)

# Of a dataset with one split, what a search keeps for its final score.
_TEST_SHARE = 0.2
_MAX_UNREADABLE_LISTED = 10
_NUM_IMAGES_CHECKED_FOR_LEARNING = 200
_MAX_LEARNED_SHARE = 0.05


@dataclass(frozen=True)
class AdaptSplits:
    """The images of a job.

    Attributes:
        config: The resolved data settings, with the dataset's full path.
        train: The images to distill on, of which some will be held out for validation.
        test: Unseen images for the final score, if it needs any.
        class_outputs: The index of the model's output for each class of the data, or None if labels cannot be used.
        allows_flip: Whether the dataset or the model's classes are known to allow flips.
        val: The images to hold out for validation, if those are not to be the first of `train`.
    """

    config: DataConfig
    train: Split
    test: Split | None
    class_outputs: list[int] | None
    allows_flip: bool
    val: Split | None = None

    def held_out(self, count: int) -> Split:
        """Return up to so many validation images."""
        images = self.val or self.train
        return images.take(np.arange(min(count, len(images))))

    def without_held_out(self, count: int) -> Split:
        """Return the training images that are left if so many are held out."""
        return self.train if self.val else self.train.take(np.arange(count, len(self.train)))


def read_splits(teacher: ViT, data_settings: Settings, is_search: bool) -> AdaptSplits:
    """List the images, keeping the teacher's holdout out of training. A search always gets a test split."""
    config = resolve_data([teacher.provenance], data_settings)
    splits = read_images(config)
    require_unclipped(splits, config, teacher)
    infer_image_record(teacher, splits, config)
    record = teacher.provenance.images

    stored = splits
    if is_search or config.holdout or record.share or (splits.train and splits.val):
        splits = choose_splits(stored, config, need_both=False, record=record)
    if is_search and not splits.train:
        splits = choose_splits(stored, replace(config, holdout=_TEST_SHARE), need_both=True)
    train = splits.train or splits.val
    assert train is not None

    num_stored = len(stored.train or train)
    if config.limit_train and config.limit_train < num_stored and "limit_train" not in data_settings:
        logger.info(
            f"Using {config.limit_train:,} of the {num_stored:,} training images, as the source's run did. "
            "For all of them, add --data.limit_train null."
        )

    class_outputs = _class_outputs(splits, teacher)
    test = splits.val if splits.train else None
    if not is_search and not (test and test.has_labels and class_outputs):
        test = None
    return AdaptSplits(
        config=replace(config, dataset=stored.location),
        train=train.balanced_subset(config.limit_train, config.seed),
        test=test,
        class_outputs=class_outputs,
        allows_flip=stored.allows_flip or are_flip_invariant(teacher.classes),
    )


def _class_outputs(splits: DatasetSplits, model: ViT) -> list[int] | None:
    """Match the data's classes to the model's outputs, or say why the labels cannot be used."""
    has_labels = any(split.has_labels for split in (splits.train, splits.val) if split)
    if not (model.classes and has_labels):
        return None
    try:
        class_outputs, assumptions = match_classes_to_outputs(splits, model.spec)
    except UnknownClassOrder as error:
        logger.info(f"The labels are not used. {error}")
        return None
    except UserError:
        logger.info("The data's classes are not the model's, so its labels are not used.")
        return None
    for assumption in assumptions:
        logger.info(assumption)
    return class_outputs


def shuffle_splits(splits: AdaptSplits) -> AdaptSplits:
    """Shuffle both splits by the data's seed, so that their first images are a fair sample."""

    def shuffle(split: Split) -> Split:
        return split.take(np.random.default_rng(splits.config.seed).permutation(len(split)))

    return replace(splits, train=shuffle(splits.train), test=shuffle(splits.test) if splits.test else None)


def has_learned(teacher: ViT, shuffled: Split) -> bool:
    """Return whether the teacher has learned from more than a few of these images, by its record."""
    learned_hashes = teacher.provenance.images.learned_hashes()
    if not len(learned_hashes):
        return False
    sample = shuffled.take(np.arange(min(len(shuffled), _NUM_IMAGES_CHECKED_FOR_LEARNING)))
    return bool(matches_hashes(sample, learned_hashes).mean() > _MAX_LEARNED_SHARE)


def validate_on_test_images(splits: AdaptSplits, teacher: ViT) -> AdaptSplits:
    """Take half of the test images for validation. Raises if too few of them are new to the teacher.

    A model keeps its answers for the images that it has learned at far smaller sizes than for new ones. So those
    cannot show what a size loses.
    """
    unseen = None
    if splits.test:
        with suppress(TooFewImagesToScore):
            unseen, _ = without_leaks(splits.test, find_model_leaks("the model", teacher))
    if unseen is None or len(unseen) < 2 * MIN_VAL_IMAGES:
        raise UserError(
            f"--within needs {2 * MIN_VAL_IMAGES} or more validation images that are new to the model. It has learned "
            f"from those of '{splits.train.name}', and would seem to lose too little on them. Name other images with "
            "--data.dataset, or use --compute or --size."
        )
    val_indices, test_indices = np.array_split(np.arange(len(unseen)), 2)
    return replace(splits, val=unseen.take(val_indices), test=unseen.take(test_indices))


def require_enough_images(splits: AdaptSplits, teacher: ViT, is_search: bool) -> None:
    """Refuse a training split with too few readable images, or too many unreadable ones."""
    train = splits.train
    require_decodable(train, teacher.preprocessing)
    unreadable: list[str] = []
    readable = train.iter_readable(np.arange(len(train)), unreadable, teacher.preprocessing.decoding)
    num_readable = sum(1 for _ in itertools.islice(readable, ADAPT_MIN_IMAGES))
    if num_readable < ADAPT_MIN_IMAGES:
        beside_test = ", beside those kept for the final score" if is_search else ""
        raise UserError(
            f"'{train.name}' has {num_readable} readable images, and adapting needs {ADAPT_MIN_IMAGES} or more"
            f"{beside_test}; a few hundred work well. With fewer, use: vitpe export SOURCE --size SIZE"
        )
    # The sample tells whether it is worth decoding the whole split to count them.
    if len(unreadable) > splits.config.max_unreadable * ADAPT_MIN_IMAGES / 4:
        for problem in unreadable[:_MAX_UNREADABLE_LISTED]:
            logger.info(f"Left out {problem}")
        num_unreadable = int((train.pixel_hashes == NO_HASH).sum())
        train.require_enough_readable(num_unreadable, splits.config.max_unreadable)
