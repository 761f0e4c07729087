"""The loss and accuracy of a validation or a test, for each of its loaders."""

import torch
from torch import Tensor, nn
from torchmetrics import MeanMetric

from vitpe.sizes import format_size


class EvalMetrics(nn.ModuleDict):
    """Means over images, by the name under which they are logged. Lightning joins the ranks' and resets them."""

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

    def add(self, name: str, values: Tensor) -> MeanMetric:
        if name not in self:
            # In float32, the sum would depend on how the images fall to the ranks.
            dtype = torch.float32 if values.device.type == "mps" else torch.float64
            with torch.inference_mode(False):
                self[name] = MeanMetric(nan_strategy="disable").set_dtype(dtype).to(values.device)
        metric = self[name]
        assert isinstance(metric, MeanMetric)
        metric.update(values)
        return metric


def percent_correct(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """For each image, 100 or 0. Labels that are shares of the classes count as their largest."""
    truth = labels.argmax(1) if labels.ndim == 2 else labels
    hits = logits.topk(min(5, logits.shape[1])).indices == truth[:, None]
    return {"top1": 100.0 * hits[:, 0], "top5": 100.0 * hits.any(1)}
