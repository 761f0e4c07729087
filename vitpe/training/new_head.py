"""Starting a new head from a linear probe, so that its first gradients do not undo the pretrained features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.data.loading.views import EvalTransform, ViewBatches, read_batches
from vitpe.data.split import Split
from vitpe.evaluation.inference import infer, pooled_features
from vitpe.models.vit import ViT
from vitpe.utils.hardware import Hardware

_IMAGES_PER_CLASS = 5
_LEAST_IMAGES = 500
# The logits that are held at once, and the values in the optimiser's history.
_MOST_LOGITS, _MOST_HISTORY = 2**25, 2**26
_SMOOTHING = 0.1


def fit_head(model: ViT, train: Split, hardware: Hardware, workers: int | None) -> None:
    classes = len(model.spec.classes)
    count = max(_LEAST_IMAGES, _IMAGES_PER_CLASS * classes)
    sample = train.balanced_subset(min(count, _MOST_LOGITS // classes) if train.multi_label else count, seed=0)
    batches = ViewBatches(sample, [EvalTransform(model.spec.size, model.spec.preprocessing)], 64)
    features, labels = [], []
    for batch in read_batches(batches, "Fitting the new head", workers, hardware.device):
        features.append(infer(model, batch.views[0], hardware, pooled_features(model)))
        labels.append(batch.labels.to(hardware.device))
    model.adapter.load_head(linear_probe(torch.cat(features), torch.cat(labels), classes))


def linear_probe(features: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    centre = features.mean(0)
    spread = (features - centre).square().mean().sqrt().clamp_min(1e-3)
    fit = _logistic_regression if labels.ndim == 2 or len(labels) * classes <= _MOST_LOGITS else _discriminant
    weight, bias = fit((features - centre) / spread, labels, classes)
    return {"weight": weight / spread, "bias": bias - weight @ centre / spread}


def _discriminant(inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Linear discriminant analysis, which needs only each class's mean, and so suits tens of thousands of them."""
    counts = labels.bincount(minlength=classes).clamp_min(1)
    means = inputs.new_zeros(classes, inputs.shape[1]).index_add_(0, labels, inputs) / counts[:, None]
    scatter = (inputs.T @ inputs - means.T @ (means * counts[:, None])) / len(inputs)
    shrunk = scatter + 0.1 * torch.eye(len(scatter), device=scatter.device)
    weight = torch.linalg.solve(shrunk.cpu(), means.T.cpu()).T.to(means.device)
    bias = -0.5 * (weight * means).sum(1)
    # Its logits are far too sure, so they are scaled to the smoothed labels of a sample.
    stride = -(-len(inputs) * classes // (_MOST_LOGITS // 4))
    logits = F.linear(inputs[::stride], weight, bias)
    scale = min(
        (2 ** (-step / 2) for step in range(24)),
        key=lambda scale: F.cross_entropy(scale * logits, labels[::stride], label_smoothing=_SMOOTHING).item(),
    )
    return scale * weight, scale * bias


def _logistic_regression(inputs: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    weight, bias = (nn.Parameter(inputs.new_zeros(shape)) for shape in ((classes, inputs.shape[1]), (classes,)))
    history = min(max(_MOST_HISTORY // weight.numel(), 3), 50)
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=50, history_size=history, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = F.linear(inputs, weight, bias)
        if labels.ndim == 2:
            fit = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(inputs)
        else:
            fit = F.cross_entropy(logits, labels, label_smoothing=_SMOOTHING)
        value = fit + 10 * weight.square().sum() / len(inputs)
        value.backward()
        return value

    optimiser.step(loss)
    return weight.detach(), bias.detach()
