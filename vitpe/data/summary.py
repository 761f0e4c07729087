"""`vitpe check`: decode every image of a dataset, to count what is there and find what would spoil a score."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from vitpe.data.cache import decode_split
from vitpe.data.config import DataConfig
from vitpe.data.decode import AnyImage
from vitpe.data.readers.dataset import read_dataset, read_test_split
from vitpe.data.resize import resize_image
from vitpe.data.split import DatasetSplits, Split
from vitpe.data.value_range import value_warnings
from vitpe.errors import UserError
from vitpe.preprocessing import Decoding, Preprocessing
from vitpe.sizes import Size
from vitpe.utils.settings import Settings, build_config


@dataclass
class SplitSummary:
    """What one split holds.

    Attributes:
        name: The split's name.
        per_class: The number of readable images in each class.
        sizes: The number of readable images of each height and width.
        unreadable: The error message of each image that cannot be read.
    """

    name: str
    per_class: Counter[str] = field(default_factory=Counter)
    sizes: Counter[Size] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)


@dataclass
class DatasetSummary:
    """What a dataset holds. Two images are copies if their pixels are equal, in whatever format.

    Attributes:
        classes: The names of the classes.
        notes: How the dataset was read, and any warnings about its values.
        splits: The summary of each split.
        shared: For each scored image that is also trained on, its name and that of its copy.
        conflicts: For each image that appears under different labels, the name of a copy for each label.
    """

    classes: tuple[str, ...]
    notes: list[str]
    splits: list[SplitSummary] = field(default_factory=list)
    shared: list[tuple[str, str]] = field(default_factory=list)
    conflicts: list[dict[str, str]] = field(default_factory=list)


class _ImageRef(NamedTuple):
    """One image of a dataset."""

    split: Split
    image_index: int

    def name(self) -> str:
        """Return the image's name, for a message."""
        return self.split.images.name(self.image_index)

    def class_names(self, classes: tuple[str, ...]) -> list[str]:
        """Return the names of the image's labels."""
        label = self.split.labels[self.image_index]
        if self.split.multi_label:
            return [classes[index] for index in np.flatnonzero(label)]
        return [classes[label]] if label >= 0 else []


def check_dataset(dataset: str, *, data: Settings | None = None) -> DatasetSummary:
    """Read and summarise whatever `data.dataset` takes. `data` holds any other keys of a config's `data` section."""
    config = build_config(DataConfig, (data or {}) | {"dataset": dataset})
    splits = read_dataset(config)
    test = None
    try:
        test = read_test_split(config, splits.classes)
    except UserError as error:
        splits = replace(splits, notes=(*splits.notes, f"The test split cannot be scored. {error}"))
    if test and splits.val and test.name == splits.val.name:
        test = None
    return summarize_dataset(splits, config.preprocessing(Preprocessing()).decoding, test)


def summarize_dataset(splits: DatasetSplits, decoding: Decoding, test: Split | None = None) -> DatasetSummary:
    """Decode every image of a dataset, count them, and find the copies that leak or that disagree on their label.

    Args:
        splits: The training and validation splits.
        decoding: How the images are decoded.
        test: The labelled test split, if the dataset has one beside its validation split.
    """
    summary = DatasetSummary(splits.classes, list(splits.notes))
    copies_by_hash: dict[int, list[_ImageRef]] = defaultdict(list)
    for split in (splits.train, splits.val, test):
        if not split:
            continue
        summary.notes += value_warnings(split, decoding)
        pixel_hashes = split.pixel_hashes
        split_summary = SplitSummary(split.name)
        for decoded in decode_split(
            split, _shrink_to_one_pixel, decoding, on_unreadable=split_summary.unreadable.append
        ):
            index = decoded.image_index
            image = _ImageRef(split, index)
            split_summary.sizes[decoded.original_shape] += 1
            split_summary.per_class.update(image.class_names(splits.classes))
            copies_by_hash[int(pixel_hashes[index] or split.content_hashes[index])].append(image)
        summary.splits.append(split_summary)

    for copies in copies_by_hash.values():
        if len(copies) == 1:
            continue
        first = copies[0]
        if first.split is splits.train:
            summary.shared += [(copy.name(), first.name()) for copy in copies if copy.split is not splits.train]
        names_by_label = {
            " and ".join(copy.class_names(splits.classes)): copy.name() for copy in copies if copy.split.has_labels
        }
        if len(names_by_label) > 1:
            summary.conflicts.append(names_by_label)
    return summary


def _shrink_to_one_pixel(image: AnyImage) -> AnyImage:
    """Return as little as a worker can hand back, since only the image's size is wanted."""
    return resize_image(image, (1, 1), "nearest")
