"""What the student's classifier is trained towards: the teacher's probabilities, and the labels if there are any.

A *class target* is a row of weights on the student's `log_probabilities`. A label is added to the teacher's row.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.models.spec import ModelSpec

# A class is drawn no more than this many times as often as it would be among equal classes, or as all the others.
_MAX_CLASS_SHARE = 2
# So few views of one class come together by chance, and are not thinned.
_MIN_CLASS_LIMIT = 3
# No view is drawn more than this many times as often as it would be without weights.
_MAX_WEIGHT = 8
_CROWDED = 2


def log_probabilities(logits: Tensor, spec: ModelSpec) -> Tensor:
    """Return the log of each class's probability and, for sigmoids, that of each class's absence after them."""
    if not spec.uses_sigmoid:
        return logits.log_softmax(1)
    # A softmax would let all the logits drift together, which changes every sigmoid.
    return torch.cat([F.logsigmoid(logits), F.logsigmoid(-logits)], dim=1)


def label_targets(labels: Tensor, class_outputs: list[int], spec: ModelSpec) -> Tensor:
    """Return labels as class targets, which are zero for the outputs that the labels say nothing about.

    Args:
        labels: `[N]` classes of the data, or `[N, classes]` zeros and ones if an image may have several.
        class_outputs: The index of the model's output for each class of the data.
        spec: The model's.
    """
    outputs = torch.tensor(class_outputs)
    num_outputs = len(spec.classes)
    width = 2 * num_outputs if spec.uses_sigmoid else num_outputs
    if labels.ndim == 1:
        # For a head of one logit, `class_outputs` has 0 for no and 1 for yes.
        columns = 1 - outputs[labels] if num_outputs == 1 else outputs[labels]
        return F.one_hot(columns, width).float()

    targets = torch.zeros(len(labels), width)
    targets[:, outputs] = labels
    if not spec.uses_sigmoid:
        return F.normalize(targets, p=1)
    targets[:, num_outputs + outputs] = 1 - labels
    return targets


def balancing_weights(class_targets: Tensor, spec: ModelSpec) -> np.ndarray:
    """Return how often to draw each view, with a mean of 1, so that no class crowds out the others.

    A student that is mostly shown a few classes comes to give those whenever it is unsure.
    """
    crowding = _crowding(class_targets, spec)
    weights = 1 / np.maximum(crowding, 1)
    # The few strays among images of a few classes would be learned by heart.
    while weights.max() > _MAX_WEIGHT * weights.mean():
        crowding = crowding / 1.1
        weights = 1 / np.maximum(crowding, 1)
    return weights / weights.mean()


def crowded_share(class_targets: Tensor, spec: ModelSpec) -> float:
    """Return the share of the views that are of classes with far more than their share."""
    return float((_crowding(class_targets, spec) > _CROWDED).mean())


def _crowding(class_targets: Tensor, spec: ModelSpec) -> np.ndarray:
    """Return how many views share each view's class, as a multiple of the most that one class should have."""
    num_views = len(class_targets)
    if not spec.classes or spec.uses_sigmoid:
        return np.zeros(num_views)
    # The count is soft, so that a common class's misread views are thinned with it.
    probabilities = F.normalize(class_targets.float().cpu(), p=1)
    counts = (probabilities @ probabilities.sum(0)).double().numpy()
    limits = _MAX_CLASS_SHARE * np.minimum(num_views / len(spec.classes), num_views - counts)
    return counts / np.maximum(limits, _MIN_CLASS_LIMIT)


def effective_share(weights: np.ndarray) -> float:
    """Return the share of their number that weighted views are worth (Kish's effective sample size)."""
    return float(weights.mean() ** 2 / np.square(weights).mean())


def weighted_order(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one shuffled pass over some views, in which each comes as often as its weight says, give or take one."""
    order = rng.permutation(len(weights))
    positions = np.arange(len(weights)) + rng.random()
    drawn = np.searchsorted(np.cumsum(weights[order]), positions, side="right").clip(max=len(weights) - 1)
    return rng.permutation(order[drawn])
