"""What any fit tells its user and its logs: the bar, the rows of losses and scores, and when it ends."""

import math
import time
from statistics import fmean
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.loggers import Logger

from vitpe.config.schema import TrainerConfig
from vitpe.training.losses import Losses
from vitpe.training.metrics_file import MetricsFile
from vitpe.utils import distributed
from vitpe.utils.console import progress_bar


class Progress(Callback):
    """A subclass says how far the fit has come, on a scale up to `total`, and what a validation found."""

    def __init__(self, config: TrainerConfig, loggers: list[Logger], total: int) -> None:
        self.loggers, self.file = loggers, next(logger for logger in loggers if isinstance(logger, MetricsFile))
        self.config, self.total = config, total
        self.bar = progress_bar()
        self.bar.disable |= not config.enable_progress_bar
        self.losses = Losses(config.accumulate_grad_batches)
        self.latest = {"train_loss": math.nan, "images_per_second": 0.0}
        self.step, self.images, self.rate = 0, 0, 0.0

    def completed(self) -> float:
        return self.step

    def is_ending(self) -> bool:
        """Asked once after each step. Every rank must give the same answer."""
        return self.completed() >= self.total

    def is_milestone(self) -> bool:
        return self.step == 1

    def at_milestone(self, module: Any) -> dict[str, float]:
        """Figures that are too dear for every row."""
        return {}

    def after_step(self, module: Any) -> None:
        pass

    def after_validation(self, trainer: Trainer, scores: dict[str, float]) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self.losses.settle(self.step)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.losses.by_step = state_dict["losses"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.step = trainer.global_step
        distributed.run_on_rank_zero(lambda: self.file.rewind(self.step))
        self.task = self.bar.add_task("Training", total=self.total, completed=int(self.completed()), detail="")
        self.bar.start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.window_started = time.perf_counter()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        self.rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.losses.add(outputs["loss"])
        self.images += len(batch[1]) * distributed.world_size()
        if trainer.global_step == self.step:
            return
        self.step = trainer.global_step
        if ending := self.is_ending():
            # Lightning validates a run that ends within an epoch only if it was asked to stop.
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1
        milestone = trainer.is_last_batch or ending or self.is_milestone()
        if milestone or self.step % self.config.log_every_n_steps == 0:
            self._log_training(trainer, pl_module, milestone)
        detail = f"loss {self.latest['train_loss']:.3f}, {self.latest['images_per_second']:,.0f} images/s"
        self.bar.update(self.task, completed=self.completed(), description=self.title(trainer), detail=detail)
        self.after_step(pl_module)

    def title(self, trainer: Trainer) -> str:
        return "Training"

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        logged = trainer.callback_metrics
        scores = {name: logged[name].item() for name in logged if name.startswith("val_") and name in self.file.columns}
        self._log(trainer, scores)
        self.after_validation(trainer, scores)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._close("success")

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._close("failed")

    def _close(self, status: str) -> None:
        self.bar.stop()
        for logger in self.loggers:
            logger.finalize(status)

    def _log_training(self, trainer: Trainer, module: Any, milestone: bool) -> None:
        loss, now = fmean(self.losses.settle(self.step)), time.perf_counter()
        self.latest = {"train_loss": loss, "images_per_second": self.images / (now - self.window_started)}
        self._log(trainer, self.latest | {"lr": self.rate} | (self.at_milestone(module) if milestone else {}))
        self.losses.by_step, self.images, self.window_started = [], 0, time.perf_counter()

    def _log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        def write() -> None:
            for logger in self.loggers:
                logger.log_metrics(metrics | {"epoch": trainer.current_epoch + 1}, self.step)

        distributed.run_on_rank_zero(write)
