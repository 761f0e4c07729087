"""Initialising a new head with a linear probe, so that its first gradients do not undo the pretrained features."""

import math

import torch
import torch.nn.functional as F
from lightning.pytorch.strategies import Strategy
from torch import Tensor, nn

from vitpe.data.datamodule import ImageDataModule
from vitpe.data.eval_batches import EvalBatches, EvalTransform, read_batches
from vitpe.data.split import Split
from vitpe.evaluation.inference import feature_extractor, infer
from vitpe.models.param_groups import parameters_with_roles
from vitpe.models.vit import ViT
from vitpe.utils.hardware import Hardware

_IMAGES_PER_CLASS = 5
_MIN_IMAGES = 500
_BATCH_SIZE = 64
_LABEL_SMOOTHING = 0.1
_L2_PENALTY = 10
_COVARIANCE_SHRINKAGE = 0.1
# Memory limits: the logits that are held at once, and the values in L-BFGS's history.
_MAX_LOGITS = 2**25
_MAX_HISTORY_VALUES = 2**26


def fit_head(model: ViT, train: Split, hardware: Hardware, num_workers: int | None) -> None:
    """Fit the model's head, in place, to its frozen features of a class-balanced sample of the training images."""
    num_images = max(_MIN_IMAGES, _IMAGES_PER_CLASS * model.num_classes)
    if train.multi_label:
        num_images = min(num_images, _MAX_LOGITS // model.num_classes)
    sample = train.balanced_subset(num_images, seed=0)
    batches = EvalBatches(sample, [EvalTransform(model.size, model.preprocessing)], _BATCH_SIZE)
    features = []
    labels = []
    for batch in read_batches(batches, "Fitting the new head", num_workers, hardware.device):
        features.append(infer(model, batch.views[0], hardware, feature_extractor(model)))
        labels.append(batch.labels.to(hardware.device))
    model.adapter.load_head(linear_probe(torch.cat(features), torch.cat(labels), model.num_classes))


def fit_head_if_new(model: ViT, data: ImageDataModule, strategy: Strategy) -> None:
    """At the start of a Lightning fit, probe a head that is all zeros on a trained backbone."""
    head = [parameter for parameter, role in parameters_with_roles(model) if role.in_head]
    if not (model.provenance.trained and model.classes) or any(parameter.any() for parameter in head):
        return
    training_modes = {module: module.training for module in model.modules()}
    fit_head(model.eval(), data.train_split, Hardware(model.device, torch.float32), data.config.workers)
    for module, training in training_modes.items():
        module.training = training
    # The ranks' kernels may round differently, and DDP has compared the weights already.
    for parameter in head:
        parameter.data.copy_(strategy.broadcast(parameter.detach().cpu()))


def linear_probe(features: Tensor, labels: Tensor, num_classes: int) -> dict[str, Tensor]:
    """Fit a linear classifier, and return its state dict.

    Args:
        features: `[N, D]`.
        labels: Class indices, or `[N, classes]` of 0 and 1.
        num_classes: The number of outputs.
    """
    mean = features.mean(0)
    std = (features - mean).square().mean().sqrt().clamp_min(1e-3)
    standardized = (features - mean) / std
    if labels.ndim == 2 or len(labels) * num_classes <= _MAX_LOGITS:
        weight, bias = _logistic_regression(standardized, labels, num_classes)
    else:
        weight, bias = _linear_discriminant(standardized, labels, num_classes)
    return {"weight": weight / std, "bias": bias - weight @ mean / std}


def _logistic_regression(inputs: Tensor, labels: Tensor, num_classes: int) -> tuple[Tensor, Tensor]:
    weight = nn.Parameter(inputs.new_zeros(num_classes, inputs.shape[1]))
    bias = nn.Parameter(inputs.new_zeros(num_classes))
    history_size = min(max(_MAX_HISTORY_VALUES // weight.numel(), 3), 50)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=50, history_size=history_size, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        logits = F.linear(inputs, weight, bias)
        if labels.ndim == 2:
            loss = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(inputs)
        else:
            loss = F.cross_entropy(logits, labels, label_smoothing=_LABEL_SMOOTHING)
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
    bias = -0.5 * (weight * means).sum(1)

    # Its logits are far too confident, so a temperature is fitted to the smoothed labels of a sample.
    stride = math.ceil(len(inputs) * num_classes / (_MAX_LOGITS // 4))
    logits = F.linear(inputs[::stride], weight, bias)

    def loss_at(scale: float) -> float:
        return F.cross_entropy(scale * logits, labels[::stride], label_smoothing=_LABEL_SMOOTHING).item()

    scale = min((2 ** (-step / 2) for step in range(24)), key=loss_at)
    return scale * weight, scale * bias
