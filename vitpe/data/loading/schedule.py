"""Which images each step of a run sees, and at what size.

It depends on the settings and the seed alone. So every rank works out the same one, and a resumed run needs nothing
but the number of its step.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vitpe.choices import Order
from vitpe.errors import UserError
from vitpe.sizes import Size

MAX_EPOCHS = 1_000_000
# Of all strides round a circle, this one leaves the most even gaps after any number of steps.
_GOLDEN_STRIDE = (math.sqrt(5) - 1) / 2


class BatchPlan(NamedTuple):
    """One batch. `weight` multiplies each image's loss, so that a step's gradient is the mean over its images."""

    indices: np.ndarray
    size: Size
    seed: int
    weight: float = 1.0


class Stage(NamedTuple):
    """A training size, its share of the steps, and the images in a batch of it."""

    size: Size
    share: float
    batch_size: int


@dataclass
class BatchSchedule:
    """Steps count from 0, and are optimiser steps.

    Attributes:
        images: How many the training split holds.
        parts: The batches in a step: the ranks times the accumulation.
        limit: Cut each epoch to this many steps, or this share of the images.
        chances: Draw an epoch's images with these probabilities, and not each once.
    """

    images: int
    stages: list[Stage]
    seed: int
    max_epochs: int | None = None
    max_steps: int | None = None
    order: Order = "even"
    parts: int = 1
    limit: int | float | None = None
    chances: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._step_images = np.array([stage.batch_size * self.parts for stage in self.stages])
        self._shares = np.array([stage.share for stage in self.stages])
        self._epoch_images = math.ceil(self.images * self.limit) if isinstance(self.limit, float) else self.images
        self._most_steps = math.ceil(self._epoch_images / self._step_images.min())
        per_epoch = max(self._epoch_images / (self._shares @ self._step_images), 1)
        if isinstance(self.limit, int):
            self._most_steps, per_epoch = min(self._most_steps, self.limit), min(per_epoch, self.limit)
        self.steps_for_all_epochs = per_epoch * (self.max_epochs or 0)
        self._expected_steps = min(self.steps_for_all_epochs or math.inf, self.max_steps or math.inf)
        if self._expected_steps / per_epoch > MAX_EPOCHS:
            raise UserError(f"The run is longer than the limit, {MAX_EPOCHS:,} epochs. Shorten it.")
        self._first_steps, self._pixels_before = [0], [0]
        while len(self._first_steps) - 1 != self.max_epochs and self.steps != self.max_steps:
            pixels = self._pixels(len(self._first_steps) - 1)
            self._first_steps.append(self.steps + len(pixels))
            self._pixels_before.append(self._pixels_before[-1] + int(pixels.sum()))

    @property
    def steps(self) -> int:
        return self._first_steps[-1]

    def epoch_of(self, step: int) -> int:
        """For the step after the last, the number of epochs."""
        return bisect_right(self._first_steps, step) - 1

    def pixels_before(self, step: int) -> int:
        """The pixels in all earlier steps. Where the size grows, time follows these and not the steps."""
        epoch = self.epoch_of(step)
        within = step - self._first_steps[epoch]
        return self._pixels_before[epoch] + (int(self._pixels(epoch)[:within].sum()) if within else 0)

    def steps_left_in_epoch(self, step: int) -> int:
        return self._first_steps[self.epoch_of(step) + 1] - step if step < self.steps else 0

    def epoch_starts_after(self, step: int) -> list[int]:
        """Return the first step of each epoch that begins after `step`."""
        return self._first_steps[self.epoch_of(step) + 1 : -1]

    def plans(self, step: int, parts: range | None = None, shuffle: int | None = None) -> Iterator[BatchPlan]:
        """Some parts (by default, all) of each step from `step` to the end of its epoch.

        With `shuffle`, the images and seeds are those of that epoch, however long the schedule is.
        """
        if step >= self.steps:
            return
        epoch = self.epoch_of(step)
        seeds = [self.seed, epoch if shuffle is None else shuffle]
        rng = np.random.default_rng(seeds)
        shuffled = (
            rng.permutation(self.images)
            if self.chances is None
            else rng.choice(self.images, self.images, p=self.chances)
        )
        stages, stops = self._epoch(epoch)
        for place in range(step - self._first_steps[epoch], len(stages)):
            indices = shuffled[stops[place - 1] if place else 0 : stops[place]]
            pieces, size = np.array_split(indices, self.parts), self.stages[stages[place]].size
            for part in parts or range(self.parts):
                seed = int(np.random.default_rng([*seeds, place + 1, part]).integers(2**62))
                # Every rank must take every step, so where the images run out, one is shown again at no weight.
                own, weight = (pieces[part], self.parts / len(indices)) if len(pieces[part]) else (indices[:1], 0.0)
                yield BatchPlan(own, size, seed, weight)

    def _pixels(self, epoch: int) -> np.ndarray:
        stages, stops = self._epoch(epoch)
        return np.diff(stops, prepend=0) * np.array([math.prod(stage.size) for stage in self.stages])[stages]

    def _epoch(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """For each step, its stage, and how many of the epoch's images have been seen after it."""
        first = self._first_steps[epoch]
        count = min(self._most_steps, self.max_steps - first if self.max_steps else self._most_steps)
        rng = np.random.default_rng([self.seed, epoch, 0, 1])
        stages = stages_at(first + np.arange(count), self._shares, self.order, self._expected_steps, rng)
        stops = self._step_images[stages].cumsum()
        count = int(np.searchsorted(stops, self._epoch_images)) + 1
        return stages[:count], np.minimum(stops[:count], self._epoch_images)


def stages_at(
    steps: np.ndarray, shares: np.ndarray, order: Order, length: float, rng: np.random.Generator
) -> np.ndarray:
    """For each of some steps of a run of `length` steps, the index of the training size that it takes."""
    if order == "progressive" or len(shares) == 1:
        # However short the run, it ends at the last size.
        draws = np.where(steps + 1 >= length, 1, (steps + 0.5) / length)
    else:
        draws = steps * _GOLDEN_STRIDE % 1 if order == "even" else rng.random(len(steps))
    return np.searchsorted(shares.cumsum()[:-1], draws, side="right")
