"""Decoding every image of a data set, to count what is there and find what would spoil a score."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.depth import value_warnings
from vitpe.data.images.bands import Picture
from vitpe.data.loading.decode_split import decode_split
from vitpe.data.readers.dataset import read_dataset
from vitpe.data.split import DatasetSplits, Split
from vitpe.preprocessing import Decoding, Preprocessing
from vitpe.sizes import Size
from vitpe.utils.settings import Settings, build_config


@dataclass
class SplitSummary:
    """Counts are of readable images."""

    name: str
    per_class: Counter[str] = field(default_factory=Counter)
    sizes: Counter[Size] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)


@dataclass
class DatasetSummary:
    """Images are the same if their pixels are, in whatever format.

    Attributes:
        shared: Each scored image that is also trained on, with its twin.
        conflicts: For each image that stands under different labels, a copy's name for each label.
    """

    classes: tuple[str, ...]
    notes: list[str]
    splits: list[SplitSummary] = field(default_factory=list)
    shared: list[tuple[str, str]] = field(default_factory=list)
    conflicts: list[dict[str, str]] = field(default_factory=list)


def summarise_dataset(splits: DatasetSplits, decoding: Decoding) -> DatasetSummary:
    summary = DatasetSummary(splits.classes, list(splits.notes))
    copies: dict[int, list[tuple[Split, int]]] = defaultdict(list)
    for split in filter(None, (splits.train, splits.val)):
        summary.splits.append(found := SplitSummary(split.name))
        summary.notes += value_warnings(split, decoding)
        for image in decode_split(split, _one_pixel, decoding, None, found.unreadable.append):
            found.sizes[image.shape] += 1
            found.per_class.update(_labels(split, image.place, splits.classes))
            copies[int(split.pixel_hashes[image.place] or split.content_hashes[image.place])].append(
                (split, image.place)
            )

    for same in (same for same in copies.values() if len(same) > 1):
        (first, place), names = same[0], [split.images.name(index) for split, index in same]
        if first is splits.train:
            twin = first.images.name(place)
            summary.shared += [(name, twin) for name, (split, _) in zip(names, same, strict=True) if split is not first]
        labels = (
            " and ".join(_labels(split, index, splits.classes)) if split.labelled else None for split, index in same
        )
        if len(by_label := {label: name for label, name in zip(labels, names, strict=True) if label is not None}) > 1:
            summary.conflicts.append(by_label)
    return summary


def _labels(split: Split, index: int, classes: tuple[str, ...]) -> list[str]:
    own = np.flatnonzero(split.labels[index]) if split.multi_label else split.labels[index : index + 1]
    return [classes[label] for label in own if label >= 0]


def _one_pixel(image: Picture) -> Picture:
    """Return as little as a worker can hand back, since only the image's size is wanted."""
    return image.resize((1, 1), 0)


def check(dataset: str, *, data: Settings | None = None) -> DatasetSummary:
    config = build_config(DataConfig, (data or {}) | {"dataset": dataset})
    return summarise_dataset(read_dataset(config), config.preprocessing(Preprocessing()).decoding)
