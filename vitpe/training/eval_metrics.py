"""The loss and accuracy of a validation or a test, for each of its loaders."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.utilities import dim_zero_cat

from vitpe.evaluation.metrics import mean_average_precision
from vitpe.sizes import format_size


class EvalMetrics(nn.ModuleDict):
    """Metrics, by the name under which they are logged. Lightning joins the ranks' and resets them."""

    def __init__(self) -> None:
        super().__init__()
        self._shapes: dict[int, torch.Size] = {}

    def suffix(self, loader: int, images: Tensor) -> str:
        """Nothing for the first loader. For another, the size of its images, if that tells it apart."""
        if loader == 0:
            self._shapes = {}
        shape = self._shapes.setdefault(loader, images.shape[2:])
        if loader == 0:
            return ""
        return (
            f"_{format_size(shape)}" if list(self._shapes.values()).count(shape) == 1 else f"/dataloader_idx_{loader}"
        )

    def add(self, name: str, kind: Callable[[], Metric], *values: Tensor) -> Any:
        if name not in self:
            # In float32, a sum would depend on how the images fall to the ranks.
            dtype = torch.float32 if values[0].device.type == "mps" else torch.float64
            with torch.inference_mode(False):
                self[name] = kind().set_dtype(dtype).to(values[0].device)
        metric: Any = self[name]
        metric.update(*values)
        return metric


def mean() -> Metric:
    return MeanMetric(nan_strategy="disable")


class BalancedAccuracy(Metric):
    """The mean accuracy of the classes that occur. torchmetrics' also counts a class that is only guessed."""

    counts: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.add_state("counts", torch.zeros(2, classes), "sum")

    def update(self, hits: Tensor, truth: Tensor) -> None:
        counted = torch.stack([hits, torch.ones_like(hits)]).to(self.counts.dtype)
        self.counts = self.counts.index_add(1, truth, counted)

    def compute(self) -> Tensor:
        return (self.counts[0] / self.counts[1]).nanmean()


class MeanAveragePrecision(Metric):
    scores: list[Tensor]
    truth: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        for name in ("scores", "truth"):
            self.add_state(name, [], "cat")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        self.scores.append(logits)
        self.truth.append(labels.float())

    def compute(self) -> Tensor:
        scores, truth = (dim_zero_cat(own).cpu().numpy() for own in (self.scores, self.truth))
        return torch.tensor(mean_average_precision(scores, truth > 0.5), device=self.device)
