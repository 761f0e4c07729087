"""Decoding every image of a data set, to count what is there and find what is broken."""

from collections import Counter
from dataclasses import dataclass, field
from operator import methodcaller

from vitpe.data.decode_split import decode_split
from vitpe.data.split import UNLABELLED, Catalogue, Split
from vitpe.sizes import Size


@dataclass
class SplitSurvey:
    """Counts are of readable images."""

    name: str
    per_class: Counter[str] = field(default_factory=Counter)
    sizes: Counter[Size] = field(default_factory=Counter)
    unreadable: list[str] = field(default_factory=list)


@dataclass
class Survey:
    classes: tuple[str, ...]
    splits: list[SplitSurvey]
    notes: tuple[str, ...]


def survey(catalogue: Catalogue) -> Survey:
    splits = [_survey_split(split, catalogue.classes) for split in (catalogue.train, catalogue.val) if split]
    return Survey(catalogue.classes, splits, catalogue.notes)


def _survey_split(split: Split, classes: tuple[str, ...]) -> SplitSurvey:
    found = SplitSurvey(split.name)
    one_pixel = methodcaller("crop", (0, 0, 1, 1))
    for image in decode_split(split, one_pixel, None, found.unreadable.append):
        found.sizes[image.shape] += 1
        if split.labels[image.place] != UNLABELLED:
            found.per_class[classes[split.labels[image.place]]] += 1
    return found
