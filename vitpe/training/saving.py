"""last.ckpt and best.ckpt. Lightning's `save_last` goes stale beside a monitored metric."""

from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from vitpe.checkpoints.native import BEST, LAST


class SaveCheckpoints(Checkpoint):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.best_top1 = -1.0

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        top1 = trainer.callback_metrics["val_top1"].item()
        if not trainer.sanity_checking and top1 > self.best_top1:
            self.best_top1 = top1
            self._save(trainer, BEST, weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save(trainer, LAST, weights_only=False)

    def state_dict(self) -> dict[str, Any]:
        return {"best_top1": self.best_top1}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_top1 = state_dict["best_top1"]

    def _save(self, trainer: Trainer, name: str, weights_only: bool) -> None:
        # A rename is atomic, so a kill during the write leaves the previous checkpoint whole.
        partial = self.folder / f"{name}.partial"
        trainer.save_checkpoint(partial, weights_only=weights_only)
        partial.replace(self.folder / name)
