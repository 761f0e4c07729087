"""What a run tells its user and its logs while it trains."""

import math
import time
from statistics import fmean
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger

from vitpe import ranks
from vitpe.console import format_duration, note, progress_bar
from vitpe.data.loading.schedule import BatchSchedule
from vitpe.training.config import TrainerConfig
from vitpe.training.losses import Losses
from vitpe.training.metrics_file import MetricsFile
from vitpe.training.table_log import table_map, table_statistics

_SECONDS_BEFORE_AN_ESTIMATE = 5
_TABLE_MAPS = 5
_FURTHER = {"val_balanced_top1": "balanced", "val_map": "mAP"}


class Monitor(Callback):
    """The progress bar, a line per validation, the rows of the logs, and the run's length in steps and time."""

    def __init__(self, config: TrainerConfig, schedule: BatchSchedule, loggers: list[Logger], compiled: bool) -> None:
        self.loggers, self.file = loggers, next(logger for logger in loggers if isinstance(logger, MetricsFile))
        self.config, self.schedule, self.steps, self.compiled = config, schedule, schedule.steps, compiled
        self.bar = progress_bar()
        self.bar.disable |= not config.enable_progress_bar
        self.losses = Losses(config.accumulate_grad_batches)
        self.table_maps: dict[int, torch.Tensor] = {}
        self._map_steps = {math.ceil(self.steps * number / _TABLE_MAPS) for number in range(_TABLE_MAPS + 1)}
        self.latest = {"train_loss": math.nan, "images_per_second": 0.0}
        self.step, self.images, self.estimated, self.rate = 0, 0, False, 0.0

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses.settle(self.step), "table_maps": self.table_maps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.losses.by_step, self.table_maps = state_dict["losses"], state_dict["table_maps"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.first_step = self.timed_from = self.step = trainer.global_step
        ranks.on_first(lambda: self.file.rewind(self.step))
        self._record_map(pl_module)
        self.task = self.bar.add_task("Training", total=self.steps, completed=self.step, detail="")
        self.bar.start()
        self.started = self.timed_since = self.window_started = time.perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.window_started = time.perf_counter()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self.rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.losses.add(outputs["loss"])
        self.images += len(batch[1]) * ranks.count()
        if trainer.global_step == self.step:
            return
        self.step = trainer.global_step
        if ending := self.step >= self.steps or self._out_of_time():
            # Lightning validates a run that ends within an epoch only if it was asked to stop.
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
        milestone = trainer.is_last_batch or ending or self.step in self._map_steps
        if milestone or self.step == 1 or self.step % self.config.log_every_n_steps == 0:
            self._log_training(trainer, pl_module, with_table=milestone or self.step == 1)
        self._record_map(pl_module)
        detail = f"loss {self.latest['train_loss']:.3f}, {self.latest['images_per_second']:,.0f} images/s"
        self.bar.update(self.task, completed=self.step, description=f"Epoch {trainer.current_epoch + 1}", detail=detail)
        if self.step == self.first_step + 1 and (self.compiled or pl_module.device.type != "cpu"):
            # This step held the compile, or the loading of a GPU's kernels.
            self.timed_from, self.timed_since = self.step, time.perf_counter()
        elif not self.estimated:
            self._estimate()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        logged = trainer.callback_metrics
        scores = {name: logged[name].item() for name in logged if name.startswith("val_") and name in self.file.columns}
        self._log(trainer, scores)
        others = "".join(f"{scores[name]:.1f}% at {name.rpartition('_')[2]}, " for name in scores if "top1_" in name)
        others += "".join(f"{words} {scores[name]:.1f}%, " for name, words in _FURTHER.items() if name in scores)
        note(
            f"Epoch {trainer.current_epoch + 1}, step {self.step:,} of {self.steps:,}: "
            f"loss {self.latest['train_loss']:.3f}, top-1 {scores['val_top1']:.1f}%, {others}"
            f"top-5 {scores['val_top5']:.1f}%, {self.latest['images_per_second']:,.0f} images/s, "
            f"{format_duration(self._seconds_from(self.step))} left"
        )

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._close("success")

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._close("failed")

    def _close(self, status: str) -> None:
        self.bar.stop()
        for logger in self.loggers:
            logger.finalize(status)

    def _log_training(self, trainer: Trainer, module: Any, with_table: bool) -> None:
        loss, now = fmean(self.losses.settle(self.step)), time.perf_counter()
        self.latest = {"train_loss": loss, "images_per_second": self.images / (now - self.window_started)}
        table = table_statistics(module.averaged) if with_table else {}
        self._log(trainer, self.latest | {"lr": self.rate} | table)
        self.losses.by_step, self.images, self.window_started = [], 0, time.perf_counter()

    def _log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        def write() -> None:
            for logger in self.loggers:
                logger.log_metrics(metrics | {"epoch": trainer.current_epoch + 1}, self.step)

        ranks.on_first(write)

    def _record_map(self, module: Any) -> None:
        if self.step in self._map_steps and (similarities := table_map(module.averaged)) is not None:
            self.table_maps[self.step] = similarities

    def _out_of_time(self) -> bool:
        """Lightning's own timer can stop between the batches of a step, where a run cannot be saved."""
        limit = self.config.max_seconds
        return limit is not None and bool(ranks.largest(int(time.perf_counter() - self.started >= limit)))

    def _seconds_from(self, step: int) -> float:
        before = self.schedule.pixels_before
        per_pixel = (time.perf_counter() - self.timed_since) / max(before(self.step) - before(self.timed_from), 1)
        return per_pixel * (before(self.steps) - before(step))

    def _estimate(self) -> None:
        if time.perf_counter() - self.timed_since < _SECONDS_BEFORE_AN_ESTIMATE and self.step < self.steps:
            return
        self.estimated = True
        if (left := self._seconds_from(self.step)) > 30:
            note(f"At this pace, training will take about {format_duration(left)}.")
        unshortened = self._seconds_from(0) * self.schedule.steps_for_all_epochs / self.steps
        if self.steps == self.config.max_steps and unshortened > max(2 * self._seconds_from(0), 120):
            note(f"Without trainer.max_steps, it would take about {format_duration(unshortened)}.")
