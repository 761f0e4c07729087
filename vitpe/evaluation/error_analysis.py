"""Where a model is wrong: a finished sweep's predictions image by image, and what follows from them for each class."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from vitpe.data.classes import are_output_indices, placeholder_names
from vitpe.data.split import DatasetSplits, Split
from vitpe.evaluation.intervals import critical_z
from vitpe.evaluation.metrics import matches_label
from vitpe.evaluation.results import Row, SweepResults
from vitpe.evaluation.sweep import ScoredRow
from vitpe.evaluation.visualize import MapPanel, draw_maps, draw_thumbnails
from vitpe.utils.private_paths import PathRedactor

_MAX_THUMBNAILS = 24


@dataclass
class ErrorAnalysis:
    """What a sweep's report shows beyond its rows.

    Attributes:
        folder: Where the images are.
        predictions: None if there are no classes to predict.
        thumbnails: Data URIs of the surest mistakes, by their index in `predictions`.
        maps: For each of a few files, a panel of attention and features at each size.
    """

    folder: str
    predictions: "Predictions | None"
    thumbnails: dict[int, str]
    maps: dict[str, list[MapPanel]]


def analyze_errors(
    results: SweepResults, scored_rows: Sequence[ScoredRow], splits: DatasetSplits, paths: PathRedactor
) -> ErrorAnalysis:
    """Collect a sweep's predictions, and draw its surest mistakes and the maps of a few images.

    Args:
        results: The sweep. One that was interrupted gets no maps.
        scored_rows: The native row, and then each of the others.
        splits: The data, whose `val` was scored.
        paths: The user's paths, which are cut out of the file names.
    """
    assert splits.val is not None
    native = scored_rows[0]
    scored_split = splits.val.take(native.scores.in_split_order("index"))

    predictions = None
    thumbnails = {}
    if native.scores.has("prediction"):
        predictions = _collect_predictions(scored_rows, scored_split, splits.classes)
        predictions = replace(predictions, files=[paths.redact(file) for file in predictions.files])
        if scored_split.has_labels:
            mistakes = predictions.surest_mistakes()[:_MAX_THUMBNAILS].tolist()
            thumbnails = draw_thumbnails(scored_split, mistakes, native)

    maps = {}
    if not results.partial:
        maps = {paths.redact(file): panels for file, panels in draw_maps(results, scored_rows, scored_split).items()}
    return ErrorAnalysis(paths.redact(scored_split.images.location), predictions, thumbnails, maps)


class TopPredictions(NamedTuple):
    """What one row of a sweep predicts for each image.

    Attributes:
        row: The row.
        classes: `[N]`, the likeliest class, as an index into `Predictions.classes`.
        probabilities: `[N]`, that class's probability.
        multi_hot: If an image may have several labels, `[N, classes]` booleans for a probability above one half.
    """

    row: Row
    classes: np.ndarray
    probabilities: np.ndarray
    multi_hot: np.ndarray | None

    @property
    def predicted_labels(self) -> np.ndarray:
        """The predictions in the form of the labels: `multi_hot` if there is one, and otherwise `classes`."""
        return self.classes if self.multi_hot is None else self.multi_hot


class ClassCounts(NamedTuple):
    """For each class, the number of images that have it, that were predicted to, and that are both."""

    num_images: np.ndarray
    num_predicted: np.ndarray
    num_correct: np.ndarray

    @property
    def recall(self) -> np.ndarray:
        """Each class's recall in percent, or NaN if it has no images."""
        return _percent(self.num_correct, self.num_images)

    @property
    def precision(self) -> np.ndarray:
        """Each class's precision in percent, or NaN if it is never predicted."""
        return _percent(self.num_correct, self.num_predicted)

    def occurring_classes(self) -> list[int]:
        """Return the classes that have an image or were predicted for one."""
        return np.flatnonzero(self.num_images + self.num_predicted).tolist()


class Confusion(NamedTuple):
    """The number of images of one class that were taken for another."""

    label: int
    prediction: int
    num_images: int


class RecallChange(NamedTuple):
    """For each class, the points of recall that a row gains over the native model, and McNemar's test of that gain."""

    points: np.ndarray
    z_scores: np.ndarray
    is_significant: np.ndarray


@dataclass
class Predictions:
    """A sweep's predictions, image by image. The methods that compare them with the labels need labels.

    Attributes:
        files: The name of each image.
        classes: The data's classes, and then any others that a model can predict.
        display_names: The same classes for a reader, with words in place of ids.
        labels: `[N]` classes or `[N, classes]` booleans, as in a split. None if the images have none.
        rows: The native model's predictions, and then each row's.
    """

    files: list[str]
    classes: list[str]
    display_names: list[str]
    labels: np.ndarray | None
    rows: list[TopPredictions]

    @property
    def native(self) -> TopPredictions:
        """The predictions of the first source at its native size."""
        return self.rows[0]

    def hits(self, predictions: TopPredictions) -> np.ndarray:
        """Return whether each image's likeliest class is its label, or one of its labels."""
        assert self.labels is not None
        top1 = torch.from_numpy(predictions.classes)[:, None]
        return matches_label(top1, torch.from_numpy(self.labels))[:, 0].numpy()

    def class_counts(self, predictions: TopPredictions) -> ClassCounts:
        """Count the images of each class, for its precision and recall."""
        assert self.labels is not None
        return ClassCounts(
            num_images=self._count_by_class(self.labels),
            num_predicted=self._count_by_class(predictions.predicted_labels),
            num_correct=self._count_labels(self._recalled(predictions)),
        )

    def confusions(self) -> list[Confusion]:
        """Return the native model's confusions, commonest first. Multi-label data has none."""
        if self.labels is None or self.labels.ndim == 2:
            return []
        pairs = np.stack([self.labels, self.native.classes], axis=1)
        wrong_pairs, counts = np.unique(pairs[~self.hits(self.native)], axis=0, return_counts=True)
        commonest_first = np.argsort(-counts, kind="stable")
        return [Confusion(*values) for values in np.column_stack([wrong_pairs, counts])[commonest_first].tolist()]

    def surest_mistakes(self) -> np.ndarray:
        """Return the indices of the images that the native model has wrong, most confident first."""
        wrong = np.flatnonzero(~self.hits(self.native))
        return wrong[np.argsort(-self.native.probabilities[wrong], kind="stable")]

    def recall_change(self, predictions: TopPredictions, num_rows: int) -> RecallChange:
        """Compare a row's recall with the native model's, image by image.

        A change is significant only after allowing for every class of `num_rows` rows.
        """
        assert self.labels is not None
        recalled = self._recalled(predictions)
        native_recalled = self._recalled(self.native)
        won = self._count_labels(recalled & ~native_recalled)
        lost = self._count_labels(native_recalled & ~recalled)
        z_scores = (won - lost) / np.sqrt(np.maximum(won + lost, 1))

        num_images = self._count_by_class(self.labels)
        num_classes = max(int(np.count_nonzero(num_images)), 1)
        is_significant = np.abs(z_scores) > critical_z(num_rows * num_classes)
        return RecallChange(_percent(won - lost, num_images), z_scores, is_significant)

    def _recalled(self, predictions: TopPredictions) -> np.ndarray:
        """Return which of the labels were predicted, as booleans in the labels' shape."""
        if predictions.multi_hot is None:
            return self.hits(predictions)
        return predictions.multi_hot & np.asarray(self.labels)

    def _count_labels(self, mask: np.ndarray) -> np.ndarray:
        """Count, for each class, the labels that a mask in their shape selects."""
        assert self.labels is not None
        return self._count_by_class(mask if self.labels.ndim == 2 else self.labels[mask])

    def _count_by_class(self, classes: np.ndarray) -> np.ndarray:
        """Count each class in `[N]` classes or `[N, classes]` booleans."""
        if classes.ndim == 2:
            return classes.sum(0)
        return np.bincount(classes, minlength=len(self.classes))


def _percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Return `part` as a percentage of `whole`, and NaN where that is zero."""
    return np.divide(100 * part, whole, out=np.full(len(part), np.nan), where=whole > 0)


def _collect_predictions(scored_rows: Sequence[ScoredRow], split: Split, data_classes: Sequence[str]) -> Predictions:
    """Gather the predictions of every row that makes any, with one numbering of the classes for all the models."""
    vocabulary = _ClassVocabulary(data_classes, split.has_labels)
    rows = []
    for scored in scored_rows:
        scores = scored.scores
        if not scores.has("prediction"):
            continue
        vocabulary.descriptions |= scored.model.spec.descriptions
        classes = scores.in_split_order("prediction")
        multi_hot = None
        # Multi-label and k-NN predictions are the data's classes already. The others are a head's outputs.
        if scores.has("class_scores"):
            multi_hot = scores.in_split_order("class_scores") > 0
        elif scored.row.scored_by != "knn":
            classes = vocabulary.add_outputs(classes, scored.model.classes, scored.source.output_indices)
        rows.append(TopPredictions(scored.row, classes, scores.in_split_order("probability"), multi_hot))

    return Predictions(
        files=[split.images.name(index) for index in range(len(split))],
        classes=list(vocabulary.indices),
        display_names=vocabulary.display_names(),
        labels=split.labels if split.has_labels else None,
        rows=rows,
    )


class _ClassVocabulary:
    """A numbering of the data's classes, which grows by each other class that a head predicts."""

    def __init__(self, data_classes: Sequence[str], labelled: bool) -> None:
        self.data_classes = data_classes
        self.indices = {name: index for index, name in enumerate(data_classes)} if labelled else {}
        self.descriptions: dict[str, str] = {}

    def add_outputs(
        self, outputs: np.ndarray, head_classes: Sequence[str], output_indices: Sequence[int] | None
    ) -> np.ndarray:
        """Return a head's predictions in this numbering, and add the classes that it lacks.

        Args:
            outputs: For each image, the index of the output that the head predicts.
            head_classes: The name of each output.
            output_indices: For each class of the data, the index of the head's output. None without labels.
        """
        names = list(head_classes)
        if len(names) == 1:
            names.insert(0, f"not {names[0]}")
        if are_output_indices(self.data_classes, output_indices, names):
            # The outputs are named by number too, so that one column never mixes the data's numbers with the model's
            # names. Those become descriptions.
            if tuple(names) != placeholder_names(len(names)):
                self.descriptions |= {
                    str(output): self.descriptions.get(name, name) for output, name in enumerate(names)
                }
            names = [str(output) for output in range(len(names))]

        data_class_of_output = {output: index for index, output in enumerate(output_indices or ())}
        class_of_output = np.zeros(len(names), np.int64)
        for output in np.unique(outputs).tolist():
            if output in data_class_of_output:
                class_of_output[output] = data_class_of_output[output]
            else:
                class_of_output[output] = self.indices.setdefault(names[output], len(self.indices))
        return class_of_output[outputs]

    def display_names(self) -> list[str]:
        """Return each class's name or, if it has a description, the first of the synonyms in that."""
        return [
            self.descriptions[name].partition(",")[0] if name in self.descriptions else name for name in self.indices
        ]
