"""The LightningModule that distills the teacher's targets into the student."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from torch import Tensor

from vitpe.adaptation.class_targets import log_probabilities
from vitpe.adaptation.targets import TeacherTargets, forward_activations
from vitpe.adaptation.validation import ValidationSet, mean_percent
from vitpe.evaluation.inference import pool_to_grid
from vitpe.models.vit import ViT
from vitpe.training.optim import can_fuse_optimizer, clip_gradients

FEATURE_LOSS_WEIGHT = 4.0
TOKEN_LOSS_WEIGHT = 12.0

_WARMUP_SHARE = 0.05
# The learning rates are for this many images in a step, and grow with the square root of that, up to a limit.
_BASE_BATCH_SIZE = 20
_MAX_LR_SCALE = 2
# They are also for this many samples in all, and fall with the cube root of any more.
_BASE_NUM_SAMPLES = 5_000
# In epochs over the images: when weight decay begins, and its time constant at the peak learning rate.
_EPOCHS_WITHOUT_DECAY = 50
_DECAY_EPOCHS = 20


class DistillationModule(LightningModule):
    """Trains the student to match the class targets, if it has a head, and the teacher's features and patch tokens.

    A few hundred images give a few hundred logit vectors, but tens of thousands of tokens.

    Args:
        student: From `create_student`.
        param_groups: Its optimizer's groups, from the same function.
        val_set: The held-out images.
        sample: Some targets, from which the scales of the features and the tokens are taken.
        progress: Returns the share of the budget that is spent. The learning rate decays to zero over it.
        global_batch_size: The images in a step, over all ranks.
        num_images: The number of training images.
        num_samples: How many samples the whole job is expected to train on.
    """

    # The mean and standard deviation of each token channel, and the features' mean variance. Checkpoints store them.
    centre: Tensor
    spread: Tensor
    feature_variance: Tensor

    def __init__(
        self,
        student: ViT,
        param_groups: list[dict[str, Any]],
        val_set: ValidationSet,
        sample: TeacherTargets,
        *,
        progress: Callable[[], float],
        global_batch_size: int,
        num_images: int,
        num_samples: int,
    ) -> None:
        super().__init__()
        self.student = student
        self.param_groups = param_groups
        self.val_set = val_set
        self.progress = progress
        self.strict_loading = False
        self._epochs_per_step = global_batch_size / num_images
        lr_scale = min(math.sqrt(global_batch_size / _BASE_BATCH_SIZE), _MAX_LR_SCALE)
        lr_scale /= max(num_samples / _BASE_NUM_SAMPLES, 1) ** (1 / 3)
        self._peak_lrs = [lr_scale * group["lr"] for group in param_groups]
        self._trainable = [parameter for group in param_groups for parameter in group["params"]]
        self._initial_values = [parameter.detach().clone() for parameter in self._trainable]

        # A few channels are huge in every token, and would be all that a cosine sees.
        token_std, token_mean = torch.std_mean(sample.tokens.float(), dim=(0, 2, 3), keepdim=True, correction=0)
        self.register_buffer("centre", token_mean)
        self.register_buffer("spread", token_std.clamp_min(1e-3))
        self.register_buffer("feature_variance", sample.features.var(0, correction=0).mean().clamp_min(1e-8))

    def training_step(self, batch: TeacherTargets, batch_idx: int) -> Tensor:
        activations = forward_activations(self.student, batch.images, self.val_set.dense)
        grid = (batch.tokens.shape[2], batch.tokens.shape[3])
        student_tokens = self._standardize(pool_to_grid(activations.tokens, grid))
        teacher_tokens = self._standardize(batch.tokens.float())
        loss = TOKEN_LOSS_WEIGHT * (1 - F.cosine_similarity(student_tokens, teacher_tokens, dim=2).mean())
        loss = loss + FEATURE_LOSS_WEIGHT * F.mse_loss(activations.features, batch.features) / self.feature_variance
        if self.student.classes:
            log_probs = log_probabilities(activations.outputs, self.student.spec)
            loss = loss + F.kl_div(log_probs, batch.classes, reduction="batchmean")
        return loss

    def _standardize(self, tokens: Tensor) -> Tensor:
        """Standardize each channel of `[N, blocks * D, H, W]` tokens, and return them as `[N, blocks, D, H, W]`."""
        return ((tokens - self.centre) / self.spread).unflatten(1, (-1, self.student.embed_dim))

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        metrics = self.val_set.evaluate(self.student)
        scores = {"val_agreement": mean_percent(metrics.agreement), "val_closeness": mean_percent(metrics.similarity)}
        self.log_dict(scores, batch_size=1, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.param_groups, betas=(0.9, 0.99), fused=can_fuse_optimizer(self) or None)

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        clip_gradients(self, optimizer, gradient_clip_val, gradient_clip_algorithm)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Set the learning rates, which warm up and then decay linearly over the budget."""
        progress = self.progress()
        lr_factor = max(min(progress / _WARMUP_SHARE, 1 - progress), 0)
        for group, peak_lr in zip(self.trainer.optimizers[0].param_groups, self._peak_lrs, strict=True):
            group["lr"] = peak_lr * lr_factor
        if self.global_step * self._epochs_per_step > _EPOCHS_WITHOUT_DECAY:
            self._decay_towards_start(lr_factor * self._epochs_per_step)

    @torch.no_grad()
    def _decay_towards_start(self, epochs: float) -> None:
        """Apply weight decay. Without it, a long job comes to see its images' classes in every picture."""
        torch._foreach_lerp_(self._trainable, self._initial_values, -math.expm1(-epochs / _DECAY_EPOCHS))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Drop the frozen weights. They are the source's, and would make each save a hundred times as large."""
        frozen = {name for name, parameter in self.named_parameters() if not parameter.requires_grad}
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if key not in frozen}
