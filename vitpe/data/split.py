"""A dataset as the readers return it: `DatasetSplits`, each of which is a `Split` of images with their labels."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vitpe.data.decode import AnyImage, UnreadableImage
from vitpe.data.hashing import compute_content_hashes, compute_pixel_hashes
from vitpe.data.storage import ImageArray, ImageFiles, ImageSource
from vitpe.errors import RetryableError, UserError
from vitpe.preprocessing import Decoding
from vitpe.utils.image_record import NO_HASH

NO_LABEL = -1
_CHECKSUM_CHUNK_SIZE = 256


@dataclass(frozen=True)
class Split:
    """Images with their labels, such as a dataset's training split.

    Attributes:
        name: What results call the split.
        images: Where the images are stored.
        labels: `[N]` indices into the dataset's classes, or `NO_LABEL`. For multi-label data, `[N, classes]` booleans.
        groups: A hash of each image's patient, subject or other group, if the data has any. `NO_HASH` is no group.
    """

    name: str
    images: ImageSource
    labels: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def from_files(cls, name: str, folder: str, paths: Sequence[str], labels: Sequence[int] | None = None) -> Self:
        """Create a split of image files.

        Args:
            name: What results call the split.
            folder: What the paths are relative to.
            paths: The files.
            labels: Each file's class index. By default, the images have no labels.
        """
        if labels is None:
            labels = [NO_LABEL] * len(paths)
        return cls(name, ImageFiles.from_paths(folder, paths), np.array(labels, np.int64))

    def __len__(self) -> int:
        return len(self.labels)

    # Labels

    @cached_property
    def has_labels(self) -> bool:
        """Whether the split has labels for all its images."""
        return self.multi_label or bool((self.labels != NO_LABEL).all())

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of labels."""
        return self.labels.ndim == 2

    @cached_property
    def group_indices(self) -> np.ndarray | None:
        """Each image's group, numbered from 0. An image that is in no group counts as a group of one."""
        if self.groups is None:
            return None
        _, group_indices = np.unique(self.groups, return_inverse=True)
        has_no_group = self.groups == NO_HASH
        group_indices[has_no_group] = len(self) + np.arange(has_no_group.sum())
        return np.unique(group_indices, return_inverse=True)[1]

    def targets(self, indices: Any) -> Tensor:
        """Return the labels of some images as a loss takes them: int64 indices, or float32 for multi-label data."""
        dtype = np.float32 if self.multi_label else np.int64
        return torch.from_numpy(self.labels[indices].astype(dtype))

    def class_counts(self, num_classes: int) -> np.ndarray:
        """Return the number of images in each class."""
        if self.multi_label:
            return self.labels.sum(0)
        return np.bincount(self.labels, minlength=num_classes)

    def strata(self) -> np.ndarray:
        """Return one class for each image, by which subsets are balanced.

        For multi-label data, it is the rarest of the image's classes, or the number of classes if the image has none.
        """
        if not self.multi_label:
            return self.labels
        num_classes = self.labels.shape[1]
        image_indices, class_indices = np.nonzero(self.labels)
        counts = np.bincount(class_indices, minlength=num_classes)
        rarest_first = np.append(np.argsort(counts, kind="stable"), num_classes)
        class_ranks = np.argsort(rarest_first)
        image_ranks = np.full(len(self), num_classes)
        np.minimum.at(image_ranks, image_indices, class_ranks[class_indices])
        return rarest_first[image_ranks]

    def relabel(self, new_indices: Sequence[int], num_classes: int) -> Self:
        """Return the split with its classes renumbered.

        Args:
            new_indices: Each class's new index. A negative one drops the class, and the images that had only it.
            num_classes: How many classes the new labels choose from.
        """
        if not self.has_labels:
            return self
        lookup = np.array(new_indices, np.int64)
        if self.multi_label:
            if list(new_indices) == list(range(num_classes)):
                return self
            labels = np.zeros((len(self), num_classes), bool)
            labels[:, lookup[lookup >= 0]] = self.labels[:, lookup >= 0]
            keep = labels.any(1) | ~self.labels.any(1)
        else:
            labels = lookup[self.labels]
            keep = labels >= 0
        split = replace(self, labels=labels)
        return split if keep.all() else split.take(np.flatnonzero(keep))

    def label_checksum(self) -> int:
        """Return a CRC-32 of the labels, by which a job that resumes notices that they have changed."""
        checksum = 0
        for start in range(0, len(self), _CHECKSUM_CHUNK_SIZE):
            chunk = self.labels[start : start + _CHECKSUM_CHUNK_SIZE]
            checksum = zlib.crc32(chunk.astype("<i8").tobytes(), checksum)
        return checksum

    # Hashes

    @cached_property
    def content_hashes(self) -> np.ndarray:
        """Each image's content hash. The first use opens every file."""
        if self.images.is_known_by_pixels:
            return self.pixel_hashes
        return compute_content_hashes(self.images, f"Identifying {self.name}")

    @cached_property
    def pixel_hashes(self) -> np.ndarray:
        """Each image's pixel hash, which its copies in other formats share. The first use decodes every file."""
        return compute_pixel_hashes(self.images, f"Comparing {self.name}")

    def remember_pixel_hashes(self, hashes: np.ndarray) -> None:
        """Store the hashes from a pass that has decoded every image anyway, so that `pixel_hashes` need not."""
        vars(self).setdefault("pixel_hashes", hashes)

    def holdout_key(self, index: int) -> bytes:
        """Return the source's `holdout_key`, or the pixel hash of an image that has no name and no file."""
        if self.images.is_known_by_pixels:
            return self.pixel_hashes[index].tobytes()
        return self.images.holdout_key(index)

    def all_hashes(self) -> np.ndarray:
        """Return the content hashes and the pixel hashes of all the images, in one array."""
        return np.concatenate([self.content_hashes, self.pixel_hashes])

    # Reading images

    @property
    def stacked_images(self) -> ImageArray | None:
        """The images, if they are decoded and of one shape, so that a batch of them is one slice."""
        if isinstance(self.images, ImageArray) and self.images.pixels.ndim == 4:
            return self.images
        return None

    def iter_readable(
        self, indices: np.ndarray, unreadable: list[str], decoding: Decoding = Decoding()
    ) -> Iterator[tuple[int, AnyImage]]:
        """Yield the index and the decoded image for each of some images that can be read.

        Args:
            indices: The images to try.
            unreadable: The error message of each image that cannot be read is appended to this.
            decoding: How to decode them.
        """
        for index in indices.tolist():
            try:
                yield index, self.images.open(index, decoding)
            except UnreadableImage as error:
                unreadable.append(str(error))

    def require_enough_readable(self, num_unreadable: int, max_fraction: float) -> None:
        """Refuse a split in which more than `max_fraction` (`data.max_unreadable`) of the images cannot be read."""
        if num_unreadable >= len(self):
            raise self.nothing_readable_error()
        if num_unreadable > math.ceil(max_fraction * len(self)):
            raise RetryableError(
                f"{num_unreadable:,} or more of the {len(self):,} images of '{self.name}' cannot be read, and "
                f"data.max_unreadable allows {max_fraction:.0%}. They are named above. "
                "Put them back, or raise that share."
            )

    def nothing_readable_error(self) -> UserError:
        """Return the error to raise when none of the images can be read."""
        return RetryableError(f"No image of '{self.name}' can be read. They are named above. Put them back.")

    # Subsets

    def take(self, indices: np.ndarray, name: str | None = None) -> Self:
        """Return the images at these indices as a split, with any hashes that have been computed already."""
        groups = None if self.groups is None else self.groups[indices]
        subset = type(self)(name or self.name, self.images.take(indices), self.labels[indices], groups)
        for attribute in ("content_hashes", "pixel_hashes"):
            if attribute in vars(self):
                vars(subset)[attribute] = vars(self)[attribute][indices]
        return subset

    def balanced_subset(self, count: int | None, seed: int) -> Self:
        """Return `count` images, as evenly spread over the classes as their sizes allow. None keeps them all."""
        if count is None or count >= len(self):
            return self
        order = np.random.default_rng(seed).permutation(len(self))
        ranks = self.ranks_within_class(order)
        chosen = order[np.argsort(ranks, kind="stable")[:count]]
        return self.take(np.sort(chosen))

    def ranks_within_class(self, order: np.ndarray) -> np.ndarray:
        """Return, for each position in a permutation of the images, how many images of the same class come before."""
        strata = self.strata()[order]
        by_class = np.argsort(strata, kind="stable")
        sorted_strata = strata[by_class]
        ranks = np.empty(len(self), np.int64)
        ranks[by_class] = np.arange(len(self)) - np.searchsorted(sorted_strata, sorted_strata)
        return ranks


class Holdout(NamedTuple):
    """One split cut in two, before `data.limit_train` and `data.limit_val`. `fraction` is the share held out."""

    train: Split
    val: Split
    fraction: float


@dataclass(frozen=True)
class DatasetSplits:
    """A dataset's splits and classes.

    Attributes:
        train: The images to train on, if there are any.
        val: The images to score, if there are any.
        classes: The name of each class that the labels index.
        indexed: The classes are numbers from a label file, which index a model's outputs, and are not names.
        notes: What the user should know about how the dataset was read.
        location: The dataset's name, its absolute path, or its token if it is in memory.
        holdout: Where `train` and `val` come from, if they are parts of one split.
        allows_flip: The dataset's classes are known to survive a left-right flip.
    """

    train: Split | None
    val: Split | None
    classes: tuple[str, ...] = ()
    indexed: bool = False
    notes: tuple[str, ...] = ()
    location: str = ""
    holdout: Holdout | None = None
    allows_flip: bool = False

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of labels."""
        return any(split.multi_label for split in (self.train, self.val) if split)

    def relabel(self, classes: Sequence[str], new_indices: Sequence[int]) -> Self:
        """Return the dataset with other `classes`. `new_indices` is as in `Split.relabel`."""
        train = self.train.relabel(new_indices, len(classes)) if self.train else self.train
        val = self.val.relabel(new_indices, len(classes)) if self.val else self.val
        return replace(self, train=train, val=val, classes=tuple(classes))
