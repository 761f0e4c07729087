"""The loss of a `Classifier`, and the torchmetrics that it logs for each validation or test loader."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric, MetricCollection
from torchmetrics.classification import MultilabelStatScores
from torchmetrics.utilities import dim_zero_cat

from vitpe.errors import UserError
from vitpe.evaluation.metrics import expand_binary_logits, mean_average_precision, topk_hits
from vitpe.sizes import format_size

_BUILT_IN_METRICS = ("loss", "top1", "top5", "balanced_top1", "map")
_REGRESSION_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_REGRESSION_FUNCTIONS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)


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


def is_regression_loss(loss: object) -> bool:
    """Return whether a loss is one of torch's for regression."""
    return isinstance(loss, _REGRESSION_LOSSES) or any(loss is function for function in _REGRESSION_FUNCTIONS)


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

    Args:
        user_metrics: As `Classifier`'s `metrics`.
        is_regression: The labels are not classes, so there is no accuracy.
    """

    def __init__(self, user_metrics: Any = None, is_regression: bool = False) -> None:
        super().__init__()
        self._image_sizes: dict[int, torch.Size] = {}
        self._scores_classes = not is_regression
        # Copied for each stage and loader, and so not registered themselves.
        self._user_metrics: dict[str, Metric] = {}
        if user_metrics is not None:
            if isinstance(user_metrics, Mapping):
                user_metrics = dict(user_metrics.items())
            self._user_metrics = {str(name): metric for name, metric in MetricCollection(user_metrics).items()}
        for name in self._user_metrics:
            if name in _BUILT_IN_METRICS:
                raise UserError(f"Classifier logs val_{name} itself. Give your metric another name.")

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

        mean = partial(_in_high_precision, partial(MeanMetric, nan_strategy="disable"), logits.device)
        update("loss", mean, losses)
        for measure, metric in self._user_metrics.items():
            if len(logits):
                inputs = _user_metric_inputs(logits, labels, multi_label)
                if f"{stage}_{measure}{suffix}" not in self:
                    _require_scalar(measure, metric, inputs)
                update(measure, metric.clone, *inputs)
            else:
                names.append(f"{stage}_{measure}{suffix}")
                self._get_or_create(names[-1], metric.clone, logits.device)

        if self._scores_classes and not multi_label and not _are_classes(logits, labels):
            if f"{stage}_top1{suffix}" in self:
                raise UserError(
                    f"Some labels are not classes of the model's {logits.shape[1]} outputs. For regression, pass one "
                    "of torch's regression losses, such as loss=torch.nn.MSELoss()."
                )
            self._scores_classes = False
        if not self._scores_classes:
            return names

        if multi_label:
            targets = labels > 0.5
        else:
            logits, targets = _as_class_scores(logits, _squeeze_labels(labels))
        hits = topk_hits(logits, targets)
        for measure in hits:
            update(measure, mean, 100.0 * hits[measure])
        if multi_label:
            update("map", partial(_in_high_precision, MeanAveragePrecision, logits.device), logits, labels)
        else:
            balanced = partial(_in_high_precision, partial(BalancedAccuracy, logits.shape[1]), logits.device)
            update("balanced_top1", balanced, hits["top1"], targets)
        return names

    def _get_or_create(self, name: str, create: Callable[[], Metric], device: torch.device) -> Any:
        if name not in self:
            with torch.inference_mode(False):
                self[name] = create().to(device)
        metric: Any = self[name]
        if not metric.update_called:
            # `Trainer.validate` resets it in inference mode, and a later fit could not add to those tensors in place.
            with torch.inference_mode(False):
                metric.reset()
        return metric


def _in_high_precision(create: Callable[[], Metric], device: torch.device) -> Metric:
    """Create a metric in float64 where the device has it. In float32, a sum depends on the number of ranks."""
    return create().set_dtype(torch.float32 if device.type == "mps" else torch.float64)


def _require_scalar(name: str, metric: Metric, inputs: Sequence[Tensor]) -> None:
    """Refuse, at its first batch, a metric whose value Lightning could not log after the last."""
    # Some metrics warn or raise if one batch is too few images.
    try:
        with warnings.catch_warnings(action="ignore"):
            value = metric.clone().to(inputs[0].device)(*inputs)
    except ValueError:
        return
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise UserError(
            f"The metric {name} gives several values, and Lightning logs one. Average it, or compute it in a "
            "callback, from the logits that on_validation_batch_end gets."
        )


def _user_metric_inputs(logits: Tensor, labels: Tensor, multi_label: bool) -> tuple[Tensor, Tensor]:
    """Return the logits and the labels in the shapes and types that torchmetrics takes."""
    if multi_label:
        return logits, labels.round().long() if labels.is_floating_point() else labels
    if logits.shape[1] == 1:
        return logits[:, 0], _squeeze_labels(labels)
    return logits, _squeeze_labels(labels)


def _are_classes(logits: Tensor, labels: Tensor) -> bool:
    """Return whether labels could be classes or soft labels for these logits. A regression's targets seldom could."""
    labels = _squeeze_labels(labels)
    if not labels.is_floating_point():
        return True
    if labels.ndim == 1 and logits.shape[1] > 1:
        return bool((labels == labels.round()).all() and (labels < logits.shape[1]).all())
    return bool(((labels >= 0) & (labels <= 1)).all())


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
