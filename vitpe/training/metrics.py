"""The loss of a `Classifier`, and the torchmetrics that it logs for each validation or test loader."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.classification import MultilabelStatScores
from torchmetrics.utilities import dim_zero_cat

from vitpe.evaluation.metrics import expand_binary_logits, mean_average_precision, topk_hits
from vitpe.sizes import format_size


def classification_loss(
    logits: Tensor,
    labels: Tensor,
    multi_label: bool,
    label_smoothing: float = 0.0,
    class_weights: Tensor | None = None,
) -> Tensor:
    """Return each image's cross-entropy.

    Args:
        logits: `[N, classes]`, or `[N, 1]` for a binary head.
        labels: Class indices, or `[N, classes]` soft labels.
        multi_label: Use binary cross-entropy on each output. It is not smoothed.
        label_smoothing: The share of each target that is spread over all classes.
        class_weights: A weight for each class or, with `multi_label`, for each class's positives.
    """
    if multi_label:
        losses = F.binary_cross_entropy_with_logits(logits, labels.float(), pos_weight=class_weights, reduction="none")
        return losses.mean(1)

    labels = _squeeze_labels(labels)
    logits = expand_binary_logits(logits)
    if labels.ndim == 2 and labels.is_floating_point():
        # In torch 2.11, F.cross_entropy with soft labels would make the model compile again for each batch size.
        targets = labels * (1 - label_smoothing) + label_smoothing / logits.shape[1]
        losses = -(targets * logits.log_softmax(1)).sum(1)
    else:
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)

    if class_weights is None:
        return losses
    # By each image's own class. As cross_entropy's weight, it would pull smoothed labels towards the rare classes.
    if labels.ndim == 2:
        return losses * (labels @ class_weights)
    return losses * class_weights[labels.clamp_min(0)]


def per_image_loss(loss: Tensor, images: Tensor) -> Tensor:
    """Return one loss for each image, from a loss function that may have taken their mean."""
    if loss.ndim == 1:
        return loss
    return loss.mean().expand(images.shape[0])


def _squeeze_labels(labels: Tensor) -> Tensor:
    """Turn the `[N, 1]` column of class indices that some datasets give into `[N]`."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    return labels


class EvalMetrics(nn.ModuleDict):
    """Metrics, by the name under which they are logged. Lightning reduces them over the ranks, and resets them.

    Each is created when it is first updated, since the loaders and the number of classes are not known before.
    """

    def __init__(self) -> None:
        super().__init__()
        self._image_sizes: dict[int, torch.Size] = {}

    def loader_suffix(self, dataloader_idx: int, images: Tensor) -> str:
        """Return the end of a loader's metric names: none for the first, and else its image size, if unique."""
        if dataloader_idx == 0:
            self._image_sizes = {0: images.shape[2:]}
            return ""
        size = self._image_sizes.setdefault(dataloader_idx, images.shape[2:])
        if list(self._image_sizes.values()).count(size) == 1:
            return f"_{format_size(size)}"
        return f"/dataloader_idx_{dataloader_idx}"

    def update_all(
        self, stage: str, suffix: str, logits: Tensor, labels: Tensor, losses: Tensor, multi_label: bool
    ) -> list[str]:
        """Add a batch to a loader's metrics, and return their names.

        Args:
            stage: "val" or "test".
            suffix: From `loader_suffix`.
            logits: The model's outputs.
            labels: As the loader gave them.
            losses: One for each image.
            multi_label: Whether an image may have several labels.
        """
        names = []

        def update(measure: str, create: Callable[[], Metric], *values: Tensor) -> None:
            names.append(f"{stage}_{measure}{suffix}")
            self._get_or_create(names[-1], create, logits.device).update(*values)

        if multi_label:
            targets = labels > 0.5
        else:
            logits, targets = _as_class_scores(logits, _squeeze_labels(labels))
        mean = partial(MeanMetric, nan_strategy="disable")
        update("loss", mean, losses)
        hits = topk_hits(logits, targets)
        for measure in hits:
            update(measure, mean, 100.0 * hits[measure])
        if multi_label:
            update("map", MeanAveragePrecision, logits, labels)
        else:
            update("balanced_top1", partial(BalancedAccuracy, logits.shape[1]), hits["top1"], targets)
        return names

    def _get_or_create(self, name: str, create: Callable[[], Metric], device: torch.device) -> Any:
        if name not in self:
            # In float32, a sum would depend on how the images fall to the ranks.
            dtype = torch.float32 if device.type == "mps" else torch.float64
            with torch.inference_mode(False):
                self[name] = create().set_dtype(dtype).to(device)
        metric: Any = self[name]
        if not metric.update_called:
            # `Trainer.validate` resets it in inference mode, and a later fit could not add to those tensors in place.
            with torch.inference_mode(False):
                metric.reset()
        return metric


def _as_class_scores(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return a score for each class and one class for each image, without the images that cross-entropy ignores."""
    if logits.shape[1] == 1:
        logits = expand_binary_logits(logits)
        labels = labels.round()
    targets = labels.argmax(1) if labels.ndim == 2 else labels.long()
    return logits[targets >= 0], targets[targets >= 0]


class BalancedAccuracy(MultilabelStatScores):
    """The mean recall of the classes that occur, in percent.

    `MulticlassRecall` would also count a class that is only predicted, and builds a confusion matrix for each batch,
    which takes 3.8 GB for ImageNet-21k. So the counts come from one-hot labels.
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__(num_labels=num_classes, average=None, validate_args=False)

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add a batch. `preds` says whether each image was a top-1 hit, and `target` has its class."""
        if len(target):
            one_hot = F.one_hot(target, self.num_labels)
            super().update(one_hot * preds[:, None], one_hot)

    def compute(self) -> Tensor:
        true_positives, _, _, false_negatives = self._final_state()
        return (100 * true_positives / (true_positives + false_negatives)).nanmean()


class MeanAveragePrecision(Metric):
    """The mean average precision that `vitpe.evaluate` reports, in percent."""

    logits: list[Tensor]
    labels: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("logits", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.logits.append(logits)
        self.labels.append(labels.float())

    def compute(self) -> Tensor:
        logits = dim_zero_cat(self.logits).cpu().numpy()
        labels = dim_zero_cat(self.labels).cpu().numpy()
        return torch.tensor(mean_average_precision(logits, labels > 0.5), device=self.device)
