"""The train and evaluation loaders. Workers make batches of pixels, and this process finishes them on the device."""

import itertools
import logging
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from vitpe.data.cache import ImageCache, cache_bytes, preload_bytes
from vitpe.data.config import DataConfig
from vitpe.data.eval_batches import EvalBatch, EvalBatches, EvalTransform, copy_from_shared_memory
from vitpe.data.sampler import BatchPlan, BatchSchedule, SizeSchedule, balanced_probabilities
from vitpe.data.split import Split
from vitpe.data.train_batches import AugmentFunction, RawBatch, TrainBatches
from vitpe.data.workers import WORKERS_ARE_FORKED, default_workers, load_batches
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size
from vitpe.utils.hardware import to_device

logger = logging.getLogger(__name__)

_NUM_PROBED_IMAGES = 32


class Placement(NamedTuple):
    """This process's rank among those that share the images, and its device."""

    rank: int
    world_size: int
    device: torch.device


class ScheduledBatch(NamedTuple):
    """A training batch of a planned run, with the `loss_weight` and `seed` of its `BatchPlan`."""

    images: Tensor
    labels: Tensor
    loss_weight: float
    seed: int


@dataclass(frozen=True)
class LoaderContext:
    """What a datamodule gives each of its loaders.

    Attributes:
        classes: The name of each label.
        config: The data settings.
        placement: Called late, since a loader may be made before the processes of a job have met.
    """

    classes: tuple[str, ...]
    config: DataConfig
    placement: Callable[[], Placement]


class Loader:
    """The base of both loaders. `preprocessing` and `classes` are there to be checked against a model."""

    def __init__(self, split: Split, size: Size, preprocessing: Preprocessing, context: LoaderContext) -> None:
        self.split = split
        self.size = size
        self.preprocessing = preprocessing
        self.classes = context.classes
        self.config = context.config
        self.placement = context.placement
        self._unreadable: set[str] = set()

    def _num_workers(self, num_batches: int) -> int:
        if self.config.workers is not None:
            return self.config.workers
        return default_workers(self.placement().device, num_batches)

    def _report_unreadable(self, problems: list[str]) -> None:
        """Warn of each unreadable image once, and stop if there are too many."""
        for problem in problems:
            if problem not in self._unreadable:
                self._unreadable.add(problem)
                logger.warning(f"Left out {problem}")
        self.split.require_enough_readable(len(self._unreadable), self.config.max_unreadable)


class TrainLoader(Loader):
    """Serves the augmented batches of a `BatchSchedule`, an epoch in each pass. It can be resumed within an epoch.

    Args:
        batches: The dataset that makes a batch from its plan.
        size: The model's native size.
        context: The datamodule's classes, settings and placement.
        schedule: The schedule of a planned run, whose batches are `ScheduledBatch`es. With None, the loader serves
            `(images, labels)` at one size, for any number of epochs.
        seed: Seeds those epochs.
        repeat_first_epoch: Serve the first epoch in every pass, for Lightning's `overfit_batches`.
    """

    def __init__(
        self,
        batches: TrainBatches,
        size: Size,
        context: LoaderContext,
        *,
        schedule: BatchSchedule | None = None,
        seed: int = 0,
        repeat_first_epoch: bool = False,
    ) -> None:
        super().__init__(batches.split, size, batches.preprocessing, context)
        self.batches = batches
        self.seed = seed
        self.repeat_first_epoch = repeat_first_epoch
        self._planned_schedule = schedule
        self._probabilities = None
        if schedule is None and self.config.balance == "sample":
            self._probabilities = balanced_probabilities(self.split)
        self._compiled_augment: AugmentFunction | None = None

        self.epoch = 0
        self.batches_served = 0
        self._is_resumed = False
        # The batches before a planned run's step, which do not count towards this epoch's length.
        self._batches_skipped = 0
        # Holds the workers' iterator of batches, once there is one. It is a list so that a finalizer can drop it.
        self._stream: list[Iterator[RawBatch]] = []
        self._cache: ImageCache | None = None

    @property
    def schedule(self) -> BatchSchedule:
        """The planned schedule, or else an endless one for the ranks that there are now."""
        if self._planned_schedule is not None:
            return self._planned_schedule
        return BatchSchedule(
            len(self.split),
            SizeSchedule((self.size,)),
            [self.config.batch_size],
            self.seed,
            batches_per_step=self.placement().world_size,
            probabilities=self._probabilities,
        )

    @property
    def sampler(self) -> "TrainLoader":
        """The loader itself, since Lightning calls `sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is in it already."""
        if epoch != self.epoch:
            self.epoch = epoch
            self.batches_served = 0
            self._batches_skipped = 0

    def state_dict(self) -> dict[str, int]:
        """Return the position in the schedule."""
        return {"epoch": self.epoch, "served": self.batches_served}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Make the next pass continue from a position in the schedule."""
        self.epoch = state["epoch"]
        self.batches_served = state["served"]
        self._is_resumed = True

    def seek(self, step: int) -> None:
        """Make the next pass start at a step of a planned run. The rest of its epoch is then the loader's length."""
        epoch = self.schedule.epoch_of(step)
        self._batches_skipped = (step - self.schedule.first_step(epoch)) * self._batches_per_step()
        self.load_state_dict({"epoch": epoch, "served": self._batches_skipped})

    def compile_augmentation(self, compile_function: Callable[[TrainBatches], AugmentFunction]) -> None:
        """Augment with what `compile_function` makes of the dataset's `augment`."""
        self._compiled_augment = compile_function(self.batches)

    def close(self) -> None:
        """End the workers, which otherwise wait for the next epoch, and free the cached images."""
        self._stream.clear()
        self._cache = None

    def __len__(self) -> int:
        return self.schedule.steps_in_epoch(self.epoch) * self._batches_per_step() - self._batches_skipped

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor] | ScheduledBatch]:
        if self.batches_served and not self._is_resumed:
            self.set_epoch(self.epoch + 1)
        self._is_resumed = False
        device = self.placement().device
        copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        for batch in self.raw_batches():
            self._report_unreadable(batch.unreadable)
            if batch.is_placeholder:
                self._require_any_readable()
            self.batches_served += 1
            images, labels = self.batches.finish(_to_device(batch, device, copy_stream), self._compiled_augment)
            if self._planned_schedule is None:
                yield images, labels
            else:
                yield ScheduledBatch(images, labels, batch.loss_weight, batch.seed)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the workers, which cannot be pickled as a strategy that spawns would."""
        return vars(self) | {"_stream": [], "_cache": None}

    def raw_batches(self) -> Iterator[RawBatch]:
        """Yield the rest of this epoch's batches. The workers read on into the next, so that it starts at once."""
        for plan in self._remaining_plans():
            batch = next(self._stream[0], None) if self._stream else None
            # The last pass was left early, or the epoch has been set.
            if batch is None or batch.seed != plan.seed:
                self._start_workers()
                batch = next(self._stream[0])
            yield batch

    def _batches_per_step(self) -> int:
        """Return how many batches this rank accumulates."""
        return self.schedule.batches_per_step // self.placement().world_size

    def _remaining_plans(self) -> Iterator[BatchPlan]:
        rank, world_size, _ = self.placement()
        epoch = 0 if self.repeat_first_epoch else self.epoch
        plans = self.schedule.plans(epoch, self.batches_served // self._batches_per_step(), rank, world_size)
        return itertools.islice(plans, self.batches_served % self._batches_per_step(), None)

    def _later_plans(self) -> Iterator[BatchPlan]:
        """Return the plans of the later epochs. They must not refer to the loader, or it is never freed."""
        schedule = self.schedule
        rank, world_size, _ = self.placement()
        epochs: Iterable[int] = itertools.repeat(0) if self.repeat_first_epoch else schedule.epochs_after(self.epoch)
        return (plan for epoch in epochs for plan in schedule.plans(epoch, 0, rank, world_size))

    def _start_workers(self) -> None:
        self._stream.clear()
        batches = self.batches
        num_workers = self._num_workers(math.ceil(len(self.split) / self.config.batch_size))
        # A batch that is one slice needs no workers, and a worker that is not forked would get a copy of every image.
        if self.config.workers is None and batches.is_preloaded and (batches.crops_on_device or not WORKERS_ARE_FORKED):
            num_workers = 0

        has_later_epochs = next(self._later_plans(), None) is not None
        needs_cache = has_later_epochs and not batches.is_decoded
        if needs_cache and (self._cache is None or self._cache.workers != num_workers):
            capacity = cache_bytes(self.config.memory_gb)
            self._cache = ImageCache.create(len(self.split), capacity, num_workers, self.preprocessing.decoding.dtype)

        plans = itertools.chain(self._remaining_plans(), self._later_plans())
        dataset = replace(batches, cache=self._cache)
        self._stream.append(load_batches(dataset, plans, num_workers, self.placement().device))
        # Collected as part of a cycle, a DataLoader waits five seconds for each worker.
        weakref.finalize(self, self._stream.clear)

    def _require_any_readable(self) -> None:
        """Stop if the disk has gone away. A large split would take many empty steps to reach `max_unreadable`."""
        indices = np.unique(np.linspace(0, len(self.split) - 1, _NUM_PROBED_IMAGES, dtype=int))
        if next(self.split.iter_readable(indices, [], self.preprocessing.decoding), None) is None:
            raise self.split.nothing_readable_error()


def _to_device(batch: RawBatch, device: torch.device, copy_stream: Any) -> RawBatch:
    """Move a batch to the device. On a GPU, the pixels are copied on their own stream, during the step before."""
    if device.type == "cpu":
        return batch
    if copy_stream is not None:
        with torch.cuda.stream(copy_stream):
            batch = batch._replace(images=batch.images.to(device, non_blocking=True))
        torch.cuda.current_stream(device).wait_stream(copy_stream)
        batch.images.record_stream(torch.cuda.current_stream(device))
    return move_data_to_device(batch, device)


class EvalLoader(Loader):
    """Serves each image once over all the ranks. A pass is kept for the next one if it fits `data.memory_gb`.

    Args:
        split: The images and their labels.
        order: The indices of the images to serve, in order.
        transform: Their size and preprocessing.
        context: The datamodule's classes, settings and placement.
    """

    def __init__(self, split: Split, order: np.ndarray, transform: EvalTransform, context: LoaderContext) -> None:
        super().__init__(split, transform.size, transform.preprocessing, context)
        self.order = order
        self.batches = EvalBatches(split, [transform], self.config.batch_size, order)
        self._cached_batches: dict[Placement, list[EvalBatch]] = {}

    def __len__(self) -> int:
        return len(self._rank_indices())

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        placement = self.placement()
        for batch in self._cached_batches.get(placement) or self._read(placement):
            self._report_unreadable(batch.unreadable)
            if len(batch.labels) or placement.world_size > 1:
                images = to_device(batch.views[0], placement.device)
                labels = to_device(batch.labels, placement.device)
                yield self.preprocessing.normalize(images), labels

    def _read(self, placement: Placement) -> Iterator[EvalBatch]:
        indices = self._rank_indices()
        num_bytes = EvalTransform(self.size, self.preprocessing).bytes_per_image * sum(map(len, indices))
        fits_in_memory = num_bytes <= preload_bytes(self.config.memory_gb)
        cached = []
        for batch in load_batches(self.batches, indices, self._num_workers(len(indices)), placement.device):
            if fits_in_memory:
                cached.append(copy_from_shared_memory(batch))
            yield batch
        self._cached_batches = {placement: cached}

    def _rank_indices(self) -> list[np.ndarray]:
        """Return this rank's batches. All ranks get as many, so that none waits, and an empty one only if they must."""
        rank, world_size, _ = self.placement()
        images_per_step = world_size * self.config.batch_size
        steps = np.split(self.order, range(images_per_step, len(self.order), images_per_step))
        if len(steps) > 1 and len(steps[-1]) < world_size:
            steps[-2:] = np.array_split(np.concatenate(steps[-2:]), 2)
        return [np.array_split(indices, world_size)[rank] for indices in steps]
