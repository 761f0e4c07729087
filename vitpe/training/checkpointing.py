"""Saving last.ckpt and best.ckpt: at the ends of epochs, by the clock, and when a job ends or is told to stop."""

import io
import logging
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import lightning
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from vitpe.checkpoints import native
from vitpe.checkpoints.weights_file import require_intact
from vitpe.errors import RetryableError, UserError
from vitpe.models.vit import ViT
from vitpe.training.monitor import DivergenceError
from vitpe.utils import distributed
from vitpe.utils.atomic import unused_folder, write_atomically
from vitpe.utils.run_folder import BEST, LAST, START, UNSAVED
from vitpe.utils.settings import Settings
from vitpe.utils.signals import exit_status, handle_signals

logger = logging.getLogger(__name__)

# The ranks agree on the largest of their requests, so these are below the numbers of the signals, which ask to stop.
_CONTINUE = 0
_SAVE = 1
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
        state_dict = checkpoint["state_dict"]
        for name, tensor in state_dict.items():
            state_dict[name] = tensor.to("cpu", copy=True)
        self._pending[Path(path)] = checkpoint

    def flush(self) -> None:
        """Write the checkpoints that are held, in the order in which they came."""
        pending = self._pending
        self._pending = {}
        for path, checkpoint in pending.items():
            write_checkpoint(path, checkpoint)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        require_intact(Path(path))
        return super().load_checkpoint(path, *args, **kwargs)


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Write a checkpoint atomically."""
    buffer = io.BytesIO()
    torch.save(checkpoint, buffer)
    write_atomically(path, buffer.getbuffer())


def weights_checkpoint(model: ViT, recipe: Settings | None) -> dict[str, Any]:
    """Return a checkpoint of a model outside a Trainer, which opens as those of a `Classifier` do."""
    return {
        "pytorch-lightning_version": lightning.__version__,
        "epoch": 0,
        "global_step": 0,
        "state_dict": {f"model.{key}": value.cpu() for key, value in model.state_dict().items()},
        native.KEY: native.describe_checkpoint(model, "last", {"recipe": recipe}),
    }


class RunCheckpoint(Checkpoint):
    """Writes last.ckpt and best.ckpt, and turns Ctrl-C or SIGTERM into a save followed by `SystemExit`.

    Lightning's `save_last` goes stale beside a monitored metric, and its handling of signals saves nothing.
    New best weights are held in memory, and written with the next last.ckpt.

    Args:
        folder: Where the files go.
        interval_minutes: The longest time between two saves of last.ckpt.
        monitor: The logged score whose highest value chooses best.ckpt.
        start_score: That score for the starting weights, if they are trained. They are then the first best.ckpt.
        keep_start: Also keep those weights as start.ckpt.
    """

    def __init__(
        self, folder: Path, interval_minutes: float, monitor: str, start_score: float | None, keep_start: bool = False
    ) -> None:
        self.folder = folder
        self.interval_seconds = 60 * interval_minutes
        self.monitor = monitor
        self.start_score = start_score
        self.keep_start = keep_start
        self.io = AtomicIO()
        self.best_score = -1.0
        self.best_step: int | None = None

        self._earlier_seconds = 0.0
        self._start_time = time.monotonic()
        self._last_save_time = self._start_time
        self._save_duration = 0.0
        self._received_signal = 0
        self._signal_handlers = ExitStack()
        self._handles_signals = False

    @property
    def state_key(self) -> str:
        """The name under which checkpoints store this callback's state."""
        return "SaveCheckpoints"

    def state_dict(self) -> dict[str, Any]:
        return {"best_top1": self.best_score, "best_step": self.best_step, "seconds": self.elapsed_seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_score = state_dict["best_top1"]
        self.best_step = state_dict.get("best_step")
        self._earlier_seconds = state_dict["seconds"]

    @property
    def elapsed_seconds(self) -> float:
        """The time of training and validation, including that before any resume."""
        return self._earlier_seconds + time.monotonic() - self._start_time

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._install_signal_handlers()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_time = time.monotonic()
        self._last_save_time = self._start_time
        self._install_signal_handlers()
        if self.start_score is not None and trainer.global_step == 0:
            self.best_score = self.start_score
            self.best_step = 0
            self._save(trainer, BEST, weights_only=True)
            if self.keep_start:
                self._save(trainer, START, weights_only=True)
            distributed.run_on_rank_zero(self.io.flush)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        is_accumulating = (batch_idx + 1) % trainer.accumulate_grad_batches != 0
        # An epoch's last step is saved after its validation, which a resume from here would skip.
        if is_accumulating or trainer.is_last_batch or trainer.should_stop:
            return
        self._save_last_if_needed(trainer, is_due=time.monotonic() - self._last_save_time >= self.interval_seconds)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        score = trainer.callback_metrics[self.monitor].item()
        if score > self.best_score:
            self.best_score = score
            self.best_step = trainer.global_step
            self._save(trainer, BEST, weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        interval = min(self._save_duration / _MAX_SAVING_SHARE, self.interval_seconds)
        is_due = trainer.should_stop or time.monotonic() - self._last_save_time >= interval
        self._save_last_if_needed(trainer, is_due)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._signal_handlers.close()
        signal_number = distributed.all_reduce_max(self._received_signal)
        if signal_number:
            raise SystemExit(exit_status(signal_number))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._signal_handlers.close()
        # The best weights may be newer than the last save.
        with suppress(UserError):
            self.io.flush()

    def _install_signal_handlers(self) -> None:
        """Replace Lightning's SIGTERM handler at once. It starts a broadcast, which a rank signalled alone waits in."""
        if not self._handles_signals:
            self._handles_signals = True
            self._signal_handlers.enter_context(handle_signals(self._request_stop))

    def _request_stop(self, signal_number: int, frame: FrameType | None) -> None:
        is_second_interrupt = self._received_signal == signal_number == signal.SIGINT
        if is_second_interrupt and distributed.world_size() == 1:
            raise KeyboardInterrupt
        self._received_signal = signal_number

    def _save_last_if_needed(self, trainer: Trainer, is_due: bool) -> None:
        """Save if any rank is due to or has been signalled, and then stop if any has been signalled."""
        request = distributed.all_reduce_max(self._received_signal or (_SAVE if is_due else _CONTINUE))
        if request == _CONTINUE:
            return
        start_time = time.monotonic()
        self._save(trainer, LAST, weights_only=False)
        distributed.run_on_rank_zero(self.io.flush)
        (self.folder / UNSAVED).unlink(missing_ok=True)
        self._last_save_time = time.monotonic()
        self._save_duration = self._last_save_time - start_time
        if request != _SAVE:
            logger.info(f"Saved step {trainer.global_step:,}.")
            raise SystemExit(exit_status(request))

    def _save(self, trainer: Trainer, name: str, weights_only: bool) -> None:
        are_finite = [parameter.isfinite().all() for parameter in trainer.lightning_module.parameters()]
        if not torch.stack(are_finite).all():
            raise DivergenceError.at_step("The weights", trainer.global_step)
        trainer.save_checkpoint(self.folder / name, weights_only=weights_only)


@contextmanager
def rescue_weights(model: ViT, folder: Path, recipe: Settings | None = None) -> Iterator[None]:
    """Save the model beside its folder, or in the temporary folder, if a write fails because the folder has gone."""
    try:
        yield
    except RetryableError as error:
        if folder.is_dir() or distributed.rank() != 0:
            raise
        checkpoint = weights_checkpoint(model, recipe or model.provenance.recipe)
        for parent in (folder.parent, Path(tempfile.gettempdir())):
            path = unused_folder(str(parent / f"{folder.name}-rescued")) / "weights.ckpt"
            try:
                write_checkpoint(path, checkpoint)
            except RetryableError:
                continue
            raise UserError(f"{folder} is no longer a folder. The latest weights are saved in {path}.") from error
        raise
