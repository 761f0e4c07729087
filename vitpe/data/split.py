"""Images with their labels, and seeded ways to take part of them."""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from vitpe.data.images.arrays import ImageArray
from vitpe.data.images.decode import UnreadableImage
from vitpe.data.images.files import ImageFiles
from vitpe.data.images.source import ImageSource
from vitpe.errors import UserError

UNLABELLED = -1


@dataclass(frozen=True)
class Split:
    """One split.

    Attributes:
        name: What results call it.
        labels: Indices into the data set's classes, or `UNLABELLED`.
    """

    name: str
    images: ImageSource
    labels: np.ndarray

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

    @property
    def labelled(self) -> bool:
        return bool((self.labels != UNLABELLED).all())

    def checksum(self) -> int:
        return zlib.crc32(self.labels.astype("<i8").tobytes())

    def readable(self, indices: np.ndarray, unreadable: list[str]) -> Iterator[tuple[int, Image.Image]]:
        """Each image that can be read, with its index. What is wrong with the others is added to `unreadable`."""
        for index in indices.tolist():
            try:
                yield index, self.images.open(index)
            except UnreadableImage as error:
                unreadable.append(str(error))

    def nothing_readable(self) -> UserError:
        return UserError(f"No image of '{self.name}' can be read. They are named above.")

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, images=self.images.take(indices), labels=self.labels[indices])

    def balanced_subset(self, count: int | None, seed: int) -> Self:
        """`count` images, as evenly spread over the classes as their sizes allow."""
        if count is None or count >= len(self):
            return self
        shuffled = np.random.default_rng(seed).permutation(len(self))
        ranks = self._ranks_within_class(shuffled)
        return self.take(np.sort(shuffled[np.argsort(ranks, kind="stable")[:count]]))

    def stratified_split(self, share: float, seed: int, name: str) -> tuple[Self, Self]:
        """The rest, and `share` of every class. A class of two or more images is in both; one of one, in the rest.

        An image's turn follows from its own name or pixels. So fewer classes, or a few more files, do not deal
        the images afresh, which would put a run's training images in its holdout.
        """
        salt = f"{seed}/".encode()
        turns = [hashlib.sha256(salt + self.images.identity(index)).digest() for index in range(len(self))]
        shuffled = np.argsort(turns, kind="stable")
        ranks = self._ranks_within_class(shuffled)
        _, classes, counts = np.unique(self.labels[shuffled], return_inverse=True, return_counts=True)
        held = ranks < np.minimum(np.maximum((counts * share).round(), 1), counts - 1)[classes]
        return self.take(np.sort(shuffled[~held])), replace(self.take(np.sort(shuffled[held])), name=name)

    def _ranks_within_class(self, shuffled: np.ndarray) -> np.ndarray:
        """For each place in a shuffled order, how many images of the same class came before."""
        by_class = np.argsort(self.labels[shuffled], kind="stable")
        sorted_labels = self.labels[shuffled][by_class]
        ranks = np.empty(len(self), np.int64)
        ranks[by_class] = np.arange(len(self)) - np.searchsorted(sorted_labels, sorted_labels)
        return ranks


@dataclass(frozen=True)
class DatasetSplits:
    """A data set's splits and classes.

    Attributes:
        indexed: The classes are numbers from a label file, which index a model's outputs, and are not names.
        notes: What the user should know about how the set was read.
        location: Its name, or its absolute path.
    """

    train: Split | None
    val: Split | None
    classes: tuple[str, ...] = ()
    indexed: bool = False
    notes: tuple[str, ...] = ()
    location: str = ""

    def relabelled(self, classes: Sequence[str], new_index: Sequence[int]) -> Self:
        """Move class `i` to `new_index[i]`. A negative index drops its images."""
        lookup = np.array([*new_index, UNLABELLED], np.int64)

        def move(split: Split | None) -> Split | None:
            if split is None or not split.labelled:
                return split
            moved = replace(split, labels=lookup[split.labels])
            return moved if moved.labelled else moved.take(np.flatnonzero(moved.labels >= 0))

        return replace(self, train=move(self.train), val=move(self.val), classes=tuple(classes))
