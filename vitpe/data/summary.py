"""Decoding every image of a data set, to count what is there and find what is broken."""

from collections import Counter
from dataclasses import dataclass, field
from operator import methodcaller

from vitpe.data.loading.decode_split import decode_split
from vitpe.data.split import UNLABELLED, DatasetSplits, Split
from vitpe.sizes import Size


@dataclass
class SplitSummary:
    """Counts are of readable images."""

    name: str
    per_class: Counter[str] = field(default_factory=Counter)
    sizes: Counter[Size] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)


@dataclass
class DatasetSummary:
    classes: tuple[str, ...]
    splits: list[SplitSummary]
    notes: tuple[str, ...]


def summarise_dataset(splits: DatasetSplits) -> DatasetSummary:
    each = [_summarise_split(split, splits.classes) for split in (splits.train, splits.val) if split]
    return DatasetSummary(splits.classes, each, splits.notes)


def _summarise_split(split: Split, classes: tuple[str, ...]) -> SplitSummary:
    found = SplitSummary(split.name)
    one_pixel = methodcaller("crop", (0, 0, 1, 1))
    for image in decode_split(split, one_pixel, None, found.unreadable.append):
        found.sizes[image.shape] += 1
        if split.labels[image.place] != UNLABELLED:
            found.per_class[classes[split.labels[image.place]]] += 1
    return found
