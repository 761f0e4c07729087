"""Scores for each image of a batch, and the metrics that `PerImageScores` makes from them.

"Native" outputs are those of the model at the size that it was trained at, which a resized model is compared with.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

from vitpe.evaluation.inference import coarser_grid, pool_to_grid
from vitpe.evaluation.intervals import Outcome, jackknife

NUM_NEIGHBORS = 20
_KNN_TEMPERATURE = 0.07
_TOP_K = 5
_NUM_CALIBRATION_BINS = 15
_NUM_JACKKNIFE_BLOCKS = 20
_MIN_TIMED_BATCHES = 3
# In logits. It is fitted to true losses, which scripts/benchmark_estimate.py measures.
_WINNERS_MARGIN = 0.7


@dataclass
class PerImageScores:
    """What a sweep keeps of each image for one resized model: a few numbers, and logits only for multi-label data.

    Attributes:
        batches: For each batch, these columns, or those of them that apply:
            `index` is the image's index in its split, and `label` its class, or a boolean for each class.
            `top1`, `top5` and `loss` score the outputs against the label.
            `prediction` and `probability` are the likeliest class and its probability.
            `class_scores` has a logit for each class, if an image may have several labels.
            `agrees` and `patch_agreement` compare the outputs and the patch features with the native ones.
        seconds: The time that the model took on each batch.
        groups: The number of each image's patient or other group, for the whole split, if the data has groups.
    """

    batches: list[dict[str, np.ndarray]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    groups: np.ndarray | None = None

    def has(self, name: str) -> bool:
        """Return whether there is a column of this name."""
        return name in self.batches[0]

    def column(self, name: str) -> np.ndarray:
        """Return a column over all the batches, in the order that the images were scored."""
        return np.concatenate([batch[name] for batch in self.batches])

    def in_split_order(self, name: str) -> np.ndarray:
        """Return a column in the order that the images have in their split."""
        return self.column(name)[np.argsort(self.column("index"))]

    def groups_in_split_order(self) -> np.ndarray | None:
        """Return the group of each scored image, to go with `in_split_order`."""
        if self.groups is None:
            return None
        return self.groups[self.in_split_order("index")]

    def batch_sizes(self) -> list[int]:
        """Return the number of images in each batch."""
        return [len(batch["index"]) for batch in self.batches]

    def mean(self, name: str, scale: float = 100) -> float | None:
        """Return the mean of a column, by default in percent. None if there is no such column."""
        if not self.has(name):
            return None
        values = self.column(name)
        return float(scale * values.sum(dtype=np.float64) / len(values))

    def images_per_second(self) -> float:
        """Return the throughput of one device."""
        seconds, batch_sizes = self._warm_timings()
        return float(batch_sizes.sum() / seconds.sum())

    def latency_interval(self) -> tuple[float, float] | None:
        """Return the 95% interval of the milliseconds for each image, or None if too few batches were timed."""
        seconds, batch_sizes = self._warm_timings()
        if len(seconds) < _MIN_TIMED_BATCHES:
            return None
        # On a logarithmic scale, which keeps the interval above zero.
        without_each_batch = np.log((seconds.sum() - seconds) / (batch_sizes.sum() - batch_sizes))
        log_latency = jackknife(math.log(seconds.sum() / batch_sizes.sum()), without_each_batch)
        return 1000 * math.exp(log_latency.low), 1000 * math.exp(log_latency.high)

    def _warm_timings(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the batches' seconds and sizes. The slowest is left out, since the first pays for warming up."""
        timings = sorted(zip(self.seconds, self.batch_sizes(), strict=True))
        if len(timings) > 1:
            timings.pop()
        seconds, batch_sizes = zip(*timings, strict=True)
        return np.array(seconds), np.array(batch_sizes)

    def chance_score(self, output_indices: Sequence[int] | None) -> float | None:
        """Return the score that these predictions would be expected to get if they were shuffled among the images.

        Args:
            output_indices: For each class of the data, the index of the head's output. None for nearest neighbours.
        """
        if not self.has("top1"):
            return None
        labels = self.column("label")
        if labels.ndim == 2:
            # The average precision of a random ranking is the share of the images that have the class.
            return float(100 * labels.sum() / max(labels[:, labels.any(0)].size, 1))
        if output_indices is not None:
            labels = np.array(output_indices)[labels]
        num_predicted = np.bincount(self.column("prediction"), minlength=labels.max() + 1)
        return float(100 * num_predicted[labels].mean() / len(labels))

    def balanced_top1(self) -> float | None:
        """Return the mean of the classes' accuracies, in percent. None unless each image has one label."""
        if not self.has("top1") or self.has("class_scores"):
            return None
        labels = self.column("label")
        num_images = np.bincount(labels)
        num_correct = np.bincount(labels, weights=self.column("top1"))
        present = num_images > 0
        return float(100 * (num_correct[present] / num_images[present]).mean())

    def calibration_error(self) -> float | None:
        """Return the expected calibration error in percent, over 15 equal bins of confidence.

        None unless a head was scored, on images with one label each.
        """
        if not self.has("loss") or self.has("class_scores"):
            return None
        confidence = torch.from_numpy(self.column("probability"))
        correct = torch.from_numpy(self.column("top1")).long()
        return 100 * binary_calibration_error(confidence, correct, _NUM_CALIBRATION_BINS).item()

    @cached_property
    def jackknife_map(self) -> tuple[float, np.ndarray] | None:
        """The mean average precision, and the same with each of twenty blocks of images left out, for `jackknife`.

        None unless an image may have several labels.
        """
        if not self.has("class_scores"):
            return None
        indices = self.column("index")
        # The images of a group are left out together.
        units = indices if self.groups is None else self.groups[indices]
        _, blocks = np.unique(units % _NUM_JACKKNIFE_BLOCKS, return_inverse=True)
        precisions = _leave_one_block_out_map(self.column("class_scores"), self.column("label"), blocks)
        return float(precisions[0]), precisions[1:]

    def outcome(self) -> Outcome:
        """Return what `compare_outcomes` needs to pair these scores with others on the same images."""
        if self.jackknife_map:
            overall, without_each_block = self.jackknife_map
            return {"map": [overall, *without_each_block.tolist()]}
        metric = "top1" if self.has("top1") else "agrees"
        outcome = {metric: self.in_split_order(metric).tolist()}
        groups = self.groups_in_split_order()
        if groups is not None:
            outcome["groups"] = groups.tolist()
        return outcome


def head_scores(logits: Tensor, labels: Tensor, output_indices: Tensor, multi_label: bool = False) -> dict[str, Tensor]:
    """Score a head's logits against the labels, and return columns for `PerImageScores`.

    Args:
        logits: `[N, outputs]`.
        labels: `[N]` classes of the data, or `[N, classes]` zeros and ones if an image may have several.
        output_indices: For each class of the data, the index of the model's output.
        multi_label: Whether the model has a sigmoid for each output, whatever the data has.
    """
    class_scores, targets = _align_with_labels(logits, labels, output_indices)
    scores = topk_hits(class_scores, targets)
    if labels.ndim == 2:
        scores |= top_prediction(class_scores, multi_label=True)
        scores["loss"] = F.binary_cross_entropy_with_logits(class_scores, targets, reduction="none").mean(1)
        scores["class_scores"] = class_scores
    else:
        scores |= head_prediction(logits, multi_label)
        scores["loss"] = F.cross_entropy(class_scores, targets, reduction="none")
    return scores


def top1_hits(logits: Tensor, labels: Tensor, output_indices: Tensor) -> Tensor:
    """Return whether a head is right on each image, as `head_scores` counts it.

    Args:
        logits: `[N, outputs]`.
        labels: `[N]` classes of the data, or `[N, classes]` if an image may have several. Any of them is then right.
        output_indices: For each class of the data, the index of the model's output.
    """
    class_scores, targets = _align_with_labels(logits, labels, output_indices)
    return topk_hits(class_scores, targets)["top1"]


def _align_with_labels(logits: Tensor, labels: Tensor, output_indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return logits and labels that number the classes alike: as the data does if it is multi-label, else the model."""
    if labels.ndim == 2:
        return logits[:, output_indices], labels
    return expand_binary_logits(logits), output_indices[labels]


def topk_hits(class_scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return whether each image's label is first among its scores, as `top1`, and in the first five, as `top5`.

    A class whose score is not finite, such as one that is masked or has no votes, is never a hit.
    """
    top = class_scores.topk(min(_TOP_K, class_scores.shape[1]))
    hits = matches_label(top.indices, labels) & top.values.isfinite()
    return {"top1": hits[:, 0], "top5": hits.any(1)}


def matches_label(predictions: Tensor, labels: Tensor) -> Tensor:
    """Return which of `[N, K]` predicted classes are right. With `[N, classes]` labels, any of an image's is right."""
    if labels.ndim == 2:
        return labels.gather(1, predictions) > 0
    return predictions == labels[:, None]


def head_prediction(logits: Tensor, multi_label: bool) -> dict[str, Tensor]:
    """Return `top_prediction` for a head's logits. A head of one logit chooses between no and yes."""
    is_binary = logits.shape[1] == 1
    return top_prediction(expand_binary_logits(logits), multi_label=multi_label and not is_binary)


def top_prediction(logits: Tensor, multi_label: bool) -> dict[str, Tensor]:
    """Return each image's likeliest class, as `prediction`, and its `probability`."""
    probabilities = logits.sigmoid() if multi_label else logits.softmax(1)
    # The same call as in `topk_hits`, since argmax may break a tie another way.
    top = logits.topk(min(_TOP_K, logits.shape[1]))
    return {"prediction": top.indices[:, 0], "probability": probabilities.amax(1)}


def expand_binary_logits(logits: Tensor) -> Tensor:
    """Return a head of one logit as two, for no and yes, whose softmax is its sigmoid. Other logits are unchanged."""
    return F.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def knn_scores(features: Tensor, labels: Tensor, bank: Tensor, bank_labels: Tensor) -> dict[str, Tensor]:
    """Classify images by their nearest neighbours, and return columns for `PerImageScores`.

    Each neighbour's vote is weighted by its cosine, as in DINO.

    Args:
        features: `[N, D]`, of the images to score.
        labels: Their `[N]` classes, or `[N, classes]` zeros and ones if an image may have several.
        bank: `[M, D]` features of unit length, among which the neighbours are found.
        bank_labels: The labels of the bank, in the form of `labels`.
    """
    nearest = (F.normalize(features) @ bank.T).topk(min(NUM_NEIGHBORS, len(bank)))
    weights = (nearest.values / _KNN_TEMPERATURE).exp()
    neighbor_labels = bank_labels[nearest.indices]
    if bank_labels.ndim == 2:
        votes = torch.einsum("nk,nkc->nc", weights, neighbor_labels) / weights.sum(1, keepdim=True)
    else:
        num_classes = 1 + max(int(bank_labels.max()), int(labels.max()))
        votes = features.new_zeros(len(features), num_classes).scatter_add_(1, neighbor_labels, weights)

    log_votes = votes.log()
    scores = topk_hits(log_votes, labels)
    if labels.ndim == 1:
        return scores | top_prediction(log_votes, multi_label=False)
    # With several labels, a class's share of the votes stands as its probability.
    logits = log_votes.exp().logit(eps=1e-6)
    return scores | top_prediction(logits, multi_label=True) | {"class_scores": logits}


def mean_average_precision(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean average precision in percent, over the classes that occur.

    Both arrays are `[N, classes]`. A class's average precision is the mean of the precisions at its images' scores.
    """
    one_block = np.zeros(len(scores), np.int64)
    return float(_leave_one_block_out_map(scores, labels, one_block)[0])


def _leave_one_block_out_map(scores: np.ndarray, labels: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return the mean average precision of all the images, and then with each block of them left out.

    `blocks` has the number of each image's block, from 0.
    """
    num_blocks = int(blocks.max(initial=0)) + 1
    # [subsets, blocks]. Subset 0 keeps every block, and subset b + 1 all but block b.
    subsets = np.vstack([np.ones(num_blocks), 1 - np.eye(num_blocks)])
    precision_sums = np.zeros(len(subsets))
    num_classes = np.zeros(len(subsets))
    for class_index in np.flatnonzero(labels.any(0)):
        class_scores = np.ascontiguousarray(scores[:, class_index])
        positives = np.flatnonzero(labels[:, class_index])
        thresholds = np.unique(class_scores[positives])

        # Each image goes in the bin of its block and of the highest threshold that its score reaches.
        bins = np.searchsorted(thresholds, class_scores, side="right") * num_blocks + blocks
        shape = (len(thresholds) + 1, num_blocks)
        image_counts = np.bincount(bins, minlength=math.prod(shape)).reshape(shape)
        positive_counts = np.bincount(bins[positives], minlength=math.prod(shape)).reshape(shape)
        # [thresholds, subsets], from the highest threshold down. Row 0, of images that reach none, is dropped.
        predicted = image_counts[:0:-1] @ subsets.T
        true_positives = positive_counts[:0:-1] @ subsets.T

        precisions = true_positives.cumsum(0) / np.maximum(predicted.cumsum(0), 1)
        num_positives = true_positives.sum(0)
        precision_sums += (precisions * true_positives).sum(0) / np.maximum(num_positives, 1)
        num_classes += num_positives > 0
    return 100 * precision_sums / np.maximum(num_classes, 1)


def output_agreement(outputs: Tensor, native: Tensor, are_logits: bool) -> Tensor:
    """Return for each image whether its class is the native one or, for features, the cosine between the two."""
    if not are_logits:
        return F.cosine_similarity(outputs, native)
    return expand_binary_logits(outputs).argmax(1) == expand_binary_logits(native).argmax(1)


def output_similarity(outputs: Tensor, native: Tensor, are_logits: bool) -> Tensor:
    """Return for each image the cosine between its outputs and the native ones, less the part that all images share.

    Top-1 agreement is too coarse for a few dozen images, and KL divergence rewards a model for being unsure.
    """
    if are_logits and outputs.shape[1] == 1:
        # A cosine of single numbers is only their sign.
        return 1 - (outputs.sigmoid() - native.sigmoid()).abs()[:, 0]
    if are_logits:
        outputs = outputs - outputs.mean(1, keepdim=True)
        native = native - native.mean(1, keepdim=True)
    mean_output = native.mean(0)
    return F.cosine_similarity(outputs - mean_output, native - mean_output)


def expected_accuracy_loss(outputs: Tensor, native: Tensor, are_logits: bool) -> Tensor:
    """Estimate for each image, without labels, the accuracy that is lost against the native outputs.

    Where the two models differ, one of their two classes is taken to be right, at the odds that the native model gives,
    less a constant: it overrates the class that it chose. So where it was nearly undecided, a change counts as a gain.
    For features, the loss is one less their cosine.
    """
    if not are_logits:
        return 1 - F.cosine_similarity(outputs, native)
    predictions = expand_binary_logits(outputs).argmax(1, keepdim=True)
    native = expand_binary_logits(native)
    margins = native.amax(1) - native.gather(1, predictions)[:, 0]
    differs = predictions[:, 0] != native.argmax(1)
    return differs * ((margins - _WINNERS_MARGIN) / 2).tanh()


def patch_agreement(patches: Tensor, native: Tensor) -> Tensor:
    """Return for each image the mean cosine between its patch features and the native ones of the same region.

    Both are `[N, D, H, W]`, and are compared on the coarser of their grids.
    """
    grid = coarser_grid((patches.shape[2], patches.shape[3]), (native.shape[2], native.shape[3]))
    return F.cosine_similarity(pool_to_grid(patches, grid), pool_to_grid(native, grid)).mean((1, 2))
