"""The LightningModule."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lightning import LightningModule
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torchmetrics import MeanMetric
from torchmetrics.classification import MulticlassAccuracy

from vitpe.checkpoints import native
from vitpe.data.loading.schedule import BatchSchedule
from vitpe.data.transforms.augment import TrainBatch
from vitpe.hardware import half_dtype
from vitpe.model.vit import ViT
from vitpe.sizes import Size, format_size
from vitpe.training.config import OptimConfig
from vitpe.training.muon import MuonAdamW, Orthogonalise, orthogonalise_all
from vitpe.training.optimiser import create_optimiser, create_schedule
from vitpe.training.patch_drop import PatchDrop


def _batch_loss(
    model: ViT,
    smoothing: float,
    images: Tensor,
    kept: Tensor | None,
    labels: Tensor,
    other_labels: Tensor,
    shares: Tensor,
) -> Tensor:
    logits = model.lean_forward(images, kept).float()
    own = F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    other = F.cross_entropy(logits, other_labels, reduction="none", label_smoothing=smoothing)
    return other.lerp(own, shares).sum()


class Classifier(LightningModule):
    """`history` is stored in every checkpoint, and holds the recipe. `other_sizes` are validated too."""

    def __init__(
        self,
        model: ViT,
        config: OptimConfig,
        schedule: BatchSchedule,
        patch_drop: PatchDrop,
        history: dict[str, Any],
        other_sizes: list[Size],
    ) -> None:
        super().__init__()
        self.model, self.config, self.schedule, self.history = model.train(), config, schedule, history
        self.patch_drop = patch_drop
        grids = [model.grid_at(stage.size) for stage in schedule.stages]
        self._drops = any(patch_drop.count(grid) < math.prod(grid) for grid in grids)
        # Functions and not submodules, so that compiling them leaves the checkpoint's keys alone.
        self.batch_loss: Callable[..., Tensor] = partial(_batch_loss, model, config.label_smoothing)
        self.orthogonalise_all: Orthogonalise = orthogonalise_all
        self.cuda_graphs = False
        # Without the warm-up, a short run's average would be mostly its random start.
        self.ema = ModelEmaV3(model, config.ema_decay, use_warmup=True) if config.ema_decay else None
        if self.ema is not None:
            self.ema.requires_grad_(False)  # DDP would wait for its gradients.
        classes = len(model.spec.classes)
        self.top1_names = ["val_top1", *(f"val_top1_{format_size(size)}" for size in other_sizes)]
        self.accuracy: Any = nn.ModuleDict(
            {
                name: MulticlassAccuracy(classes, top_k=min(k, classes), average="micro", validate_args=False)
                for name, k in ({"val_top5": 5} | dict.fromkeys(self.top1_names, 1)).items()
            }
        )
        self.val_loss = MeanMetric(nan_strategy="disable")
        self.scores: dict[str, float] = {}

    @property
    def scored_model(self) -> ViT:
        """The weights that are validated, scored and exported."""
        return self.model if self.ema is None else self.ema.module

    def training_step(self, batch: TrainBatch, batch_idx: int) -> Tensor:
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        count, _, height, width = batch.images.shape
        grid = self.model.grid_at((height, width))
        kept = self.patch_drop.draw(count, grid, self.device)
        if kept is None and self._drops:
            # A size that keeps all its patches then shares the other sizes' graph.
            kept = torch.arange(math.prod(grid), device=self.device).repeat(count, 1)
        # Contiguous, because a graph is compiled for one layout.
        images = batch.images.contiguous()
        return self.batch_loss(images, kept, batch.labels, batch.other_labels, batch.shares) * batch.weight

    def on_validation_epoch_start(self) -> None:
        # In float32, the sum would depend on how the images fall to the ranks.
        self.val_loss.set_dtype(torch.float32 if self.device.type == "mps" else torch.float64)

    def validation_step(self, batch: tuple[list[Tensor], Tensor], batch_idx: int) -> None:
        views, labels = batch
        for name, images in zip(self.top1_names, views, strict=True) if len(labels) else ():
            logits = self.scored_model(images).float()
            self.accuracy[name].update(logits, labels)
            if name == "val_top1":
                self.accuracy["val_top5"].update(logits, labels)
                self.val_loss.update(F.cross_entropy(logits, labels, reduction="none"))

    def on_validation_epoch_end(self) -> None:
        self.scores = {name: 100 * metric.compute().item() for name, metric in self.accuracy.items()}
        self.scores["val_loss"] = self.val_loss.compute().item()
        for metric in (*self.accuracy.values(), self.val_loss):
            metric.reset()

    def configure_optimizers(self) -> Any:
        # Under fp16, a fused optimiser unscales the gradients itself, which is after they have been clipped.
        fused = self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"
        optimiser = create_optimiser(self.model, self.config, fused)
        if isinstance(optimiser, MuonAdamW):
            optimiser.orthogonalise_all, optimiser.dtype = self.orthogonalise_all, self._muon_dtype()
        schedule = create_schedule(optimiser, self.config, self.schedule.steps)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _muon_dtype(self) -> torch.dtype:
        """Orthogonalising is rough by design, so it takes the device's fastest type."""
        if self.device.type == "cuda":
            return half_dtype(self.device)
        return torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32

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
        checkpoint[native.KEY] = native.describe(self.model, "last" if self.ema is None else "ema") | self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Resume as if a short epoch were starting. The schedule knows where in the epoch the step is."""
        checkpoint.pop("loops")
        loop: Any = self.trainer.fit_loop
        step = checkpoint["global_step"]
        loop.epoch_progress.current.processed = loop.epoch_progress.current.completed = self.schedule.epoch_of(step)
        loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
