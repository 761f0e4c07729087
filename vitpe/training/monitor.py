"""The callbacks that follow a fit: its progress bar, its rows of metrics, its divergence and its end."""

import logging
import math
import time
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import Logger
from torch import Tensor

from vitpe.analysis.statistics import (
    center_similarity_map,
    neighbor_similarity,
    patch_embedding_rms,
    principal_components,
    root_mean_square,
)
from vitpe.config.schema import TrainerConfig
from vitpe.data.sampler import BatchSchedule
from vitpe.errors import UserError
from vitpe.models.vit import ViT
from vitpe.training.metrics_file import MetricsFile
from vitpe.utils import distributed
from vitpe.utils.console import format_duration, progress_bar

logger = logging.getLogger(__name__)

TABLE_COLUMNS = ("table_neighbour_similarity", "table_effective_rank", "table_scale")
_NUM_TABLE_MAPS = 5
_SECONDS_BEFORE_ESTIMATE = 5


class DivergenceError(UserError):
    """The loss or the weights became NaN or infinite."""

    on_every_rank = True

    @classmethod
    def at_step(cls, subject: str, step: int) -> Self:
        """Create the error, with its likely cause. `subject` is "The loss" or "The weights"."""
        if step == 1:
            cause = (
                "Before any update, that means damaged weights or an overflow in fp16: try trainer.precision 32-true."
            )
        else:
            cause = "The learning rate is probably too high: lower optim.lr or raise optim.warmup. "
            cause += "Under fp16, try bf16-mixed."
        return cls(f"{subject} became NaN or infinite at step {step:,}, and no checkpoint was saved since. {cause}")


class LossBuffer:
    """The training losses since the last row of the log. They stay on the device, so that no step waits for them."""

    def __init__(self, accumulate_grad_batches: int) -> None:
        self.accumulate_grad_batches = accumulate_grad_batches
        self.step_losses: list[float] = []
        self._batch_losses: list[Tensor] = []

    def append(self, loss: Tensor) -> None:
        """Add one batch's loss, which Lightning has divided by the accumulation."""
        self._batch_losses.append(loss)

    def synchronize(self, last_step: int) -> list[float]:
        """Return each step's loss over all ranks, and raise if one is not finite. Every rank must call this."""
        if self._batch_losses:
            local_losses = torch.stack(self._batch_losses).view(-1, self.accumulate_grad_batches).sum(1).tolist()
            self.step_losses += np.mean(distributed.all_gather(local_losses), axis=0).tolist()
            self._batch_losses = []
        for step, loss in enumerate(self.step_losses, start=last_step - len(self.step_losses) + 1):
            if not math.isfinite(loss):
                raise DivergenceError.at_step("The loss", step)
        return self.step_losses


class ProgressMonitor(Callback):
    """Draws the progress bar, logs the mean loss and the validation scores, and stops the fit when it is complete.

    Args:
        config: The `trainer` section.
        loggers: Where the rows go. The first is the run's `MetricsFile`.
        total: The value of `completed` at which the fit ends.
    """

    def __init__(self, config: TrainerConfig, loggers: list[Logger], total: int) -> None:
        assert isinstance(loggers[0], MetricsFile)
        self.metrics_file = loggers[0]
        self.loggers = loggers
        self.config = config
        self.total = total
        self.step = 0
        self.train_loss = math.nan
        self.images_per_second = 0.0
        self._losses = LossBuffer(config.accumulate_grad_batches)
        self._lr = 0.0
        self._window_images = 0
        self._window_start = 0.0
        self._bar = progress_bar()
        self._bar.disable |= not config.enable_progress_bar

    # What a subclass may change

    def completed(self) -> float:
        """Return how far the fit has come, out of `total`."""
        return self.step

    def update_progress(self) -> None:
        """Bring `completed` up to date, once after each step."""

    def should_stop(self) -> bool:
        """Return whether this step is the last. Every rank must answer alike."""
        return self.completed() >= self.total

    def is_milestone(self) -> bool:
        """Return whether this step gets a row of metrics, whatever `log_every_n_steps` is."""
        return self.step == 1

    def milestone_metrics(self, module: Any) -> dict[str, float]:
        """Return the metrics that are too costly for every row."""
        return {}

    def description(self, trainer: Trainer) -> str:
        """Return the progress bar's title."""
        return "Training"

    def after_step(self, module: Any) -> None:
        """Do whatever follows an optimizer step."""

    def log_validation(self, trainer: Trainer, scores: dict[str, float]) -> None:
        """Tell the user what a validation found."""
        raise NotImplementedError

    # Lightning's hooks

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self._losses.synchronize(self.step)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._losses.step_losses = state_dict["losses"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.step = trainer.global_step
        distributed.run_on_rank_zero(lambda: self.metrics_file.truncate(self.step))
        self._task = self._bar.add_task("Training", total=self.total, completed=int(self.completed()), detail="")
        self._bar.start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._window_start = time.perf_counter()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self._lr = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._losses.append(outputs["loss"])
        self._window_images += len(batch[1]) * distributed.world_size()
        if trainer.global_step == self.step:  # Gradients are still being accumulated.
            return
        self.step = trainer.global_step

        self.update_progress()
        is_last_step = self.should_stop()
        if is_last_step:
            # Lightning validates a run that ends within an epoch only if it was asked to stop.
            trainer.should_stop = True
            trainer.check_val_every_n_epoch = 1
        is_milestone = trainer.is_last_batch or is_last_step or self.is_milestone()
        if is_milestone or self.step % self.config.log_every_n_steps == 0:
            self._log_training(trainer, pl_module, is_milestone)
        detail = f"loss {self.train_loss:.3f}, {self.images_per_second:,.0f} images/s"
        self._bar.update(self._task, completed=self.completed(), description=self.description(trainer), detail=detail)
        self.after_step(pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        scores = {
            name: value.item()
            for name, value in trainer.callback_metrics.items()
            if name.startswith("val_") and name in self.metrics_file.columns
        }
        self._write_row(trainer, scores)
        self.log_validation(trainer, scores)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._close("success")

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._close("failed")

    def _close(self, status: str) -> None:
        self._bar.stop()
        for metrics_logger in self.loggers:
            metrics_logger.finalize(status)

    def _log_training(self, trainer: Trainer, module: Any, is_milestone: bool) -> None:
        self.train_loss = fmean(self._losses.synchronize(self.step))
        self.images_per_second = self._window_images / (time.perf_counter() - self._window_start)
        metrics = {"train_loss": self.train_loss, "images_per_second": self.images_per_second, "lr": self._lr}
        if is_milestone:
            metrics |= self.milestone_metrics(module)
        self._write_row(trainer, metrics)
        self._losses.step_losses = []
        self._window_images = 0
        self._window_start = time.perf_counter()

    def _write_row(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        def write() -> None:
            for metrics_logger in self.loggers:
                metrics_logger.log_metrics(metrics | {"epoch": trainer.current_epoch + 1}, self.step)

        distributed.run_on_rank_zero(write)


class TrainingMonitor(ProgressMonitor):
    """The monitor of a training run. It also estimates the time left, keeps `max_time`, and follows the table.

    Attributes:
        table_maps: At a few steps, the similarity of the table's central row to every row.
    """

    def __init__(self, config: TrainerConfig, schedule: BatchSchedule, loggers: list[Logger], compiled: bool) -> None:
        super().__init__(config, loggers, total=schedule.num_steps)
        self.schedule = schedule
        self.table_maps: dict[int, Tensor] = {}
        self._is_compiled = compiled
        self._has_estimated = False
        self._map_steps = {math.ceil(self.total * index / _NUM_TABLE_MAPS) for index in range(_NUM_TABLE_MAPS + 1)}

    @property
    def state_key(self) -> str:
        """The name under which checkpoints store this callback's state."""
        return "Monitor"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"table_maps": self.table_maps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.table_maps = state_dict["table_maps"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._first_step = self.step
        self._num_classes = pl_module.model.num_classes
        self._record_table_map(pl_module)
        self._start_time = time.perf_counter()
        self._restart_timing()

    def should_stop(self) -> bool:
        return super().should_stop() or self._is_out_of_time()

    def is_milestone(self) -> bool:
        return super().is_milestone() or self.step in self._map_steps

    def milestone_metrics(self, module: Any) -> dict[str, float]:
        return table_statistics(module.averaged)

    def description(self, trainer: Trainer) -> str:
        return f"Epoch {trainer.current_epoch + 1}"

    def after_step(self, module: Any) -> None:
        self._record_table_map(module)
        if self.step == self._first_step + 1 and (self._is_compiled or module.device.type != "cpu"):
            # This step held the compile, or the loading of a GPU's kernels.
            self._restart_timing()
        elif not self._has_estimated:
            self._log_time_estimate()

    def log_validation(self, trainer: Trainer, scores: dict[str, float]) -> None:
        parts = [f"loss {self.train_loss:.3f}", f"top-1 {scores['val_top1']:.1f}%"]
        for name, score in scores.items():
            if name.startswith("val_top1_"):
                parts.append(f"{score:.1f}% at {name.removeprefix('val_top1_')}")
        if "val_balanced_top1" in scores:
            parts.append(f"balanced {scores['val_balanced_top1']:.1f}%")
        if "val_map" in scores:
            parts.append(f"mAP {scores['val_map']:.1f}%")
        if self._num_classes > 5:
            parts.append(f"top-5 {scores['val_top5']:.1f}%")
        parts.append(f"{self.images_per_second:,.0f} images/s")
        parts.append(f"{format_duration(self._seconds_to_finish(self.step))} left")
        logger.info(f"Epoch {trainer.current_epoch + 1}, step {self.step:,} of {self.total:,}: {', '.join(parts)}")

    def _record_table_map(self, module: Any) -> None:
        if self.step not in self._map_steps:
            return
        similarities = table_map(module.averaged)
        if similarities is not None:
            self.table_maps[self.step] = similarities

    def _is_out_of_time(self) -> bool:
        """Check `max_time`. Lightning's own timer can stop between the batches of a step, where no save is possible."""
        if self.config.max_seconds is None:
            return False
        is_late = time.perf_counter() - self._start_time >= self.config.max_seconds
        return bool(distributed.all_reduce_max(int(is_late)))

    def _restart_timing(self) -> None:
        self._timing_step = self.step
        self._timing_start = time.perf_counter()

    def _seconds_to_finish(self, from_step: int) -> float:
        """Estimate the time from a step to the end of the run, at the speed in pixels that has been measured."""
        pixels_before = self.schedule.pixels_before
        timed_pixels = max(pixels_before(self.step) - pixels_before(self._timing_step), 1)
        seconds_per_pixel = (time.perf_counter() - self._timing_start) / timed_pixels
        return seconds_per_pixel * (pixels_before(self.total) - pixels_before(from_step))

    def _log_time_estimate(self) -> None:
        if time.perf_counter() - self._timing_start < _SECONDS_BEFORE_ESTIMATE and self.step < self.total:
            return
        self._has_estimated = True
        seconds_left = self._seconds_to_finish(self.step)
        if seconds_left > 30:
            logger.info(f"At this pace, training will take about {format_duration(seconds_left)}.")
        seconds = self._seconds_to_finish(0)
        seconds_for_all_epochs = seconds * self.schedule.steps_for_all_epochs / self.total
        if self.total == self.config.max_steps and seconds_for_all_epochs > max(2 * seconds, 120):
            logger.info(f"Without trainer.max_steps, it would take about {format_duration(seconds_for_all_epochs)}.")


class EarlyStopping(callbacks.EarlyStopping):
    """Lightning's early stopping on a score that should rise. A run that it ended stays ended when it is resumed."""

    def __init__(self, monitor: str, patience: int) -> None:
        super().__init__(monitor, patience=patience, mode="max", check_on_train_epoch_end=False)

    @property
    def has_stopped(self) -> bool:
        """Whether the patience has run out."""
        return 0 < self.patience <= self.wait_count

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        trainer.should_stop |= self.has_stopped


def table_statistics(model: ViT) -> dict[str, float]:
    """Return the `TABLE_COLUMNS` of a model's position embedding, as `vitpe inspect` computes them."""
    grid = _table_grid(model)
    if grid is None:
        return {}
    scale = root_mean_square(grid) / (patch_embedding_rms(model) or 1)
    values = (neighbor_similarity(grid), principal_components(grid).effective_rank, scale)
    return {name: value for name, value in zip(TABLE_COLUMNS, values, strict=True) if value is not None}


def table_map(model: ViT) -> Tensor | None:
    """Return the central row's similarity to every row, less the mean row, which a sine-cosine table mostly is."""
    grid = _table_grid(model)
    if grid is None:
        return None
    return center_similarity_map(grid - grid.mean((0, 1)))


@torch.no_grad()
def _table_grid(model: ViT) -> Tensor | None:
    """Return the table's patch rows as `[H, W, D]` on the CPU, or None if there is no table or it is not finite."""
    table = model.position
    if table is None:
        return None
    grid = table.baked()[0, table.prefix :].detach().float().cpu().unflatten(0, table.grid)
    return grid if grid.isfinite().all() else None
