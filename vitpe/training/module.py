"""The LightningModule."""

from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from timm.utils import ModelEmaV3
from torch import Tensor
from torchmetrics import MeanMetric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy

from vitpe.checkpoints import native
from vitpe.data.augment import TrainBatch
from vitpe.model.vit import ViT
from vitpe.training.config import OptimConfig
from vitpe.training.optimiser import create_optimiser, create_schedule


class Classifier(LightningModule):
    def __init__(self, model: ViT, config: OptimConfig, recipe: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.config, self.recipe = model.train(), config, recipe
        # Without the warm-up, a short run's average would be mostly its random start.
        self.ema = ModelEmaV3(model, config.ema_decay, use_warmup=True) if config.ema_decay else None
        classes = len(model.card.classes)
        self.accuracy = MetricCollection(
            {
                f"val_top{k}": MulticlassAccuracy(classes, top_k=min(k, classes), average="micro", validate_args=False)
                for k in (1, 5)
            },
            compute_groups=False,
        )
        self.val_loss = MeanMetric(nan_strategy="disable")

    @property
    def scored_model(self) -> ViT:
        """The weights that are validated, scored and exported."""
        return self.model if self.ema is None else self.ema.module

    def training_step(self, batch: TrainBatch | None, batch_idx: int) -> Tensor | None:
        if batch is None:
            return None
        logits = self.model(batch.images).float()
        own, other = (
            F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.config.label_smoothing)
            for labels in (batch.labels, batch.other_labels)
        )
        return other.lerp(own, batch.shares).mean()

    def validation_step(self, batch: tuple[Tensor, Tensor] | None, batch_idx: int) -> None:
        if batch is not None:
            images, labels = batch
            logits = self.scored_model(images).float()
            self.accuracy.update(logits, labels)
            self.val_loss.update(F.cross_entropy(logits, labels, reduction="none"))

    def on_validation_epoch_end(self) -> None:
        percentages = {name: 100 * value for name, value in self.accuracy.compute().items()}
        self.log_dict(percentages | {"val_loss": self.val_loss.compute()}, logger=False)
        self.accuracy.reset()
        self.val_loss.reset()

    def configure_optimizers(self) -> Any:
        # Under fp16, a fused optimiser unscales the gradients itself, which is after they have been clipped.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        optimiser = create_optimiser(self.model, self.config, fused)
        schedule = create_schedule(optimiser, self.config, int(self.trainer.estimated_stepping_batches))
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(self, optimizer: Any, gradient_clip_val: Any = None, *_: Any, **__: Any) -> None:
        # Lightning's own clipping refuses a fused optimiser under any mixed precision, even bf16, which has no scaler.
        if gradient_clip_val:
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, gradient_clip_val)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.ema is not None:
            self.ema.update(self.model, self.global_step)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[native.KEY] = native.describe(self.model, self.recipe, "last" if self.ema is None else "ema")
