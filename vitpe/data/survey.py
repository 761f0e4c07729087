"""Decoding every image of a data set, to count what is there and find what is broken."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from vitpe.console import progress_bar
from vitpe.data.decode import UnreadableImage
from vitpe.data.split import UNLABELLED, Catalogue, Split
from vitpe.sizes import Size

_CHUNK = 1024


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
    # Pillow releases the interpreter lock while it decodes, so threads use every core.
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress_bar() as bar:
        task = bar.add_task(f"Reading {split.name}", total=len(split), detail="images")
        for start in range(0, len(split), _CHUNK):
            indices = range(start, min(start + _CHUNK, len(split)))
            for index, outcome in zip(indices, pool.map(partial(_size_or_problem, split), indices), strict=True):
                if isinstance(outcome, str):
                    found.unreadable.append(outcome)
                    continue
                found.sizes[outcome] += 1
                if split.labels[index] != UNLABELLED:
                    found.per_class[classes[split.labels[index]]] += 1
            bar.advance(task, len(indices))
    return found


def _size_or_problem(split: Split, index: int) -> Size | str:
    try:
        width, height = split.image(index).size
    except UnreadableImage as error:
        return str(error)
    return height, width
