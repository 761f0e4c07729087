"""What each row of a sweep said of each image, and what follows for each class."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vitpe.evaluation.recommend import RISK
from vitpe.evaluation.results import Row


class TopPredictions(NamedTuple):
    """One row's likeliest class for each image. With several labels, `chosen` has all that pass one half."""

    row: Row
    classes: np.ndarray
    probabilities: np.ndarray
    chosen: np.ndarray | None


class Counts(NamedTuple):
    """For each class: its images, those that were taken for it, and those of its own among them."""

    images: np.ndarray
    predicted: np.ndarray
    right: np.ndarray

    @property
    def recall(self) -> np.ndarray:
        return _percent(self.right, self.images)

    @property
    def precision(self) -> np.ndarray:
        return _percent(self.right, self.predicted)


class Confusion(NamedTuple):
    label: int
    guess: int
    images: int


class Shift(NamedTuple):
    """For each class: the points of recall that a row gains, its net gain in standard errors, and whether it stands."""

    points: np.ndarray
    evidence: np.ndarray
    clear: np.ndarray


@dataclass
class Predictions:
    """A sweep, image by image.

    Attributes:
        classes: The data's, and then any others that a model can give. `names` are the same for a reader.
        labels: As a split's. None if the images have none.
        guesses: The native model's, and then each row's.
    """

    files: list[str]
    classes: list[str]
    names: list[str]
    labels: np.ndarray | None
    guesses: list[TopPredictions]

    @property
    def native(self) -> TopPredictions:
        return self.guesses[0]

    def hits(self, guesses: TopPredictions) -> np.ndarray:
        assert self.labels is not None
        if self.labels.ndim == 2:
            return self.labels[np.arange(len(self.labels)), guesses.classes]
        return guesses.classes == self.labels

    def counts(self, guesses: TopPredictions) -> Counts:
        assert self.labels is not None
        called = guesses.classes if guesses.chosen is None else guesses.chosen
        return Counts(
            self._per_class(self.labels), self._per_class(called), self._per_class(self.labels, self._found(guesses))
        )

    def confusions(self) -> list[Confusion]:
        """The native model's, commonest first. There are none where an image may have several labels."""
        if self.labels is None or self.labels.ndim == 2:
            return []
        pairs = np.stack([self.labels, self.native.classes], axis=1)[~self.hits(self.native)]
        distinct, counts = np.unique(pairs, axis=0, return_counts=True)
        return [
            Confusion(*row) for row in np.column_stack([distinct, counts])[np.argsort(-counts, kind="stable")].tolist()
        ]

    def surest_mistakes(self) -> np.ndarray:
        wrong = np.flatnonzero(~self.hits(self.native))
        return wrong[np.argsort(-self.native.probabilities[wrong], kind="stable")]

    def shift(self, guesses: TopPredictions, rows: int) -> Shift:
        """Against the native model, image by image. It stands only after allowing for every class of that many rows."""
        assert self.labels is not None
        ours, theirs, images = self._found(guesses), self._found(self.native), self._per_class(self.labels)
        won, lost = (self._per_class(self.labels, only) for only in (ours & ~theirs, theirs & ~ours))
        evidence = (won - lost) / np.sqrt(np.maximum(won + lost, 1))
        bar = NormalDist().inv_cdf(1 - RISK / 2 / (rows * max(int(np.count_nonzero(images)), 1)))
        return Shift(_percent(won - lost, images), evidence, np.abs(evidence) > bar)

    def _found(self, guesses: TopPredictions) -> np.ndarray:
        """Which of the labels it gave, in their shape."""
        return self.hits(guesses) if guesses.chosen is None else guesses.chosen & np.asarray(self.labels)

    def _per_class(self, classes: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        if classes.ndim == 2:
            return (classes if among is None else among).sum(0)
        return np.bincount(classes if among is None else classes[among], minlength=len(self.classes))


def _percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where there is no whole."""
    return np.divide(100 * part, whole, out=np.full(len(part), np.nan), where=whole > 0)
