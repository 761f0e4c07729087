"""The progress of a run that follows a schedule: its epochs, its table, and how long it will take."""

import logging
import math
import time
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loggers import Logger

from vitpe.config.schema import TrainerConfig
from vitpe.data.loading.schedule import BatchSchedule
from vitpe.training.progress import Progress
from vitpe.training.table_log import table_map, table_statistics
from vitpe.utils import distributed
from vitpe.utils.console import format_duration

logger = logging.getLogger(__name__)

_SECONDS_BEFORE_AN_ESTIMATE = 5
_TABLE_MAPS = 5
_FURTHER = {"val_balanced_top1": "balanced", "val_map": "mAP"}


class Monitor(Progress):
    def __init__(self, config: TrainerConfig, schedule: BatchSchedule, loggers: list[Logger], compiled: bool) -> None:
        super().__init__(config, loggers, schedule.steps)
        self.schedule, self.steps, self.compiled, self.estimated = schedule, schedule.steps, compiled, False
        self.table_maps: dict[int, torch.Tensor] = {}
        self._map_steps = {math.ceil(self.steps * number / _TABLE_MAPS) for number in range(_TABLE_MAPS + 1)}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"table_maps": self.table_maps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.table_maps = state_dict["table_maps"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self.first_step = self.timed_from = self.step
        self.classes = pl_module.model.num_classes
        self._record_map(pl_module)
        self.started = self.timed_since = time.perf_counter()

    def is_ending(self) -> bool:
        return super().is_ending() or self._out_of_time()

    def is_milestone(self) -> bool:
        return super().is_milestone() or self.step in self._map_steps

    def at_milestone(self, module: Any) -> dict[str, float]:
        return table_statistics(module.averaged)

    def title(self, trainer: Trainer) -> str:
        return f"Epoch {trainer.current_epoch + 1}"

    def after_step(self, module: Any) -> None:
        self._record_map(module)
        if self.step == self.first_step + 1 and (self.compiled or module.device.type != "cpu"):
            # This step held the compile, or the loading of a GPU's kernels.
            self.timed_from, self.timed_since = self.step, time.perf_counter()
        elif not self.estimated:
            self._estimate()

    def after_validation(self, trainer: Trainer, scores: dict[str, float]) -> None:
        others = "".join(f"{scores[name]:.1f}% at {name.rpartition('_')[2]}, " for name in scores if "top1_" in name)
        others += "".join(f"{words} {scores[name]:.1f}%, " for name, words in _FURTHER.items() if name in scores)
        others += f"top-5 {scores['val_top5']:.1f}%, " * (self.classes > 5)
        logger.info(
            f"Epoch {trainer.current_epoch + 1}, step {self.step:,} of {self.steps:,}: "
            f"loss {self.latest['train_loss']:.3f}, top-1 {scores['val_top1']:.1f}%, {others}"
            f"{self.latest['images_per_second']:,.0f} images/s, "
            f"{format_duration(self._seconds_from(self.step))} left"
        )

    def _record_map(self, module: Any) -> None:
        if self.step in self._map_steps and (similarities := table_map(module.averaged)) is not None:
            self.table_maps[self.step] = similarities

    def _out_of_time(self) -> bool:
        """Lightning's own timer can stop between the batches of a step, where a run cannot be saved."""
        limit = self.config.max_seconds
        return limit is not None and bool(distributed.all_reduce_max(int(time.perf_counter() - self.started >= limit)))

    def _seconds_from(self, step: int) -> float:
        before = self.schedule.pixels_before
        per_pixel = (time.perf_counter() - self.timed_since) / max(before(self.step) - before(self.timed_from), 1)
        return per_pixel * (before(self.steps) - before(step))

    def _estimate(self) -> None:
        if time.perf_counter() - self.timed_since < _SECONDS_BEFORE_AN_ESTIMATE and self.step < self.steps:
            return
        self.estimated = True
        if (left := self._seconds_from(self.step)) > 30:
            logger.info(f"At this pace, training will take about {format_duration(left)}.")
        unshortened = self._seconds_from(0) * self.schedule.steps_for_all_epochs / self.steps
        if self.steps == self.config.max_steps and unshortened > max(2 * self._seconds_from(0), 120):
            logger.info(f"Without trainer.max_steps, it would take about {format_duration(unshortened)}.")
