"""Per-image scores, and the statistics made from them."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

from vitpe.transfer.results import Difference

_Z95 = 1.959964
NEIGHBOURS = 20
_NEIGHBOUR_TEMPERATURE = 0.07


@dataclass
class Tally:
    """What is kept of each image under one move: a few numbers, never its logits."""

    batches: list[dict[str, np.ndarray]] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def column(self, name: str) -> np.ndarray | None:
        return np.concatenate([batch[name] for batch in self.batches]) if name in self.batches[0] else None

    def mean(self, name: str, scale: float = 100) -> float | None:
        values = self.column(name)
        return None if values is None else float(scale * values.sum(dtype=np.float64) / len(values))

    def images_per_second(self) -> float:
        """Of one device. The slowest batch is left out, since the first pays for warming up."""
        timed = sorted(zip(self.seconds, (len(batch["agrees"]) for batch in self.batches), strict=True))
        seconds, images = zip(*(timed[:-1] or timed), strict=True)
        return sum(images) / sum(seconds)

    def calibration_error(self) -> float | None:
        """Expected calibration error in percent, over 15 equal bins of confidence."""
        confidence, correct = self.column("confidence"), self.column("top1")
        if confidence is None or correct is None:
            return None
        return 100 * binary_calibration_error(torch.from_numpy(confidence), torch.from_numpy(correct).long(), 15).item()


def rank_scores(class_scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    hits = class_scores.topk(min(5, class_scores.shape[1])).indices == labels[:, None]
    hits &= class_scores.gather(1, labels[:, None]).isfinite()
    return {"top1": hits[:, 0], "top5": hits.any(1)}


def head_scores(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    losses = F.cross_entropy(logits, labels, reduction="none")
    return rank_scores(logits, labels) | {"loss": losses, "confidence": logits.softmax(1).amax(1)}


def agreement(outputs: Tensor, native: Tensor, are_logits: bool) -> Tensor:
    """Per image, whether the class is the native model's or, for features, the cosine between the two."""
    return outputs.argmax(1) == native.argmax(1) if are_logits else F.cosine_similarity(outputs, native)


def similarity(outputs: Tensor, native: Tensor, are_logits: bool) -> Tensor:
    """Per image, the cosine between two outputs, less the part that all images share.

    Top-1 agreement is too coarse for a few dozen images, and KL divergence rewards a model for being unsure.
    """
    if are_logits:
        outputs, native = outputs - outputs.mean(1, keepdim=True), native - native.mean(1, keepdim=True)
    shared = native.mean(0)
    return F.cosine_similarity(outputs - shared, native - shared)


def neighbour_votes(features: Tensor, bank: Tensor, bank_labels: Tensor, classes: int) -> Tensor:
    """Log votes per class from the nearest rows of a normalised bank, weighted by cosine as in DINO."""
    nearest = (F.normalize(features) @ bank.T).topk(min(NEIGHBOURS, len(bank)))
    weights = (nearest.values / _NEIGHBOUR_TEMPERATURE).exp()
    return features.new_zeros(len(features), classes).scatter_add_(1, bank_labels[nearest.indices], weights).log()


def wilson_interval(percent: float, count: int) -> tuple[float, float]:
    share, spread = percent / 100, _Z95**2 / count
    half = _Z95 * math.sqrt(share * (1 - share) / count + spread / (4 * count))
    centre = share + spread / 2
    return max(100 * (centre - half) / (1 + spread), 0.0), min(100 * (centre + half) / (1 + spread), 100.0)


def paired_difference(values: np.ndarray, baseline: np.ndarray) -> Difference:
    """From per-image scores between 0 and 1.

    Hits get Bonett and Price's adjustment, one more image won by each side, so that few images never look certain.
    """
    gains = values.astype(np.float64) - baseline
    padded = np.append(gains, [1, -1]) if values.dtype == bool else gains
    half = _Z95 * padded.std() / math.sqrt(len(padded))
    return Difference(*(float(100 * share) for share in (gains.mean(), padded.mean() - half, padded.mean() + half)))
