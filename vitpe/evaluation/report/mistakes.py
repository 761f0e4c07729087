"""The parts of a report that show a model's mistakes: the page's section, predictions.csv and per_class.csv."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vitpe.evaluation.error_analysis import Predictions, TopPredictions
from vitpe.evaluation.results import SweepResults
from vitpe.evaluation.selection import choose_rows
from vitpe.sizes import format_size

_MAX_MATRIX_CLASSES = 20
_MAX_RECALL_DROPS = 10


class ClassSummary(NamedTuple):
    """One class's scores. `confused_with` names its commonest wrong prediction, with the count, or is empty."""

    name: str
    num_images: int
    recall: float
    precision: float
    confused_with: str


class ConfusionMatrix(NamedTuple):
    """A confusion matrix, of all the classes or of some.

    Attributes:
        names: The classes that are shown.
        counts: A row for each as the label, a column for each as the prediction, and a last column for all the others.
        is_complete: Whether every class that occurs is shown.
    """

    names: list[str]
    counts: list[list[int]]
    is_complete: bool


class RecallDrop(NamedTuple):
    """A class that loses recall at another size.

    Attributes:
        recall: Its recall at the native size.
        changes: For each other size, the points of recall that it gains, and whether that is significant.
    """

    name: str
    num_images: int
    recall: float
    changes: list[tuple[float, bool]]


class MistakeReport:
    """The native model's mistakes on labelled images, and the classes that other sizes hurt.

    Attributes:
        other_sizes: The predictions of the first source's chosen row at each size but the native one.
        recall_changes: What each of those gains over the native size.
    """

    def __init__(self, predictions: Predictions, results: SweepResults) -> None:
        self.predictions = predictions
        self.names = predictions.display_names
        self.counts = predictions.class_counts(predictions.native)
        self.confusions = predictions.confusions()
        self.num_wrong = int((~predictions.hits(predictions.native)).sum())

        chosen = choose_rows(results, results.native.source)
        other_rows = [row for size, row in chosen.items() if size != results.native.size]
        self.other_sizes = [next(top for top in predictions.rows if top.row is row) for row in other_rows]
        self.recall_changes = [predictions.recall_change(top, num_rows=len(other_rows)) for top in self.other_sizes]

    def headline(self) -> str:
        """Name the commonest mistake or, for multi-label data, the class that is missed most."""
        if not self.num_wrong:
            return "No image is mistaken."
        if not self.confusions:
            worst = self.class_summaries()[0]
            return (
                f"The class that is missed most is {worst.name}: "
                f"{worst.recall:.0f}% of its {worst.num_images:,} images are found."
            )
        label, prediction, count = self.confusions[0]
        if self.num_wrong == 1:
            return f"The only mistake is {self.names[label]} taken for {self.names[prediction]}."
        if count == 1:
            return f"No two of the {self.num_wrong:,} mistakes are alike."
        return (
            f"The commonest mistake is {self.names[label]} taken for {self.names[prediction]}: {count:,} of its "
            f"{self.counts.num_images[label]:,} images, and {count / self.num_wrong:.0%} of all mistakes."
        )

    def class_summaries(self) -> list[ClassSummary]:
        """Return the classes that have images, lowest recall first, and of equal recall the largest first."""
        confused_with: dict[int, str] = {}
        for label, prediction, count in self.confusions:
            confused_with.setdefault(label, f"{self.names[prediction]} ({count:,})")
        num_images = self.counts.num_images
        recall = self.counts.recall
        precision = self.counts.precision
        labels = sorted(np.flatnonzero(num_images).tolist(), key=lambda label: (recall[label], -num_images[label]))
        return [
            ClassSummary(
                name=self.names[label],
                num_images=int(num_images[label]),
                recall=recall[label],
                precision=precision[label],
                confused_with=confused_with.get(label, ""),
            )
            for label in labels
        ]

    def confusion_matrix(self) -> ConfusionMatrix | None:
        """Return the matrix, if anything is confused. Of many classes, it has those of the commonest confusions."""
        if not self.confusions:
            return None
        shown = self.counts.occurring_classes()
        is_complete = len(shown) <= _MAX_MATRIX_CLASSES
        if not is_complete:
            confused = [index for confusion in self.confusions for index in (confusion.label, confusion.prediction)]
            shown = list(dict.fromkeys(confused))[:_MAX_MATRIX_CLASSES]

        # Each class's row and column. Those that are not shown share the last ones.
        positions = np.full(len(self.names), len(shown))
        positions[shown] = range(len(shown))
        counts = np.zeros((len(shown) + 1, len(shown) + 1), int)
        np.add.at(counts, (positions[self.predictions.labels], positions[self.predictions.native.classes]), 1)
        return ConfusionMatrix([self.names[index] for index in shown], counts[:-1].tolist(), is_complete)

    def recall_drops(self) -> list[RecallDrop]:
        """Return the classes with the surest losses of recall at another size, surest first."""
        if not self.recall_changes:
            return []
        lowest_z = np.min([change.z_scores for change in self.recall_changes], axis=0)
        labels = np.argsort(lowest_z, kind="stable")[:_MAX_RECALL_DROPS].tolist()
        recall = self.counts.recall
        return [
            RecallDrop(
                name=self.names[label],
                num_images=int(self.counts.num_images[label]),
                recall=recall[label],
                changes=[(change.points[label], bool(change.is_significant[label])) for change in self.recall_changes],
            )
            for label in labels
            if lowest_z[label] < 0
        ]

    def recall_drop_headline(self) -> str:
        """Name the class with the largest significant loss of recall at another size."""
        drops = []
        for top, change in zip(self.other_sizes, self.recall_changes, strict=True):
            for label in np.flatnonzero(change.is_significant & (change.points < 0)):
                drops.append((change.points[label], label, top.row.size))
        if not drops:
            return "No one class loses more at another size than chance could explain."
        points, label, size = min(drops, key=lambda drop: drop[0])
        native_recall = self.counts.recall[label]
        return (
            f"{self.names[label]} is hurt most: its recall falls from {native_recall:.0f}% "
            f"to {native_recall + points:.0f}% at size {format_size(size)}."
        )


def image_csv_rows(predictions: Predictions, results: SweepResults) -> Iterator[dict[str, Any]]:
    """Yield the rows of predictions.csv: for each image, the native model's prediction and then each other row's."""
    native = predictions.native
    labels = predictions.labels
    hits = None if labels is None else predictions.hits(native)
    other_rows = _other_rows_by_title(predictions, results)

    def class_names(label: Any) -> str:
        """Return the name of one class, or the names of those that a multi-hot vector has."""
        if np.ndim(label):
            return "; ".join(predictions.classes[index] for index in np.flatnonzero(label))
        return predictions.classes[label]

    for index, file in enumerate(predictions.files):
        cells = {
            "file": file,
            "split": results.split,
            "label": None if labels is None else class_names(labels[index]),
            "prediction": class_names(native.predicted_labels[index]),
            "probability": float(native.probabilities[index]),
            "correct": None if hits is None else bool(hits[index]),
        }
        for title, top in other_rows.items():
            cells[f"prediction {title}"] = class_names(top.predicted_labels[index])
        yield cells


def class_csv_rows(predictions: Predictions, results: SweepResults) -> Iterator[dict[str, Any]]:
    """Yield the rows of per_class.csv: for each class, the native model's scores and then each other row's recall."""
    counts = predictions.class_counts(predictions.native)
    percentages = {"precision": counts.precision, "recall": counts.recall}
    for title, top in _other_rows_by_title(predictions, results).items():
        percentages[f"recall {title}"] = predictions.class_counts(top).recall

    for index in counts.occurring_classes():
        cells = {
            "class": predictions.classes[index],
            "images": counts.num_images[index],
            "predicted": counts.num_predicted[index],
            "right": counts.num_correct[index],
        }
        for column, values in percentages.items():
            cells[column] = None if math.isnan(values[index]) else float(values[index])
        yield cells


def _other_rows_by_title(predictions: Predictions, results: SweepResults) -> dict[str, TopPredictions]:
    """Return the predictions of all but the first source at its native size, by a title such as "at 96 by crop"."""
    native = results.native
    by_title = {}
    for top in predictions.rows:
        row = top.row
        title = f"at {format_size(row.size)} by {row.method}"
        if row.source != native.source:
            by_title[f"{title} of {row.source}"] = top
        elif row.size != native.size:
            by_title[title] = top
    return by_title
