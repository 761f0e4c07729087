"""Iterables of `(images, labels)`. Workers make batches of pixels, and this process finishes them on the device."""

import itertools
import logging
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from vitpe.data.balance import sampling_chances
from vitpe.data.config import DataConfig
from vitpe.data.loading.memory import ImageCache, cache_bytes, preload_bytes
from vitpe.data.loading.schedule import BatchPlan, BatchSchedule, Stage
from vitpe.data.loading.train_batches import RawBatch, TrainBatches
from vitpe.data.loading.views import EvalTransform, ViewBatch, ViewBatches, unshared
from vitpe.data.loading.workers import WORKERS_ARE_FORKED, default_workers, load_batches
from vitpe.data.split import Split
from vitpe.sizes import Size
from vitpe.utils.hardware import to_device

logger = logging.getLogger(__name__)

_IMAGES_TRIED = 32


class Placement(NamedTuple):
    """This process's number among those that share the images, how many they are, and its device."""

    rank: int
    ranks: int
    device: torch.device


class Loader:
    """`placement` is asked late, since a loader may be made before the processes of a job have met.

    `preprocessing` and `classes`, the name of each label, are there to be checked against a model.
    """

    batches: Any

    def __init__(
        self, view: EvalTransform, classes: tuple[str, ...], config: DataConfig, placement: Callable[[], Placement]
    ) -> None:
        self.size, self.preprocessing = view
        self.classes, self.config, self.placement = classes, config, placement
        self._named: set[str] = set()

    def _num_workers(self, num_batches: int) -> int:
        if self.config.workers is not None:
            return self.config.workers
        return default_workers(self.placement().device, num_batches)

    def _name_once(self, unreadable: list[str]) -> None:
        for problem in unreadable:
            if problem not in self._named:
                self._named.add(problem)
                logger.warning(f"Left out {problem}")
        self.batches.split.require_enough_readable(len(self._named), self.config.max_unreadable)


class TrainLoader(Loader):
    """Each pass is the next epoch, in an order that follows from the seed. Lightning can resume it within one."""

    def __init__(self, batches: TrainBatches, size: Size, seed: int, *shared: Any) -> None:
        super().__init__(EvalTransform(size, batches.preprocessing), *shared)
        self.batches, self.seed, self._chances = batches, seed, sampling_chances(batches.split, self.config)
        self.compiled: Callable[..., Any] | None = None
        self.epoch = self.served = 0
        # For Lightning's overfit_batches, every pass is the first again.
        self.repeats = False
        self._resumed = False
        # The iterator of batches that the workers feed, once there is one.
        self._stream: list[Iterator[RawBatch]] = []
        self._cache: ImageCache | None = None

    @property
    def sampler(self) -> "TrainLoader":
        """Lightning calls `sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.served = epoch, 0

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "served": self.served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.served, self._resumed = state["epoch"], state["served"], True

    def __len__(self) -> int:
        return self._schedule().steps

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self.served and not self._resumed:
            self.set_epoch(self.epoch + 1)
        self._resumed, device = False, self.placement().device
        copies = torch.cuda.Stream(device) if device.type == "cuda" else None
        for batch in self.raw_batches():
            self._name_once(batch.unreadable)
            if batch.blank:
                self._require_any_image()
            self.served, self.latest = self.served + 1, (batch.seed, batch.weight)
            yield self.batches.finish(_sent(batch, device, copies), self.compiled)

    def _require_any_image(self) -> None:
        """When a disk goes away, a large split would otherwise take many empty steps to reach its share."""
        split = self.batches.split
        spread = np.unique(np.linspace(0, len(split) - 1, _IMAGES_TRIED, dtype=int))
        if next(split.readable(spread, [], self.preprocessing.decoding), None) is None:
            raise split.nothing_readable()

    def __getstate__(self) -> dict[str, Any]:
        """Workers cannot be pickled, as a strategy that spawns would."""
        return vars(self) | {"_stream": [], "_cache": None}

    def plans(self) -> Iterator[BatchPlan]:
        rank = self.placement().rank
        return self._schedule().plans(self.served, range(rank, rank + 1), shuffle=0 if self.repeats else self.epoch)

    def later_plans(self) -> Iterator[BatchPlan]:
        """Return the plans of the epochs after this one. They must not refer to the loader, or it is never freed."""
        schedule = self._schedule()
        rank = self.placement().rank
        epochs = itertools.repeat(0) if self.repeats else itertools.count(self.epoch + 1)
        return (plan for epoch in epochs for plan in schedule.plans(0, range(rank, rank + 1), shuffle=epoch))

    def _schedule(self) -> BatchSchedule:
        stages = [Stage(self.size, 1.0, self.config.batch_size)]
        return BatchSchedule(
            len(self.batches.split),
            stages,
            self.seed,
            max_epochs=1,
            parts=self.placement().ranks,
            chances=self._chances,
        )

    def close(self) -> None:
        """End the workers, which otherwise wait for the next epoch, and free the cached images."""
        self._stream.clear()
        self._cache = None

    def raw_batches(self) -> Iterator[RawBatch]:
        """Yield the rest of this epoch's batches. The workers read on into the next, so that it starts at once."""
        for plan in self.plans():
            batch = next(self._stream[0], None) if self._stream else None
            # The last pass was left early, or the epoch has been set.
            if batch is None or batch.seed != plan.seed:
                self._start_stream()
                batch = next(self._stream[0])
            yield batch

    def _start_stream(self) -> None:
        self._stream.clear()
        batches = self.batches
        workers = self._num_workers(math.ceil(len(batches.split) / self.config.batch_size))
        # A batch that is one slice needs no workers, and a worker that is not forked would get a copy of every image.
        if self.config.workers is None and batches.is_preloaded and (batches.crops_on_device or not WORKERS_ARE_FORKED):
            workers = 0
        has_later_epochs = next(self.later_plans(), None) is not None
        if has_later_epochs and not batches.is_decoded and (self._cache is None or self._cache.workers != workers):
            capacity = cache_bytes(self.config.memory_gb)
            self._cache = ImageCache.create(len(batches.split), capacity, workers, self.preprocessing.decoding.dtype)
        plans = itertools.chain(self.plans(), self.later_plans())
        self._stream.append(load_batches(replace(batches, cache=self._cache), plans, workers, self.placement().device))
        # Collected as part of a cycle, a DataLoader waits five seconds for each worker.
        weakref.finalize(self, self._stream.clear)


class EvalLoader(Loader):
    """Each image once over all the ranks, in `order`. A pass is kept for the next if it fits `memory_gb`."""

    def __init__(self, split: Split, order: np.ndarray, view: EvalTransform, *shared: Any) -> None:
        super().__init__(view, *shared)
        self.batches = ViewBatches(split, [view], self.config.batch_size, order)
        self._kept: dict[Placement, list[ViewBatch]] = {}

    def __len__(self) -> int:
        return len(self._own_indices())

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        placement = self.placement()
        for batch in self._kept.get(placement) or self._read(placement):
            self._name_once(batch.unreadable)
            if len(batch.labels) or placement.ranks > 1:
                images, labels = (to_device(part, placement.device) for part in (batch.views[0], batch.labels))
                yield self.preprocessing.normalize(images), labels

    def _read(self, placement: Placement) -> Iterator[ViewBatch]:
        indices, kept = self._own_indices(), []
        size_in_bytes = EvalTransform(self.size, self.preprocessing).bytes_per_image * sum(map(len, indices))
        fits = size_in_bytes <= preload_bytes(self.config.memory_gb)
        for batch in load_batches(self.batches, indices, self._num_workers(len(indices)), placement.device):
            kept += [unshared(batch)] if fits else []
            yield batch
        self._kept = {placement: kept}

    def _own_indices(self) -> list[np.ndarray]:
        """Every rank takes as many batches, so that none waits for ever, and an empty one only if it must."""
        (rank, ranks, _), order = self.placement(), self.batches.order
        step = ranks * self.config.batch_size
        groups = np.split(order, range(step, len(order), step))
        if len(groups) > 1 and len(groups[-1]) < ranks:
            groups[-2:] = np.array_split(np.concatenate(groups[-2:]), 2)
        return [np.array_split(group, ranks)[rank] for group in groups]


def _sent(batch: RawBatch, device: torch.device, copies: Any) -> RawBatch:
    """On a GPU, the pixels are copied on a stream of their own, while the step before is still computed."""
    if copies is not None:
        with torch.cuda.stream(copies):
            batch = batch._replace(images=batch.images.to(device, non_blocking=True))
        torch.cuda.current_stream(device).wait_stream(copies)
        batch.images.record_stream(torch.cuda.current_stream(device))
    return batch if device.type == "cpu" else move_data_to_device(batch, device)
