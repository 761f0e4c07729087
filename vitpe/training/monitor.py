"""What a run tells its user and its logs while it trains."""

import math
import time
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from vitpe.console import format_duration, note, progress_bar
from vitpe.errors import UserError
from vitpe.training.config import TrainerConfig
from vitpe.training.metrics_file import MetricsFile

# A recipe that takes a CPU longer than this was written for a GPU.
_GPU_RECIPE_SECONDS = 2 * 3600


class Monitor(Callback):
    """The progress bar, a line per validation, the rows of the logs, and the estimate of the run's length."""

    def __init__(self, config: TrainerConfig) -> None:
        self.config = config
        self.bar = progress_bar()
        self.bar.disable |= not config.enable_progress_bar
        self.losses: list[torch.Tensor] = []
        self.latest = {"train_loss": math.nan, "images_per_second": 0.0}
        self.images, self.estimated, self.rate = 0, False, 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.first_step = self.logged_step = trainer.global_step
        self.steps = int(trainer.estimated_stepping_batches)
        for logger in trainer.loggers:
            if isinstance(logger, MetricsFile):
                logger.rewind(trainer.global_step)
        self.task = self.bar.add_task("Training", total=self.steps, completed=trainer.global_step, detail="")
        self.bar.start()
        self.started = self.window_started = time.perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.window_started = time.perf_counter()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Any) -> None:
        self.rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if batch is not None:
            # The losses stay on the device until a row is due, so that a step never waits for them.
            self.losses.append(outputs["loss"])
            self.images += len(batch.labels)
        step = trainer.global_step
        if ending := step >= self.steps or trainer.should_stop:
            # Lightning validates a run that ends within an epoch only if it was asked to stop.
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
        due = step == 1 or step % self.config.log_every_n_steps == 0 or trainer.is_last_batch or ending
        if due and step > self.logged_step and self.losses:
            self._log_training(trainer)
        detail = f"loss {self.latest['train_loss']:.3f}, {self.latest['images_per_second']:,.0f} images/s"
        self.bar.update(self.task, completed=step, description=f"Epoch {trainer.current_epoch + 1}", detail=detail)
        if not self.estimated and step > self.first_step:
            self._estimate(trainer, pl_module.device)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        scores = {name: trainer.callback_metrics[name].item() for name in ("val_loss", "val_top1", "val_top5")}
        self._log(trainer, scores)
        note(
            f"Epoch {trainer.current_epoch + 1}, step {trainer.global_step:,} of {self.steps:,}: "
            f"loss {self.latest['train_loss']:.3f}, top-1 {scores['val_top1']:.1f}%, top-5 {scores['val_top5']:.1f}%, "
            f"{self.latest['images_per_second']:,.0f} images/s, {format_duration(self._seconds_left(trainer))} left"
        )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.stop()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.bar.stop()

    def _log_training(self, trainer: Trainer) -> None:
        # Lightning divides each batch's loss by the number of batches that it accumulates.
        loss = torch.stack(self.losses).mean().item() * trainer.accumulate_grad_batches
        if not math.isfinite(loss):
            raise UserError(
                f"The loss stopped being finite by step {trainer.global_step}, and no checkpoint was saved since. "
                "Lower optim.lr, raise optim.warmup or, under fp16, set trainer.precision to 32-true."
            )
        now = time.perf_counter()
        self.latest = {"train_loss": loss, "images_per_second": self.images / (now - self.window_started)}
        self._log(trainer, self.latest | {"lr": self.rate})
        self.losses, self.images, self.window_started, self.logged_step = [], 0, now, trainer.global_step

    def _log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        for logger in trainer.loggers:
            logger.log_metrics(metrics | {"epoch": trainer.current_epoch + 1}, trainer.global_step)

    def _seconds_per_step(self, trainer: Trainer) -> float:
        return (time.perf_counter() - self.started) / max(trainer.global_step - self.first_step, 1)

    def _seconds_left(self, trainer: Trainer) -> float:
        return self._seconds_per_step(trainer) * (self.steps - trainer.global_step)

    def _estimate(self, trainer: Trainer, device: torch.device) -> None:
        """Say once how long a CPU will take. A GPU's first steps are too unlike the rest to tell."""
        if device.type != "cpu" or (time.perf_counter() - self.started < 3 and trainer.global_step < self.steps):
            return
        self.estimated = True
        steps_per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        whole = self._seconds_per_step(trainer) * max(self.steps, steps_per_epoch * (trainer.max_epochs or 0))
        if (left := self._seconds_left(trainer)) > 30:
            note(f"On this CPU, training will take about {format_duration(left)}.")
        if whole > _GPU_RECIPE_SECONDS:
            note(
                f"In full, this recipe would take this CPU about {format_duration(whole)}: it is meant for a GPU. "
                "For a result in minutes, run: vitpe train --config quickstart.yaml"
            )
