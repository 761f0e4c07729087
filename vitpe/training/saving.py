"""last.ckpt and best.ckpt: at the ends of epochs, by the clock, and when the run ends or is told to stop."""

import io
import logging
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from vitpe.checkpoints.integrity import require_intact
from vitpe.errors import Stopped, UserError
from vitpe.training.losses import not_finite
from vitpe.utils import distributed
from vitpe.utils.atomic import write_atomically
from vitpe.utils.run_folder import BEST, LAST, START, UNSAVED

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Below the signals' numbers, so that the ranks agree on the largest wish.
_GO_ON, _SAVE = 0, 1
# An epoch's end is saved only if that leaves saving under this share of the time.
_MAX_SAVING_SHARE = 0.01


class AtomicIO(TorchCheckpointIO):
    """Holds a checkpoint in memory until `flush`, which writes it atomically.

    Lightning's own writer goes through the system's temporary folder, so its rename may be a copy.
    """

    def __init__(self) -> None:
        super().__init__()
        self._pending: dict[Path, dict[str, Any]] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Hold the checkpoint. Its weights are copied, so one without an optimizer can wait while training goes on."""
        weights = checkpoint["state_dict"]
        for name, tensor in weights.items():
            weights[name] = tensor.to("cpu", copy=True)
        self._pending[Path(path)] = checkpoint

    def flush(self) -> None:
        """Write the checkpoints that are held, in the order in which they came."""
        pending = self._pending
        self._pending = {}
        for path, checkpoint in pending.items():
            buffer = io.BytesIO()
            torch.save(checkpoint, buffer)
            write_atomically(path, buffer.getbuffer())

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        require_intact(Path(path))
        return super().load_checkpoint(path, *args, **kwargs)


class SaveCheckpoints(Checkpoint):
    """Lightning's `save_last` goes stale beside a monitored metric, and its handling of signals saves nothing.

    New best weights are held in memory, and written with the next last.ckpt.
    """

    def __init__(
        self, folder: Path, minutes: float, measure: str, start: float | None, keep_start: bool = False
    ) -> None:
        """`measure` is the logged score by which a validation is the best. `start` is that of trained first weights.

        With `keep_start`, those are also kept as start.ckpt.
        """
        self.keep_start = keep_start
        self.folder, self.minutes, self.measure = folder, minutes, measure
        self.io, self.start = AtomicIO(), start
        self.best_step: int | None = None
        self.best_top1, self.seconds_before = -1.0, 0.0
        self._started = self._saved_at = time.monotonic()
        self._seconds_to_save = 0.0
        self._signal = 0
        self._usual_handlers: dict[int, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"best_top1": self.best_top1, "best_step": self.best_step, "seconds": self.seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_top1, self.seconds_before = state_dict["best_top1"], state_dict["seconds"]
        self.best_step = state_dict.get("best_step")

    @property
    def seconds(self) -> float:
        """The time of training and validation, over all the jobs of the run."""
        return self.seconds_before + time.monotonic() - self._started

    def on_sanity_check_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._take_signals()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._started = self._saved_at = time.monotonic()
        self._take_signals()
        if self.start is not None and trainer.global_step == 0:
            self.best_top1, self.best_step = self.start, 0
            self._save(trainer, BEST, weights_only=True)
            if self.keep_start:
                self._save(trainer, START, weights_only=True)
            distributed.run_on_rank_zero(self.io.flush)

    def _take_signals(self) -> None:
        """At once: Lightning's SIGTERM handler starts a broadcast, in which a rank signalled alone would wait."""
        if threading.current_thread() is threading.main_thread() and not self._usual_handlers:
            self._usual_handlers = {number: signal.signal(number, self._stop_soon) for number in _SIGNALS}

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        # An epoch's last step is saved after its validation, which a resume from here would skip.
        if (batch_idx + 1) % trainer.accumulate_grad_batches or trainer.is_last_batch or trainer.should_stop:
            return
        due = time.monotonic() - self._saved_at >= 60 * self.minutes
        if (wish := distributed.all_reduce_max(self._signal or (_SAVE if due else _GO_ON))) != _GO_ON:
            self._save_last(trainer, wish)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking and (top1 := trainer.callback_metrics[self.measure].item()) > self.best_top1:
            self.best_top1, self.best_step = top1, trainer.global_step
            self._save(trainer, BEST, weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        interval = min(self._seconds_to_save / _MAX_SAVING_SHARE, 60 * self.minutes)
        due = trainer.should_stop or time.monotonic() - self._saved_at >= interval
        wish = distributed.all_reduce_max(self._signal or (_SAVE if due else _GO_ON))
        if wish != _GO_ON:
            self._save_last(trainer, wish)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._restore_handlers()
        if wish := distributed.all_reduce_max(self._signal):
            raise Stopped(wish)

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._restore_handlers()
        # The best weights may be newer than the last save.
        with suppress(UserError):
            self.io.flush()

    def _stop_soon(self, number: int, frame: Any) -> None:
        if self._signal == number == signal.SIGINT and distributed.world_size() == 1:
            raise KeyboardInterrupt
        self._signal = number

    def _restore_handlers(self) -> None:
        while self._usual_handlers:
            signal.signal(*self._usual_handlers.popitem())

    def _save_last(self, trainer: Trainer, wish: int) -> None:
        """`wish` is `_SAVE`, or the number of the signal that ends the run."""
        started = time.monotonic()
        self._save(trainer, LAST, weights_only=False)
        distributed.run_on_rank_zero(self.io.flush)
        (self.folder / UNSAVED).unlink(missing_ok=True)
        self._saved_at = time.monotonic()
        self._seconds_to_save = self._saved_at - started
        if wish != _SAVE:
            logger.info(f"Saved step {trainer.global_step:,}.")
            raise Stopped(wish)

    def _save(self, trainer: Trainer, name: str, weights_only: bool) -> None:
        if not torch.stack([weight.isfinite().all() for weight in trainer.lightning_module.parameters()]).all():
            raise not_finite("The weights", trainer.global_step)
        trainer.save_checkpoint(self.folder / name, weights_only=weights_only)
