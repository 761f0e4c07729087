"""Which images each training step sees, and at what size.

The schedule depends on the settings and the seed alone. So every rank works out the same one, workers hold no state,
and a resumed run needs nothing but the number of its step.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from vitpe.choices import SizeOrder
from vitpe.data.config import ResolutionConfig
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.sizes import Size

MAX_EPOCHS = 1_000_000
# Of all strides round a circle, this one leaves the most even gaps after any number of steps.
_GOLDEN_STRIDE = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class SizeSchedule:
    """The image size of each step in multi-size training.

    Attributes:
        sizes: The training sizes.
        shares: Each size's share of the steps. They sum to one.
        order: How the sizes follow each other, as `resolution.order`.
    """

    sizes: tuple[Size, ...]
    shares: tuple[float, ...] = (1.0,)
    order: SizeOrder = "even"

    @classmethod
    def from_config(cls, config: ResolutionConfig, native_size: Size, patch: Size) -> Self:
        """Build the schedule that a config's `resolution` section describes."""
        sizes, shares = zip(*config.training_sizes(native_size, patch), strict=True)
        order = config.order if config.sizes or config.range else "progressive"
        return cls(sizes, shares, order)

    def size_indices(self, steps: np.ndarray, total_steps: float, rng: np.random.Generator) -> np.ndarray:
        """Return the index into `sizes` for each of some steps of a run."""
        if self.order == "progressive" or len(self.sizes) == 1:
            # However short the run, it ends at the last size.
            quantiles = np.where(steps + 1 >= total_steps, 1, (steps + 0.5) / total_steps)
        elif self.order == "even":
            quantiles = steps * _GOLDEN_STRIDE % 1
        else:
            quantiles = rng.random(len(steps))
        return np.searchsorted(np.cumsum(self.shares)[:-1], quantiles, side="right")

    def size_at(self, step: int, total_steps: int | None) -> Size:
        """Return the size of one step. Every rank gets the same, and so does a resumed run."""
        if total_steps is None and self.order == "progressive":
            raise UserError("Growing needs the length of the run. Give the Trainer max_steps.")
        (index,) = self.size_indices(np.array([step]), total_steps or 1, np.random.default_rng(step))
        return self.sizes[index]


class BatchPlan(NamedTuple):
    """All that a worker needs to make one batch.

    Attributes:
        indices: The images, as indices into the training split.
        size: The size to crop them to.
        seed: Seeds the batch's augmentation and dropout.
        loss_weight: Multiplies each image's loss, so that a step's gradient is the mean over its images.
    """

    indices: np.ndarray
    size: Size
    seed: int
    loss_weight: float = 1.0


class _EpochLayout(NamedTuple):
    """For each step of an epoch, the index of its size, and how many images have been seen after it."""

    size_indices: np.ndarray
    images_seen: np.ndarray


@dataclass
class BatchSchedule:
    """The batches of a whole run. Steps are optimizer steps, and count from 0.

    With neither `max_epochs` nor `max_steps`, the schedule is endless, and must have a single size.

    Attributes:
        num_images: The length of the training split.
        size_schedule: The size of each step.
        batch_sizes: The images in a batch, for each of those sizes.
        batches_per_step: The number of ranks, times the batches that each accumulates.
        epoch_limit: Cut each epoch to this many steps or, if it is a float, to this share of the images.
        probabilities: Draw an epoch's images with these probabilities, in place of taking each once.
    """

    num_images: int
    size_schedule: SizeSchedule
    batch_sizes: list[int]
    seed: int
    max_epochs: int | None = None
    max_steps: int | None = None
    batches_per_step: int = 1
    epoch_limit: int | float | None = None
    probabilities: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._images_per_step = np.array(self.batch_sizes) * self.batches_per_step
        self._images_per_epoch = self.num_images
        if isinstance(self.epoch_limit, float):
            self._images_per_epoch = math.ceil(self.num_images * self.epoch_limit)

        # Where the batch size follows the image size, epochs differ in their number of steps.
        self._max_steps_per_epoch = math.ceil(self._images_per_epoch / self._images_per_step.min())
        mean_images_per_step = np.array(self.size_schedule.shares) @ self._images_per_step
        mean_steps_per_epoch = max(self._images_per_epoch / mean_images_per_step, 1)
        if isinstance(self.epoch_limit, int):
            self._max_steps_per_epoch = min(self._max_steps_per_epoch, self.epoch_limit)
            mean_steps_per_epoch = min(mean_steps_per_epoch, self.epoch_limit)
        self.steps_for_all_epochs = mean_steps_per_epoch * (self.max_epochs or 0)
        self._expected_steps = min(self.steps_for_all_epochs or math.inf, self.max_steps or math.inf)

        # For each epoch, and for the end of the run: the steps and the pixels that come before it.
        self._first_steps = [0]
        self._first_pixels = [0]
        if self.is_endless:
            return
        if self._expected_steps / mean_steps_per_epoch > MAX_EPOCHS:
            raise UserError(f"The run is longer than the limit, {MAX_EPOCHS:,} epochs. Shorten it.")
        while self.num_epochs != self.max_epochs and self.num_steps != self.max_steps:
            pixels = self._pixels_per_step(self.num_epochs)
            self._first_steps.append(self.num_steps + len(pixels))
            self._first_pixels.append(self._first_pixels[-1] + int(pixels.sum()))

    @property
    def is_endless(self) -> bool:
        return self.max_epochs is None and self.max_steps is None

    @property
    def num_steps(self) -> int:
        return self._first_steps[-1]

    @property
    def num_epochs(self) -> int:
        return len(self._first_steps) - 1

    def epoch_of(self, step: int) -> int:
        """Return the epoch that a step is in. For the step after the last, that is the number of epochs."""
        return bisect_right(self._first_steps, step) - 1

    def first_step(self, epoch: int) -> int:
        """Return the step at which an epoch begins."""
        return self._first_steps[epoch]

    def steps_in_epoch(self, epoch: int) -> int:
        """Return the length of an epoch, which is 0 after the last."""
        if self.is_endless:
            return self._max_steps_per_epoch
        if epoch >= self.num_epochs:
            return 0
        return self._first_steps[epoch + 1] - self._first_steps[epoch]

    def epochs_after(self, epoch: int) -> Iterable[int]:
        """Return the numbers of the later epochs."""
        if self.is_endless:
            return itertools.count(epoch + 1)
        return range(epoch + 1, self.num_epochs)

    def pixels_before(self, step: int) -> int:
        """Count the pixels of all earlier steps. Where the size grows, time follows these and not the steps."""
        epoch = self.epoch_of(step)
        steps_done = step - self._first_steps[epoch]
        if steps_done == 0:
            return self._first_pixels[epoch]
        return self._first_pixels[epoch] + int(self._pixels_per_step(epoch)[:steps_done].sum())

    def plans(self, epoch: int, skip_steps: int = 0, rank: int = 0, world_size: int = 1) -> Iterator[BatchPlan]:
        """Yield one rank's batches of an epoch, without those of its first `skip_steps` steps."""
        if skip_steps >= self.steps_in_epoch(epoch):
            return
        rng = np.random.default_rng([self.seed, epoch])
        if self.probabilities is None:
            order = rng.permutation(self.num_images)
        else:
            order = rng.choice(self.num_images, self.num_images, p=self.probabilities)

        layout = self._layout(epoch)
        for step in range(skip_steps, len(layout.size_indices)):
            start = layout.images_seen[step - 1] if step else 0
            indices = order[start : layout.images_seen[step]]
            size = self.size_schedule.sizes[layout.size_indices[step]]
            batches = np.array_split(indices, self.batches_per_step)
            for batch in range(rank, self.batches_per_step, world_size):
                seed = int(np.random.default_rng([self.seed, epoch, step + 1, batch]).integers(2**62))
                if len(batches[batch]):
                    yield BatchPlan(batches[batch], size, seed, loss_weight=self.batches_per_step / len(indices))
                else:
                    # Every rank must take every step, so where the images run out, one is repeated at no weight.
                    yield BatchPlan(indices[:1], size, seed, loss_weight=0.0)

    def _pixels_per_step(self, epoch: int) -> np.ndarray:
        layout = self._layout(epoch)
        areas = np.array([math.prod(size) for size in self.size_schedule.sizes])
        return np.diff(layout.images_seen, prepend=0) * areas[layout.size_indices]

    def _layout(self, epoch: int) -> _EpochLayout:
        first_step = 0 if self.is_endless else self._first_steps[epoch]
        max_steps = self._max_steps_per_epoch
        if self.max_steps:
            max_steps = min(max_steps, self.max_steps - first_step)
        rng = np.random.default_rng([self.seed, epoch, 0, 1])
        size_indices = self.size_schedule.size_indices(first_step + np.arange(max_steps), self._expected_steps, rng)
        images_seen = self._images_per_step[size_indices].cumsum()
        num_steps = int(np.searchsorted(images_seen, self._images_per_epoch)) + 1
        return _EpochLayout(size_indices[:num_steps], np.minimum(images_seen[:num_steps], self._images_per_epoch))


def balanced_probabilities(split: Split) -> np.ndarray:
    """Return each image's sampling probability, such that every class is drawn as often as any other."""
    _, classes, counts = np.unique(split.strata(), return_inverse=True, return_counts=True)
    return 1 / (counts[classes] * len(counts))


def balanced_loss_weights(split: Split, num_classes: int) -> np.ndarray:
    """Return each class's loss weight, such that all classes weigh the same in total.

    With several labels for an image, a class's positives weigh as much as its negatives.
    """
    counts = split.class_counts(num_classes)
    total = len(split) - counts if split.multi_label else len(split) / np.count_nonzero(counts)
    return np.where((counts > 0) & (total > 0), total / np.maximum(counts, 1), 1.0)
