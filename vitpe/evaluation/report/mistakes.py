"""Where a model is wrong: the tables and sentences of a page, and the files for each image and each class."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vitpe.evaluation.predictions import Predictions, TopPredictions
from vitpe.evaluation.report import layout
from vitpe.evaluation.results import Row, SweepResults
from vitpe.sizes import format_size

MATRIX_SIDE = 20
_CLASSES_HURT = 10


class ClassRow(NamedTuple):
    name: str
    images: int
    recall: float
    precision: float
    taken_for: str


class Matrix(NamedTuple):
    """`counts` has a row and a column for each of `names`, and a last column for all other classes."""

    names: list[str]
    counts: list[list[int]]
    is_whole: bool


class Hurt(NamedTuple):
    """`changes` has the points of recall gained by each row, and whether that is clear of the noise."""

    name: str
    images: int
    recall: float
    changes: list[tuple[float, bool]]


class Mistakes:
    """Of the native model, on labelled images."""

    def __init__(self, answers: Predictions, results: SweepResults) -> None:
        self.answers, self.names = answers, answers.names
        self.counts, self.confusions = answers.counts(answers.native), answers.confusions()
        self.wrong = int((~answers.hits(answers.native)).sum())
        best = [row for size, row in layout.best_by_size(results).items() if size != results.native.size]
        self.others = [next(each for each in answers.guesses if each.row is row) for row in best]
        self.shifts = [answers.shift(each, len(self.others)) for each in self.others]

    def headline(self) -> str:
        if not self.wrong:
            return "No image is mistaken."
        if not self.confusions:
            worst = self.by_class()[0]
            found = f"{worst.recall:.0f}% of its {worst.images:,} images are found"
            return f"The class that is missed most is {worst.name}: {found}."
        label, guess, count = self.confusions[0]
        if count == 1 and self.wrong > 1:
            return f"No two of the {self.wrong:,} mistakes are alike."
        return (
            f"The commonest mistake is {self.names[label]} taken for {self.names[guess]}: "
            f"{count:,} of its {self.counts.images[label]:,} images, and {count / self.wrong:.0%} of all mistakes."
        )

    def by_class(self) -> list[ClassRow]:
        """The classes that have images, lowest recall first."""
        usual = {label: f"{self.names[guess]} ({count:,})" for label, guess, count in reversed(self.confusions)}
        images, recall, precision = self.counts.images, self.counts.recall, self.counts.precision
        order = sorted(np.flatnonzero(images).tolist(), key=lambda at: (recall[at], -images[at]))
        return [ClassRow(self.names[at], int(images[at]), recall[at], precision[at], usual.get(at, "")) for at in order]

    def matrix(self) -> Matrix | None:
        """Of many classes, only those of the commonest confusions."""
        if not self.confusions:
            return None
        shown = np.flatnonzero(self.counts.images + self.counts.predicted).tolist()
        if not (is_whole := len(shown) <= MATRIX_SIDE):
            shown = list(dict.fromkeys(at for pair in self.confusions for at in pair[:2]))[:MATRIX_SIDE]
        places = np.full(len(self.names), len(shown))
        places[shown] = range(len(shown))
        counts = np.zeros((len(shown) + 1, len(shown) + 1), int)
        np.add.at(counts, (places[self.answers.labels], places[self.answers.native.classes]), 1)
        return Matrix([self.names[at] for at in shown], counts[:-1].tolist(), is_whole)

    def hurt(self) -> list[Hurt]:
        """The classes with the surest losses at another size."""
        if not self.shifts:
            return []
        worst = np.min([shift.evidence for shift in self.shifts], axis=0)
        order = [at for at in np.argsort(worst, kind="stable")[:_CLASSES_HURT].tolist() if worst[at] < 0]
        images, recall = self.counts.images, self.counts.recall
        return [
            Hurt(
                self.names[at],
                int(images[at]),
                recall[at],
                [(each.points[at], bool(each.clear[at])) for each in self.shifts],
            )
            for at in order
        ]

    def hurt_headline(self) -> str:
        losses = [
            (shift.points[at], at, guesses.row)
            for guesses, shift in zip(self.others, self.shifts, strict=True)
            for at in np.flatnonzero(shift.clear & (shift.points < 0))
        ]
        if not losses:
            return "No one class loses more at another size than chance could explain."
        points, at, row = min(losses, key=lambda loss: loss[0])
        before = self.counts.recall[at]
        fall = f"from {before:.0f}% to {before + points:.0f}% at size {format_size(row.size)}"
        return f"{self.names[at]} is hurt most: its recall falls {fall}."


def image_rows(answers: Predictions, results: SweepResults) -> Iterator[dict[str, Any]]:
    """The native model's answer, and then that of each other row."""
    native, labels, others = answers.native, answers.labels, _other_rows(answers, results)
    hits = None if labels is None else answers.hits(native)

    def named(classes: Any) -> str:
        return (
            "; ".join(answers.classes[at] for at in np.flatnonzero(classes))
            if np.ndim(classes)
            else answers.classes[classes]
        )

    def said(guesses: TopPredictions, image: int) -> str:
        return named((guesses.classes if guesses.chosen is None else guesses.chosen)[image])

    for image, file in enumerate(answers.files):
        yield {
            "file": file,
            "split": results.split,
            "label": None if labels is None else named(labels[image]),
            "prediction": said(native, image),
            "probability": float(native.probabilities[image]),
            "correct": None if hits is None else bool(hits[image]),
        } | {f"prediction {words}": said(guesses, image) for words, guesses in others.items()}


def class_rows(answers: Predictions, results: SweepResults) -> Iterator[dict[str, Any]]:
    own = answers.counts(answers.native)
    shares = {"precision": own.precision, "recall": own.recall}
    shares |= {f"recall {words}": answers.counts(each).recall for words, each in _other_rows(answers, results).items()}
    for at in np.flatnonzero(own.images + own.predicted).tolist():
        counts = {
            "class": answers.classes[at],
            "images": own.images[at],
            "predicted": own.predicted[at],
            "right": own.right[at],
        }
        yield counts | {name: None if math.isnan(values[at]) else float(values[at]) for name, values in shares.items()}


def _other_rows(answers: Predictions, results: SweepResults) -> dict[str, TopPredictions]:
    def words(row: Row) -> str:
        source = "" if row.source == results.native.source else f" of {row.source}"
        return f"at {format_size(row.size)} by {row.method}{source}"

    native = results.native
    return {
        words(each.row): each
        for each in answers.guesses
        if (each.row.source, each.row.size) != (native.source, native.size)
    }
