"""What makes a run a function of its step number, so that a resumed one ends with the same weights.

This is the one place that knows how Lightning's checkpoints lay out the fit loop's counters.
"""

from collections.abc import Callable
from typing import Any

import lightning
import torch
from lightning import Callback, Trainer

from vitpe.training.run_data import ScheduledLoader


class ResumeAtStep(Callback):
    def __init__(self, epoch_of: Callable[[int], int]) -> None:
        self.epoch_of, self.first_step = epoch_of, 0

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Resume as if a short epoch were starting.

        By its own counters, Lightning would skip the rest of an epoch that a time limit cut short.
        """
        self.first_step = checkpoint["global_step"]
        counters = checkpoint["loops"]["fit_loop"] = trainer.fit_loop.state_dict()
        for epochs in counters["epoch_progress"].values():
            epochs.update(dict.fromkeys(epochs, self.epoch_of(self.first_step)))
        steps = counters["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]
        steps.update(dict.fromkeys(steps, self.first_step))

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        wanted = (self.first_step, self.epoch_of(self.first_step))
        if (trainer.global_step, trainer.current_epoch) != wanted:
            raise RuntimeError(f"Lightning {lightning.__version__} did not resume at (step, epoch) {wanted}.")


class FollowSchedule(ResumeAtStep):
    def __init__(self, loader: ScheduledLoader) -> None:
        super().__init__(loader.schedule.epoch_of)
        self.loader = loader

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        seed, pl_module.image_weight = self.loader.latest
        # Dropout and drop path draw from the global generator, which Lightning does not save.
        torch.default_generator.manual_seed(seed)
        if pl_module.device.type in ("cuda", "mps"):
            torch.get_device_module(pl_module.device).manual_seed(seed)
