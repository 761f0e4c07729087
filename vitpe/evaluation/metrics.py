"""Per-image scores, and the metrics made from them."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

from vitpe.evaluation.intervals import Outcome

_JACKKNIFE_BLOCKS = 20
NEIGHBOURS = 20
_NEIGHBOUR_TEMPERATURE = 0.07


@dataclass
class Tally:
    """What is kept of each image under one move: a few numbers, and its logits only if it may have several labels.

    Attributes:
        groups: The number of each image's patient or other group, for the whole split, if the data has groups.
    """

    batches: list[dict[str, np.ndarray]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    groups: np.ndarray | None = None

    def column(self, name: str) -> np.ndarray | None:
        return np.concatenate([batch[name] for batch in self.batches]) if name in self.batches[0] else None

    def in_order(self, name: str) -> np.ndarray | None:
        """As the images stand in their split."""
        values = self.column(name)
        return None if values is None else values[np.argsort(np.asarray(self.column("index")))]

    def groups_in_order(self) -> np.ndarray | None:
        return None if self.groups is None else self.groups[np.asarray(self.in_order("index"))]

    def mean(self, name: str, scale: float = 100) -> float | None:
        values = self.column(name)
        return None if values is None else float(scale * values.sum(dtype=np.float64) / len(values))

    def images_per_second(self) -> float:
        """Of one device. The slowest batch is left out, since the first pays for warming up."""
        timed = sorted(zip(self.seconds, (len(batch["agrees"]) for batch in self.batches), strict=True))
        seconds, images = zip(*(timed[:-1] or timed), strict=True)
        return sum(images) / sum(seconds)

    def balanced_top1(self) -> float | None:
        """The mean of the classes' accuracies."""
        labels, hits = self.column("label"), self.column("top1")
        if labels is None or hits is None or labels.ndim == 2:
            return None
        counts = np.bincount(labels)
        return float(100 * (np.bincount(labels, hits)[counts > 0] / counts[counts > 0]).mean())

    @cached_property
    def average_precisions(self) -> tuple[float, np.ndarray] | None:
        """The mean average precision, and the same with each of twenty blocks of images left out."""
        scores, truth = self.column("class_scores"), self.column("label")
        if scores is None or truth is None:
            return None
        indices = np.asarray(self.column("index"))
        units = indices if self.groups is None else self.groups[indices]
        blocks = np.unique(units % _JACKKNIFE_BLOCKS, return_inverse=True)[1]
        whole, *parts = _mean_average_precisions(scores, truth, blocks).tolist()
        return whole, np.array(parts)

    def outcome(self) -> Outcome:
        if self.average_precisions:
            return {"map": [self.average_precisions[0], *self.average_precisions[1].tolist()]}
        name = "top1" if "top1" in self.batches[0] else "agrees"
        outcome = {name: np.asarray(self.in_order(name)).tolist()}
        groups = self.groups_in_order()
        return outcome if groups is None else outcome | {"groups": groups.tolist()}

    def calibration_error(self) -> float | None:
        """Expected calibration error in percent, over 15 equal bins of confidence."""
        confidence, correct = self.column("probability"), self.column("top1")
        if confidence is None or correct is None or "loss" not in self.batches[0] or "class_scores" in self.batches[0]:
            return None
        return 100 * binary_calibration_error(torch.from_numpy(confidence), torch.from_numpy(correct).long(), 15).item()


def softmax_logits(logits: Tensor) -> Tensor:
    """Return a head of one logit as two, for no and yes, whose softmax is its sigmoid. Other logits are unchanged."""
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def rank_scores(class_scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """With `[N, classes]` labels, a guess is right if it is any of the image's."""
    best = class_scores.topk(min(5, class_scores.shape[1]))
    hits = labels.gather(1, best.indices) > 0 if labels.ndim == 2 else best.indices == labels[:, None]
    hits &= best.values.isfinite()
    return {"top1": hits[:, 0], "top5": hits.any(1)}


def head_scores(logits: Tensor, labels: Tensor, outputs: Tensor, multi_label: bool = False) -> dict[str, Tensor]:
    """`outputs` has the index among the logits of each class of the data. `multi_label` describes the model."""
    if labels.ndim == 2:
        own = logits[:, outputs]
        losses = F.binary_cross_entropy_with_logits(own, labels, reduction="none").mean(1)
        return rank_scores(own, labels) | best_guess(own, True) | {"loss": losses, "class_scores": own}
    multi_label = multi_label and logits.shape[1] > 1
    logits = softmax_logits(logits)
    losses = F.cross_entropy(logits, outputs[labels], reduction="none")
    return rank_scores(logits, outputs[labels]) | best_guess(logits, multi_label) | {"loss": losses}


def best_guess(logits: Tensor, multi_label: bool) -> dict[str, Tensor]:
    chances = logits.sigmoid() if multi_label else logits.softmax(1)
    # topk, as for the accuracy, since argmax may break a tie otherwise.
    return {"guess": logits.topk(min(5, logits.shape[1])).indices[:, 0], "probability": chances.amax(1)}


def mean_average_precision(scores: np.ndarray, truth: np.ndarray) -> float:
    """In percent, over the classes that occur. A class's is the mean precision at the score of each of its images."""
    return float(_mean_average_precisions(scores, truth, np.zeros(len(scores), np.int64))[0])


def _mean_average_precisions(scores: np.ndarray, truth: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the mean average precision of all the images, and then with each of the numbered groups left out."""
    count = int(groups.max(initial=0)) + 1
    # Row 0 keeps every group, and row g + 1 all but group g.
    keeps = np.vstack([np.ones(count), 1 - np.eye(count)])
    totals = np.zeros(count + 1)
    classes = np.zeros(count + 1)
    for column in np.flatnonzero(truth.any(0)):
        class_scores = np.ascontiguousarray(scores[:, column])
        present = np.flatnonzero(truth[:, column])
        thresholds = np.unique(class_scores[present])
        # By threshold and group: the images whose scores reach that threshold and no higher one.
        cells = np.searchsorted(thresholds, class_scores, side="right") * count + groups
        shape = (len(thresholds) + 1, count)
        called = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)[:0:-1] @ keeps.T
        found = np.bincount(cells[present], minlength=math.prod(shape)).reshape(shape)[:0:-1] @ keeps.T
        precisions = found.cumsum(0) / np.maximum(called.cumsum(0), 1)
        positives = found.sum(0)
        totals += (precisions * found).sum(0) / np.maximum(positives, 1)
        classes += positives > 0
    return 100 * totals / np.maximum(classes, 1)


def agreement(outputs: Tensor, native: Tensor, are_logits: bool) -> Tensor:
    """Per image, whether the class is the native model's or, for features, the cosine between the two."""
    if not are_logits:
        return F.cosine_similarity(outputs, native)
    return softmax_logits(outputs).argmax(1) == softmax_logits(native).argmax(1)


def similarity(outputs: Tensor, native: Tensor, are_logits: bool) -> Tensor:
    """Per image, the cosine between two outputs, less the part that all images share.

    Top-1 agreement is too coarse for a few dozen images, and KL divergence rewards a model for being unsure.
    """
    if are_logits and outputs.shape[1] == 1:
        # A cosine of single numbers is only their sign.
        return 1 - (outputs.sigmoid() - native.sigmoid()).abs()[:, 0]
    if are_logits:
        outputs, native = outputs - outputs.mean(1, keepdim=True), native - native.mean(1, keepdim=True)
    shared = native.mean(0)
    return F.cosine_similarity(outputs - shared, native - shared)


def expected_loss(outputs: Tensor, native: Tensor, are_logits: bool) -> Tensor:
    """Per image, the accuracy that is likely lost, from no labels. For features, it is one less their cosine.

    Where two models differ, one of their two classes is taken to be right, at the odds that the native model gives.
    """
    if not are_logits:
        return 1 - F.cosine_similarity(outputs, native)
    outputs = softmax_logits(outputs)
    native = softmax_logits(native)
    margins = native.amax(1) - native.gather(1, outputs.argmax(1, keepdim=True))[:, 0]
    return (margins / 2).tanh()


def neighbour_votes(features: Tensor, bank: Tensor, bank_labels: Tensor, classes: int) -> Tensor:
    """Log votes per class from the nearest rows of a normalised bank, weighted by cosine as in DINO."""
    nearest = (F.normalize(features) @ bank.T).topk(min(NEIGHBOURS, len(bank)))
    weights = (nearest.values / _NEIGHBOUR_TEMPERATURE).exp()
    if bank_labels.ndim == 2:
        return (torch.einsum("nk,nkc->nc", weights, bank_labels[nearest.indices]) / weights.sum(1, keepdim=True)).log()
    return features.new_zeros(len(features), classes).scatter_add_(1, bank_labels[nearest.indices], weights).log()


def neighbour_scores(votes: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """With several labels, a class's share of the votes stands as its probability."""
    if labels.ndim == 1:
        return rank_scores(votes, labels) | best_guess(votes, False)
    logits = votes.exp().logit(1e-6)
    return rank_scores(votes, labels) | best_guess(logits, True) | {"class_scores": logits}
