"""Iterables of `(images, labels)`. Workers make uint8 batches, and this process finishes them on the device."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from vitpe.console import warn
from vitpe.data.balance import sampling_chances
from vitpe.data.config import DataConfig
from vitpe.data.loading.schedule import BatchPlan, BatchSchedule, Stage
from vitpe.data.loading.train_batches import RawBatch, TrainBatches
from vitpe.data.loading.views import View, ViewBatch, ViewBatches, unshared
from vitpe.data.loading.workers import batch_loader
from vitpe.data.split import Split
from vitpe.hardware import to_device
from vitpe.sizes import Size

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
        self, view: View, classes: tuple[str, ...], config: DataConfig, placement: Callable[[], Placement]
    ) -> None:
        self.size, self.preprocessing = view
        self.classes, self.config, self.placement = classes, config, placement
        self._named: set[str] = set()

    def _name_once(self, unreadable: list[str]) -> None:
        for problem in unreadable:
            if problem not in self._named:
                self._named.add(problem)
                warn(f"Left out {problem}")
        self.batches.split.require_enough_readable(len(self._named), self.config.max_unreadable)


class TrainLoader(Loader):
    """Each pass is the next epoch, in an order that follows from the seed. Lightning can resume it within one."""

    def __init__(self, batches: TrainBatches, size: Size, seed: int, *shared: Any) -> None:
        super().__init__(View(size, batches.preprocessing), *shared)
        self.batches, self.seed, self._chances = batches, seed, sampling_chances(batches.split, self.config)
        self.compiled: Callable[..., Any] | None = None
        self.epoch = self.served = 0
        # For Lightning's overfit_batches, every pass is the first again.
        self.repeats = False
        self._resumed, self._workers = False, list[Any]()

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
        for batch in self._raw_batches():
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
        return vars(self) | {"_workers": []}

    def plans(self) -> Iterator[BatchPlan]:
        rank = self.placement().rank
        return self._schedule().plans(self.served, range(rank, rank + 1), shuffle=0 if self.repeats else self.epoch)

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
        """End the workers, which otherwise wait for the next epoch."""
        self._workers.clear()

    def _raw_batches(self) -> Iterable[RawBatch]:
        if not self._workers:
            stack, workers = self.batches.split.stack, self.config.workers
            if workers is None and stack and not stack.mapped:
                workers = 0
            count = math.ceil(len(self.batches.split) / self.config.batch_size)
            self._workers.append(batch_loader(self.batches, workers, self.placement().device, count, _Plans()))
            # Collected as part of a cycle, a DataLoader waits five seconds for each worker.
            weakref.finalize(self, self._workers.clear)
        self._workers[0].sampler.plans = self.plans()
        return self._workers[0]


class EvalLoader(Loader):
    """Each image once over all the ranks, in `order`. A pass is kept for the next if it fits `memory_gb`."""

    def __init__(self, split: Split, order: np.ndarray, view: View, *shared: Any) -> None:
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
                yield self.preprocessing.normalise(images), labels

    def _read(self, placement: Placement) -> Iterator[ViewBatch]:
        indices, kept = self._own_indices(), []
        fits = (
            self.preprocessing.channels * math.prod(self.size) * sum(map(len, indices)) <= self.config.memory_gb * 2**30
        )
        for batch in batch_loader(self.batches, self.config.workers, placement.device, len(indices), indices):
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


class _Plans:
    """A sampler that is given each pass's plans."""

    plans: Iterator[BatchPlan]

    def __iter__(self) -> Iterator[BatchPlan]:
        return self.plans
