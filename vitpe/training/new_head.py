"""Starting a new head from a linear probe, so that its first gradients do not undo the pretrained features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.data.loading.views import View, ViewBatches, read_batches
from vitpe.data.split import Split
from vitpe.hardware import Hardware
from vitpe.model.vit import ViT
from vitpe.transfer.inference import infer, pooled_features

_IMAGES_PER_CLASS = 5
_LEAST_IMAGES = 500


def fit_head(model: ViT, train: Split, hardware: Hardware, workers: int | None) -> None:
    classes = len(model.spec.classes)
    sample = train.balanced_subset(max(_LEAST_IMAGES, _IMAGES_PER_CLASS * classes), seed=0)
    batches = ViewBatches(sample, [View(model.spec.size, model.spec.preprocessing)], 64)
    features, labels = [], []
    for batch in read_batches(batches, "Fitting the new head", workers, hardware.device):
        features.append(infer(model, batch.views[0], hardware, pooled_features(model)))
        labels.append(batch.labels.to(hardware.device))
    model.adapter.load_head(_logistic_regression(torch.cat(features), torch.cat(labels), classes))


def _logistic_regression(features: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    centre = features.mean(0)
    spread = (features - centre).square().mean().sqrt().clamp_min(1e-3)
    inputs = (features - centre) / spread
    weight, bias = (nn.Parameter(inputs.new_zeros(shape)) for shape in ((classes, inputs.shape[1]), (classes,)))
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        logits = F.linear(inputs, weight, bias)
        if labels.ndim == 2:
            fit = F.binary_cross_entropy_with_logits(logits, labels, reduction="sum") / len(inputs)
        else:
            fit = F.cross_entropy(logits, labels, label_smoothing=0.1)
        value = fit + 10 * weight.square().sum() / len(inputs)
        value.backward()
        return value

    optimiser.step(loss)
    return {"weight": weight.detach() / spread, "bias": (bias - weight @ centre / spread).detach()}
