"""Images with their labels, and seeded ways to take part of them."""

import math
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vitpe.data.images.arrays import ImageArray
from vitpe.data.images.bands import Picture
from vitpe.data.images.decode import UnreadableImage
from vitpe.data.images.files import ImageFiles
from vitpe.data.images.source import ImageSource
from vitpe.data.loading.pixel_hashes import hash_images
from vitpe.errors import RetryableError, UserError
from vitpe.preprocessing import Decoding
from vitpe.utils.console import progress_bar
from vitpe.utils.image_record import NO_CONTENT, SIGNATURE

UNLABELLED = -1
_ROWS_AT_ONCE = 256
# Threads hide the wait for a cold or remote disk. On files that are cached, they only get in each other's way.
_IMAGES_PER_THREAD, _MOST_THREADS, _SIGNED_AT_ONCE = 100_000, 16, 1_024


@dataclass(frozen=True)
class Split:
    """One split.

    Attributes:
        name: What results call it.
        labels: Indices into the data set's classes, or `UNLABELLED`. Where an image may have several, `[N, classes]`
            booleans.
        groups: A hash of each image's patient, subject or other group, if the data has any. 0 is no group.
    """

    name: str
    images: ImageSource
    labels: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def of_files(cls, name: str, folder: str, paths: Sequence[str], labels: Sequence[int] | None = None) -> Self:
        numbers = np.array([UNLABELLED] * len(paths) if labels is None else labels, np.int64)
        return cls(name, ImageFiles.under(folder, paths), numbers)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def stack(self) -> ImageArray | None:
        """The images, if they are decoded and of one shape, so that a batch of them is one slice."""
        return self.images if isinstance(self.images, ImageArray) and self.images.pixels.ndim == 4 else None

    @cached_property
    def labelled(self) -> bool:
        return self.multi_label or bool((self.labels != UNLABELLED).all())

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @cached_property
    def group_numbers(self) -> np.ndarray | None:
        """The groups, numbered from 0. An image that is in none gets a number of its own."""
        if self.groups is None:
            return None
        numbers = np.unique(self.groups, return_inverse=True)[1]
        alone = self.groups == 0
        numbers[alone] = len(self) + np.arange(alone.sum())
        return np.unique(numbers, return_inverse=True)[1]

    def class_counts(self, classes: int) -> np.ndarray:
        return self.labels.sum(0) if self.multi_label else np.bincount(self.labels, minlength=classes)

    def strata(self) -> np.ndarray:
        """One class for each image, by which subsets are balanced. Of several labels, it is the rarest."""
        if not self.multi_label:
            return self.labels
        classes = self.labels.shape[1]
        images, labels = np.nonzero(self.labels)
        rarest_first = np.append(np.argsort(np.bincount(labels, minlength=classes), kind="stable"), classes)
        ranks = np.full(len(self), classes)
        np.minimum.at(ranks, images, np.argsort(rarest_first)[labels])
        return rarest_first[ranks]

    def targets(self, indices: Any) -> Tensor:
        """As a loss takes them."""
        return torch.from_numpy(self.labels[indices].astype(np.float32 if self.multi_label else np.int64))

    def relabelled(self, new_index: Sequence[int], classes: int) -> Self:
        """Move class `i` to `new_index[i]`. A negative index drops the class, and the images that had only it."""
        if not self.labelled or (self.multi_label and list(new_index) == list(range(classes))):
            return self
        lookup = np.array(new_index, np.int64)
        if self.multi_label:
            labels = np.zeros((len(self), classes), bool)
            labels[:, lookup[lookup >= 0]] = self.labels[:, lookup >= 0]
            kept = labels.any(1) | ~self.labels.any(1)
        else:
            labels = lookup[self.labels]
            kept = labels >= 0
        moved = replace(self, labels=labels)
        return moved if kept.all() else moved.take(np.flatnonzero(kept))

    @cached_property
    def content_hashes(self) -> np.ndarray:
        """One for each image. It opens every file."""

        def sign(index: int) -> int:
            try:
                return self.images.signature(index)
            except OSError:  # It is named when it is decoded.
                return NO_CONTENT

        def sign_from(first: int) -> np.ndarray:
            return np.fromiter(map(sign, range(first, min(first + _SIGNED_AT_ONCE, len(self)))), SIGNATURE)

        threads, parts = min(1 + len(self) // _IMAGES_PER_THREAD, _MOST_THREADS), [np.empty(0, SIGNATURE)]
        with progress_bar() as bar, ThreadPoolExecutor(threads) as pool:
            task = bar.add_task(f"Identifying {self.name}", total=len(self), detail="images")
            for part in pool.map(sign_from, range(0, len(self), _SIGNED_AT_ONCE)):
                parts.append(part)
                bar.advance(task, len(part))
        return np.concatenate(parts)

    @cached_property
    def pixel_hashes(self) -> np.ndarray:
        """One for each image, which its copies in other formats share. It decodes every file."""
        return hash_images(self.images, f"Comparing {self.name}")

    def remember_pixel_hashes(self, hashes: np.ndarray) -> None:
        """Take the hashes from a pass that has decoded every image anyway, which saves `pixel_hashes` its own."""
        vars(self).setdefault("pixel_hashes", hashes)

    def hashes(self) -> np.ndarray:
        """Return every hash by which one of the images is known: the signatures, and those of the pixels."""
        return np.concatenate([self.content_hashes, self.pixel_hashes])

    def checksum(self) -> int:
        checksum = 0
        for first in range(0, len(self), _ROWS_AT_ONCE):
            checksum = zlib.crc32(self.labels[first : first + _ROWS_AT_ONCE].astype("<i8").tobytes(), checksum)
        return checksum

    def readable(
        self, indices: np.ndarray, unreadable: list[str], decoding: Decoding = Decoding()
    ) -> Iterator[tuple[int, Picture]]:
        """Each image that can be read, with its index. What is wrong with the others is added to `unreadable`."""
        for index in indices.tolist():
            try:
                yield index, self.images.open(index, decoding)
            except UnreadableImage as error:
                unreadable.append(str(error))

    def nothing_readable(self) -> UserError:
        return RetryableError(f"No image of '{self.name}' can be read. They are named above. Put them back.")

    def require_enough_readable(self, unreadable: int, share: float) -> None:
        """`share` is `data.max_unreadable`."""
        if unreadable >= len(self):
            raise self.nothing_readable()
        if unreadable > math.ceil(share * len(self)):
            raise RetryableError(
                f"{unreadable:,} or more of the {len(self):,} images of '{self.name}' cannot be read, and "
                f"data.max_unreadable allows {share:.0%}. They are named above. Put them back, or raise that share."
            )

    def take(self, indices: np.ndarray, name: str | None = None) -> Self:
        groups = None if self.groups is None else self.groups[indices]
        part = type(self)(name or self.name, self.images.take(indices), self.labels[indices], groups)
        for cached in ("content_hashes", "pixel_hashes"):
            if cached in vars(self):
                vars(part)[cached] = vars(self)[cached][indices]
        return part

    def balanced_subset(self, count: int | None, seed: int) -> Self:
        """`count` images, as evenly spread over the classes as their sizes allow."""
        if count is None or count >= len(self):
            return self
        shuffled = np.random.default_rng(seed).permutation(len(self))
        ranks = self.ranks_within_class(shuffled)
        return self.take(np.sort(shuffled[np.argsort(ranks, kind="stable")[:count]]))

    def ranks_within_class(self, shuffled: np.ndarray) -> np.ndarray:
        """For each place in a shuffled order, how many images of the same class came before."""
        strata = self.strata()[shuffled]
        by_class = np.argsort(strata, kind="stable")
        sorted_labels = strata[by_class]
        ranks = np.empty(len(self), np.int64)
        ranks[by_class] = np.arange(len(self)) - np.searchsorted(sorted_labels, sorted_labels)
        return ranks


class Holdout(NamedTuple):
    """One split cut in two, before any limit."""

    rest: Split
    held: Split
    share: float


@dataclass(frozen=True)
class DatasetSplits:
    """A data set's splits and classes.

    Attributes:
        indexed: The classes are numbers from a label file, which index a model's outputs, and are not names.
        notes: What the user should know about how the set was read.
        location: Its name, or its absolute path.
        holdout: Where `train` and `val` come from, if they are parts of one split.
        allows_flip: It is a data set whose classes are known to survive a left-right flip.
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
        return any(split.multi_label for split in (self.train, self.val) if split)

    def relabelled(self, classes: Sequence[str], new_index: Sequence[int]) -> Self:
        train, val = (split and split.relabelled(new_index, len(classes)) for split in (self.train, self.val))
        return replace(self, train=train, val=val, classes=tuple(classes))
