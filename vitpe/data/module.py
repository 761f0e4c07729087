"""The Lightning DataModule."""

from typing import Any

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader

from vitpe.console import note
from vitpe.data.augment import TrainBatch, augment
from vitpe.data.batches import EpochPlans, RawBatch, TrainBatches, View, ViewBatch, ViewBatches, batch_loader
from vitpe.data.config import AugmentConfig, DataConfig
from vitpe.data.memory import keep_in_memory
from vitpe.data.split import Split


class ImageData(LightningDataModule):
    """Serves uint8 batches, and augments and normalises them once they are on the device."""

    def __init__(
        self,
        train: Split,
        val: Split,
        *,
        view: View,
        config: DataConfig,
        augmentation: AugmentConfig,
        seed: int,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.view, self.config, self.augmentation, self.seed, self.device = view, config, augmentation, seed, device
        self.train = keep_in_memory(train, config.memory_gb, short_side=2 * max(view.size))
        self.val = val
        self._named: set[str] = set()
        self._first_epoch = 0

    def state_dict(self) -> dict[str, Any]:
        assert self.trainer is not None
        # The checkpoint that a run resumes from is written as an epoch ends.
        return {"epochs_done": self.trainer.current_epoch + 1}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # On a resume, workers start on their first batches before Lightning tells the sampler its epoch.
        self._first_epoch = state_dict["epochs_done"]

    def train_dataloader(self) -> DataLoader[Any]:
        plans = EpochPlans(len(self.train), self.config.batch_size, self.view.size, self.seed)
        plans.set_epoch(self._first_epoch)
        batches = TrainBatches(self.train, self.augmentation, self.view.preprocessing)
        workers = 0 if self.config.workers is None and self.train.stacked else self.config.workers
        return batch_loader(batches, workers, self.device, sampler=plans)

    def val_dataloader(self) -> Any:
        batches = ViewBatches(self.val, [self.view], self.config.batch_size)
        loader = batch_loader(batches, self.config.workers, self.device)
        fits = len(self.val) * 3 * self.view.size[0] * self.view.size[1] <= self.config.memory_gb * 2**30
        return _Replay(list(loader)) if fits else loader

    def on_after_batch_transfer(self, batch: RawBatch | ViewBatch, dataloader_idx: int) -> Any:
        """Gives None for a batch in which no file could be read."""
        for problem in batch.unreadable:
            if problem not in self._named:
                self._named.add(problem)
                note(f"Left out {problem}")
        if not len(batch.labels):
            return None
        return self._training_batch(batch) if isinstance(batch, RawBatch) else self._validation_batch(batch)

    def _training_batch(self, batch: RawBatch) -> TrainBatch:
        # Dropout and drop path draw from the global generator, which Lightning does not save.
        torch.manual_seed(batch.seed)
        return augment(batch, self.augmentation, self.view.preprocessing)

    def _validation_batch(self, batch: ViewBatch) -> tuple[Tensor, Tensor]:
        return self.view.preprocessing.normalise(batch.views[0]), batch.labels


class _Replay:
    """Batches made once. Lightning would take a plain list for several loaders."""

    def __init__(self, batches: list[ViewBatch]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Any:
        return iter(self.batches)
