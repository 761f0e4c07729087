"""The Lightning DataModule."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor

from vitpe import ranks
from vitpe.console import warn
from vitpe.data.config import AugmentConfig, DataConfig
from vitpe.data.loading.schedule import BatchPlan, BatchSchedule
from vitpe.data.loading.train_batches import RawBatch, TrainBatches
from vitpe.data.loading.views import View, ViewBatch, ViewBatches, unshared
from vitpe.data.loading.workers import batch_loader
from vitpe.data.split import Split
from vitpe.data.transforms.augment import TrainBatch, augment


class ImageDataModule(LightningDataModule):
    """Serves this rank's uint8 batches, and augments and normalises them once they are on the device.

    `views` are those of validation. The first is at the model's own size.
    """

    def __init__(
        self,
        train: Split,
        val: Split,
        *,
        schedule: BatchSchedule,
        views: list[View],
        config: DataConfig,
        augmentation: AugmentConfig,
        device: torch.device,
        val_limit: int | float | None = None,
    ) -> None:
        super().__init__()
        self.train, self.val, self.schedule, self.views = train, val, schedule, views
        self.config, self.augmentation, self.device, self.val_limit = config, augmentation, device, val_limit
        self.preprocessing = views[0].preprocessing
        self.augment: Callable[..., TrainBatch] = augment
        self._most_pixels = max(math.prod(stage.size) for stage in schedule.stages)
        self._named: set[str] = set()
        self._copies = torch.cuda.Stream(device) if device.type == "cuda" else None

    def train_dataloader(self) -> Any:
        batches = TrainBatches(self.train, self.augmentation, self.preprocessing)
        in_memory = self.train.stacked and not isinstance(self.train.images, np.memmap)
        workers = 0 if self.config.workers is None and in_memory else self.config.workers
        per_epoch = math.ceil(len(self.train) / self.config.batch_size)
        loader = batch_loader(batches, workers, self.device, per_epoch, sampler=_Repeatable(self._rest_of_epoch))
        # With no length, Lightning lets epochs differ in their number of batches.
        return _Repeatable(loader.__iter__)

    def val_dataloader(self) -> Any:
        # Shuffled, so that the first batches are a fair sample of the classes.
        order = np.random.default_rng(0).permutation(len(self.val))
        batches = ViewBatches(self.val, self.views, self.config.batch_size, order)
        count = len(batches)
        if self.val_limit is not None:
            count = min(count, self.val_limit if isinstance(self.val_limit, int) else math.ceil(count * self.val_limit))
        # Every rank takes as many batches, so that none waits for ever. One past the end is empty.
        numbers = [
            number if number < count else len(batches)
            for number in range(ranks.rank(), math.ceil(count / ranks.count()) * ranks.count(), ranks.count())
        ]
        loader = batch_loader(batches, self.config.workers, self.device, len(numbers), sampler=numbers)
        pixels = len(numbers) * self.config.batch_size * sum(3 * math.prod(view.size) for view in self.views)
        fits = pixels <= self.config.memory_gb * 2**30
        return _Repeatable([unshared(batch) for batch in loader].__iter__) if fits else loader

    def transfer_batch_to_device(self, batch: RawBatch | ViewBatch, device: torch.device, dataloader_idx: int) -> Any:
        """On a GPU, the pixels are copied on a stream of their own, while the step before is still computed."""
        if self._copies is not None and isinstance(batch, RawBatch):
            with torch.cuda.stream(self._copies):
                batch = batch._replace(images=batch.images.to(device, non_blocking=True))
            torch.cuda.current_stream(device).wait_stream(self._copies)
            batch.images.record_stream(torch.cuda.current_stream(device))
        return super().transfer_batch_to_device(batch, device, dataloader_idx)

    def on_after_batch_transfer(self, batch: RawBatch | ViewBatch, dataloader_idx: int) -> Any:
        for problem in batch.unreadable:
            if problem not in self._named:
                self._named.add(problem)
                warn(f"Left out {problem}")
        return self._training_batch(batch) if isinstance(batch, RawBatch) else self._validation_batch(batch)

    def _rest_of_epoch(self) -> Iterator[BatchPlan]:
        assert self.trainer is not None
        own_parts = range(ranks.rank(), self.schedule.parts, ranks.count())
        return self.schedule.plans(self.trainer.global_step, own_parts)

    def _training_batch(self, batch: RawBatch) -> TrainBatch:
        # Dropout and drop path draw from the global generator, which Lightning does not save.
        torch.default_generator.manual_seed(batch.seed)
        if self.device.type in ("cuda", "mps"):
            torch.get_device_module(self.device).manual_seed(batch.seed)
        largest = math.prod(batch.size) == self._most_pixels
        config = self.augmentation if largest else replace(self.augmentation, blur=0)
        return self.augment(batch, config, self.preprocessing)

    def _validation_batch(self, batch: ViewBatch) -> tuple[list[Tensor], Tensor]:
        return [self.preprocessing.normalise(images) for images in batch.views], batch.labels


class _Repeatable:
    """An iterable with no length. Lightning would take a plain list for several loaders."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Any]:
        return self.start()
