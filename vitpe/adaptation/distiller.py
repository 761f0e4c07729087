"""The LightningModule that teaches a student."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.adaptation.exam import Exam, percent
from vitpe.adaptation.lessons import Lessons, activations
from vitpe.evaluation.patch_features import on_grid
from vitpe.models.vit import ViT
from vitpe.training.optimised import ClippedModule

_WARMUP = 0.05
_IMAGES_AT_THE_PLAIN_RATE, _MOST_RATE_FACTOR = 12, 2
_SOFTENING = 2.0
_FEATURE_WEIGHT = 4.0
_TOKEN_WEIGHT = 20.0
# In passes over the images: how many do no harm, and how many the student then remembers at the full rate.
_FREE_PASSES, _REMEMBERED_PASSES = 50, 20


class Distiller(ClippedModule):
    """Matches the teacher's logits, if it has any, its features, and its patch tokens.

    A few hundred images give a few hundred logit vectors, but tens of thousands of tokens.

    Attributes:
        done: The share of the budget that is spent, which sets the rate. A callback keeps it.
    """

    centre: Tensor
    spread: Tensor
    feature_variance: Tensor

    def __init__(self, student: ViT, groups: list[dict[str, Any]], exam: Exam) -> None:
        super().__init__()
        self.student, self.groups, self.exam, self.done = student, groups, exam, 0.0
        self.strict_loading = False
        self._learning = [weight for group in groups for weight in group["params"]]
        self._at_the_start = [weight.detach().clone() for weight in self._learning]

    def prepare(self, sample: Lessons, images_per_step: int, images: int) -> None:
        self._passes_per_step = images_per_step / images
        factor = min(math.sqrt(images_per_step / _IMAGES_AT_THE_PLAIN_RATE), _MOST_RATE_FACTOR)
        self._peaks = [factor * group["lr"] for group in self.groups]
        # A few channels are huge in every token, and would be all that a cosine sees.
        spread, centre = torch.std_mean(sample.tokens.float(), dim=(0, 2, 3), keepdim=True, correction=0)
        self.register_buffer("centre", centre)
        self.register_buffer("spread", spread.clamp_min(1e-3))
        self.register_buffer("feature_variance", sample.features.var(0, correction=0).mean().clamp_min(1e-8))

    def training_step(self, batch: Lessons, batch_idx: int) -> Tensor:
        own = activations(self.student, batch.pictures, self.exam.dense)
        grid = (batch.tokens.shape[2], batch.tokens.shape[3])
        found, wanted = (
            ((on_grid(tokens, grid) - self.centre) / self.spread).unflatten(1, (-1, self.student.embed_dim))
            for tokens in (own.tokens, batch.tokens)
        )
        loss = _TOKEN_WEIGHT * (1 - F.cosine_similarity(found, wanted, dim=2).mean())
        loss = loss + _FEATURE_WEIGHT * F.mse_loss(own.features, batch.features) / self.feature_variance
        if self.student.classes:
            ours, theirs = (self._log_probabilities(logits) for logits in (own.outputs, batch.outputs))
            loss = loss + _SOFTENING**2 * F.kl_div(ours, theirs, log_target=True, reduction="batchmean")
        return loss

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        logits = logits / _SOFTENING
        if not self.student.spec.uses_sigmoid:
            return logits.log_softmax(1)
        # A softmax would let all the logits drift together, which changes every sigmoid.
        return torch.cat([F.logsigmoid(logits), F.logsigmoid(-logits)], dim=1)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        marks = self.exam.mark(self.student)
        scores = {"val_agreement": percent(marks.agreement), "val_closeness": percent(marks.closeness)}
        self.log_dict(scores, batch_size=1, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.groups, betas=(0.9, 0.99), fused=self.can_fuse or None)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        share = max(min(self.done / _WARMUP, 1 - self.done), 0)
        for group, peak in zip(self.trainer.optimizers[0].param_groups, self._peaks, strict=True):
            group["lr"] = peak * share
        if self.global_step * self._passes_per_step > _FREE_PASSES:
            self._forget(share * self._passes_per_step)

    @torch.no_grad()
    def _forget(self, passes: float) -> None:
        """Weight decay towards the start. Without it, a long job comes to see its images' classes in every picture."""
        torch._foreach_lerp_(self._learning, self._at_the_start, -math.expm1(-passes / _REMEMBERED_PASSES))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """The frozen weights are the source's, and would make each save a hundred times as large."""
        frozen = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if key not in frozen}
