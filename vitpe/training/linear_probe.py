"""The linear probe: a calibrated logistic regression on a model's frozen features.

It is all of `--tune probe`. It also starts the new head of any other fine-tune, whose first gradients then do not undo
the pretrained features.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn

from vitpe.data.datamodule import ImageDataModule
from vitpe.data.eval_batches import EvalBatches, EvalTransform, read_batches
from vitpe.data.split import Split
from vitpe.evaluation.inference import feature_extractor, infer
from vitpe.models.param_groups import has_default_init, parameters_with_roles
from vitpe.models.vit import ViT
from vitpe.utils.hardware import Hardware

# The sample that starts a fine-tune's head.
_IMAGES_PER_CLASS = 5
_MIN_IMAGES = 500
_BATCH_SIZE = 64
_TIMM_HEAD_STD = 0.02
_L2_PENALTY = 10
_COVARIANCE_SHRINKAGE = 0.1
# The temperature is fitted to out-of-fold logits. Folds are taken until there are enough, and with too few it stays 1.
_NUM_FOLDS = 5
_ENOUGH_CALIBRATION_IMAGES = 1_000
_MIN_CALIBRATION_IMAGES = 10
_LOGIT_SCALES = [2 ** (step / 8) for step in range(-96, 33)]
# Memory limits: the logits that are held at once, and the values in L-BFGS's history.
_MAX_LOGITS = 2**25
_MAX_CALIBRATION_LOGITS = 2**21
_MAX_HISTORY_VALUES = 2**26


def fit_heads(
    models: Sequence[ViT], train: Split, hardware: Hardware, num_workers: int | None, balanced: bool = False
) -> list[str]:
    """Fit each model's head, in place, to its features of the images, which are read once for all the models.

    Args:
        models: Models with the same classes, on the device and in eval mode. Each sees the images at its own size.
        train: The labelled images.
        hardware: The device and precision to run at.
        num_workers: The processes that decode.
        balanced: Give every class the same weight, whatever its number of images.

    Returns:
        A message for each image that could not be read.
    """
    batches = EvalBatches(train, [EvalTransform(model.size, model.preprocessing) for model in models], _BATCH_SIZE)
    features: list[list[Tensor]] = [[] for _ in models]
    indices = []
    unreadable: list[str] = []
    for batch in read_batches(batches, "Fitting the new head", num_workers, hardware.device, unreadable):
        indices += batch.indices.tolist()
        for model, images, model_features in zip(models, batch.views, features, strict=True):
            model_features.append(infer(model, images, hardware, feature_extractor(model)))

    labels = train.targets(indices).to(hardware.device)
    folds = torch.from_numpy(assign_folds(train)[indices]).to(hardware.device)
    for model, model_features in zip(models, features, strict=True):
        model.adapter.load_head(linear_probe(torch.cat(model_features), labels, model.num_classes, folds, balanced))
    return unreadable


def fit_head(model: ViT, train: Split, hardware: Hardware, num_workers: int | None) -> None:
    """Fit the head that a fine-tune starts from, to a class-balanced sample of the training images."""
    num_images = max(_MIN_IMAGES, _IMAGES_PER_CLASS * model.num_classes)
    if train.multi_label:
        num_images = min(num_images, _MAX_LOGITS // model.num_classes)
    fit_heads([model], train.balanced_subset(num_images, seed=0), hardware, num_workers)


def has_zero_head(model: ViT) -> bool:
    """Return whether a model has a trained backbone under a head that is all zeros, as `create_model` makes it."""
    if not (model.provenance.trained and model.classes):
        return False
    return not any(parameter.any() for parameter in _head_parameters(model))


def has_untrained_head(model: ViT) -> bool:
    """Return whether a model has a trained backbone under a head that is as vitpe, torch or timm initialises one."""
    if not (model.provenance.trained and model.classes):
        return False
    weight, *others = _head_parameters(model)
    has_zero_bias = bool(others) and not others[0].any()
    has_timm_init = has_zero_bias and abs(weight.std().item() - _TIMM_HEAD_STD) < 0.1 * _TIMM_HEAD_STD
    return has_zero_head(model) or has_default_init(weight) or has_timm_init


def fit_head_in_trainer(model: ViT, data: ImageDataModule, strategy: Strategy) -> None:
    """Fit a new head at the start of a Lightning fit."""
    training_modes = {module: module.training for module in model.modules()}
    fit_head(model.eval(), data.train_split, Hardware(model.device, torch.float32), data.config.workers)
    for module, training in training_modes.items():
        module.training = training
    # The ranks' kernels may round differently, and DDP has compared the weights already.
    for parameter in _head_parameters(model):
        parameter.data.copy_(strategy.broadcast(parameter.detach().cpu()))


def _head_parameters(model: ViT) -> list[Tensor]:
    return [parameter for parameter, role in parameters_with_roles(model) if role.in_head]


def assign_folds(split: Split) -> np.ndarray:
    """Give each image a cross-validation fold. Each class is spread over them, and a group or copies share one."""
    units = split.content_hashes if split.group_indices is None else split.group_indices
    _, first_images, unit_of_image = np.unique(units, return_index=True, return_inverse=True)
    by_class = np.argsort(split.strata()[first_images], kind="stable")
    unit_folds = np.empty(len(first_images), np.int64)
    unit_folds[by_class] = np.arange(len(first_images)) % _NUM_FOLDS
    return unit_folds[unit_of_image]


def linear_probe(
    features: Tensor, labels: Tensor, num_classes: int, folds: Tensor | None = None, balanced: bool = False
) -> dict[str, Tensor]:
    """Fit a linear classifier, fold a cross-validated temperature into it, and return its state dict.

    Args:
        features: `[N, D]`.
        labels: Class indices, or `[N, classes]` of 0 and 1.
        num_classes: The number of outputs.
        folds: Each image's fold, from `assign_folds`. By default they take turns.
        balanced: Give every class the same weight. It applies to class indices.
    """
    mean = features.mean(0)
    std = (features - mean).square().mean().sqrt().clamp_min(1e-3)
    inputs = (features - mean) / std
    uses_discriminant = labels.ndim == 1 and len(labels) * num_classes > _MAX_LOGITS
    if folds is None:
        folds = torch.arange(len(labels), device=labels.device) % _NUM_FOLDS

    def fit(mask: Tensor | slice) -> tuple[Tensor, Tensor]:
        if uses_discriminant:
            return _linear_discriminant(inputs[mask], labels[mask], num_classes)
        return _logistic_regression(inputs[mask], labels[mask], num_classes, balanced)

    logits = []
    logit_labels = []
    max_images = max(min(_ENOUGH_CALIBRATION_IMAGES, _MAX_CALIBRATION_LOGITS // num_classes), _MIN_CALIBRATION_IMAGES)
    for fold in range(_NUM_FOLDS):
        held_out = _held_out_indices(labels, folds == fold, num_classes, max_images)
        if len(held_out):
            logits.append(F.linear(inputs[held_out], *fit(folds != fold)))
            logit_labels.append(labels[held_out])
        if sum(map(len, logits)) >= max_images:
            break
    scale = 1.0
    if sum(map(len, logits)) >= _MIN_CALIBRATION_IMAGES:
        scale = fit_logit_scale(torch.cat(logits), torch.cat(logit_labels))

    weight, bias = fit(slice(None))
    return {"weight": scale * weight / std, "bias": scale * (bias - weight @ mean / std)}


def can_fit_temperature(train: Split) -> bool:
    """Return whether enough images can be held out, each with its class still in the other folds."""
    folds = torch.from_numpy(assign_folds(train))
    labels = train.targets(list(range(len(train))))
    num_classes = int(labels.max()) + 1
    held_out = [_held_out_indices(labels, folds == fold, num_classes, len(train)) for fold in range(_NUM_FOLDS)]
    return sum(map(len, held_out)) >= _MIN_CALIBRATION_IMAGES


def _held_out_indices(labels: Tensor, in_fold: Tensor, num_classes: int, max_images: int) -> Tensor:
    """Return up to `max_images` of a fold's images, without those of a class that the other folds lack."""
    if in_fold.all():
        return labels.new_empty(0, dtype=torch.long)
    if labels.ndim == 1:
        in_fold = in_fold & (labels[~in_fold].bincount(minlength=num_classes)[labels] > 0)
    indices = in_fold.nonzero()[:, 0]
    stride = max(math.ceil(len(indices) / max_images), 1)
    return indices[::stride]


def fit_logit_scale(logits: Tensor, labels: Tensor) -> float:
    """Return the inverse temperature with the least cross-entropy on held-out logits (Guo et al., 2017).

    The labels are smoothed by one image's worth, as in Platt scaling. Otherwise a few images that are all right would
    make the head infinitely sure.
    """
    smoothing = 1 / (len(labels) + 2)

    def loss_at(scale: float) -> float:
        if labels.ndim == 2:
            targets = labels.float().lerp(torch.full_like(logits, 0.5), smoothing)
            return F.binary_cross_entropy_with_logits(scale * logits, targets).item()
        return F.cross_entropy(scale * logits, labels, label_smoothing=smoothing).item()

    return min(_LOGIT_SCALES, key=loss_at)


@torch.enable_grad()
def _logistic_regression(inputs: Tensor, labels: Tensor, num_classes: int, balanced: bool) -> tuple[Tensor, Tensor]:
    weight = nn.Parameter(inputs.new_zeros(num_classes, inputs.shape[1]))
    bias = nn.Parameter(inputs.new_zeros(num_classes))
    history_size = min(max(_MAX_HISTORY_VALUES // weight.numel(), 3), 10)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=50, history_size=history_size, line_search_fn="strong_wolfe")
    class_weights = None
    if balanced and labels.ndim == 1:
        class_weights = 1 / labels.bincount(minlength=num_classes).clamp_min(1)

    def closure() -> Tensor:
        optimizer.zero_grad()
        logits = F.linear(inputs, weight, bias)
        if labels.ndim == 2:
            loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(inputs)
        else:
            loss = F.cross_entropy(logits, labels, class_weights)
        loss = loss + _L2_PENALTY * weight.square().sum() / len(inputs)
        loss.backward()
        return loss

    optimizer.step(closure)
    return weight.detach(), bias.detach()


def _linear_discriminant(inputs: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    """Fit by linear discriminant analysis, which needs only each class's mean, and so suits tens of thousands."""
    counts = labels.bincount(minlength=num_classes).clamp_min(1)
    means = inputs.new_zeros(num_classes, inputs.shape[1]).index_add_(0, labels, inputs) / counts[:, None]
    covariance = (inputs.T @ inputs - means.T @ (means * counts[:, None])) / len(inputs)
    covariance = covariance + _COVARIANCE_SHRINKAGE * torch.eye(len(covariance), device=covariance.device)
    weight = torch.linalg.solve(covariance.cpu(), means.T.cpu()).T.to(means.device)
    return weight, -0.5 * (weight * means).sum(1)
