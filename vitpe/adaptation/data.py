"""The student's datamodule, which serves random crops of the teacher's targets."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from vitpe.adaptation.class_targets import balancing_weights, weighted_order
from vitpe.adaptation.schedule import DistillationSchedule, Round
from vitpe.adaptation.targets import TargetStream, TeacherTargets, random_boxes, random_flip_mask
from vitpe.adaptation.validation import ValidationSet
from vitpe.data.config import AugmentConfig
from vitpe.data.resize import crop_batch
from vitpe.evaluation.inference import coarser_grid, infer
from vitpe.evaluation.metrics import output_similarity
from vitpe.models.vit import ViT
from vitpe.utils import distributed
from vitpe.utils.hardware import to_device

_STUDENT_CROPS = AugmentConfig(crop_scale=0.55, crop_ratio=1.2)
_NO_CROPS = AugmentConfig(crop_scale=1, crop_ratio=1)
_NUM_CROP_TEST_IMAGES = 32
# Training closes about half of the student's gap, and cannot come nearer than its targets are right.
_MAX_CROP_ERROR_SHARE = 0.4


class DistillationDataModule(LightningDataModule):
    """Serves `TeacherTargets` at the student's size. A batch is a function of its step and its round.

    Args:
        stream: Computes each round of targets.
        student: Gives the size and the grid.
        schedule: The batch size and the rounds.
        first_round: The first round's targets, if they have been computed already.
        progress: Returns the share of the budget that is spent.

    Attributes:
        round: The latest round that the teacher has computed.
    """

    def __init__(
        self,
        stream: TargetStream,
        student: ViT,
        schedule: DistillationSchedule,
        first_round: TeacherTargets | None,
        progress: Callable[[], float],
    ) -> None:
        super().__init__()
        self.progress = progress
        self.stream = stream
        self.schedule = schedule
        self.size = student.size
        self.grid = coarser_grid(student.grid_at(student.size), stream.grid)
        self.round = Round(0, 0)
        self._targets = first_round
        self._weights: np.ndarray | None = None

    def state_dict(self) -> dict[str, Any]:
        return self.round._asdict()

    def resume_from(self, checkpoint: dict[str, Any]) -> None:
        """Go back to the round that a checkpoint was saved in. Lightning would restore it too late to compute it."""
        self.round = Round(**checkpoint[type(self).__qualname__])

    def train_dataloader(self) -> "_StepLoader":
        """Return a loader of the batches from the Trainer's step to the end of its epoch."""
        assert self.trainer is not None
        step = self.trainer.global_step
        # Before the clock starts, so that a resumed job does not pay for them twice.
        self.targets_at(step)
        next_epoch_start = (self.schedule.epoch_of(step) + 1) * self.schedule.steps_per_epoch
        return _StepLoader(self, range(step, next_epoch_start))

    def val_dataloader(self) -> DataLoader[Any]:
        """Return a one-batch loader; `validation_step` scores the held-out set itself."""
        return DataLoader(TensorDataset(torch.zeros(1)), sampler=[0], generator=torch.Generator())

    def targets_at(self, step: int) -> TeacherTargets:
        """Return the targets of a step's round, computing them if they are not the ones in memory."""
        current = self.round
        if self.schedule.is_round_over(current, step, self.progress()):
            current = Round(current.number + 1, step)
        if self._targets is None or current != self.round:
            num_views = self.schedule.num_views[distributed.rank()]
            self._targets = None  # Two rounds need not fit in the memory.
            self._targets, _ = self.stream.compute(current.number * num_views, num_views)
            self.round = current
            self._weights = None
        if self._targets is None:
            raise self.stream.split.nothing_readable_error()
        if self._weights is None:
            self._weights = balancing_weights(self._targets.classes, self.stream.teacher.spec)
        return self._targets

    def batch(self, step: int) -> TeacherTargets:
        """Return a step's batch, cropped and flipped."""
        stream = self.stream
        preprocessing = stream.teacher.preprocessing
        targets = self.targets_at(step)
        batch = targets.take(to_device(self._indices(step), stream.hardware.device))
        # A patch's feature also says where it is, so it does not hold for a crop or a mirror image.
        if stream.dense:
            return batch.crop(None, self.size, self.grid, preprocessing.interpolation)

        rng = np.random.default_rng([stream.config.seed, distributed.rank(), step, 0, 2])
        crop_shape = None if preprocessing.crop_mode == "squash" else self.size
        boxes = random_boxes(batch.images, crop_shape, _STUDENT_CROPS if self.schedule.cropped else _NO_CROPS, rng)
        batch = batch.crop(boxes, self.size, self.grid, preprocessing.interpolation)
        if stream.flip:
            batch = batch.flip(random_flip_mask(batch.images, rng))
        return batch

    def _indices(self, step: int) -> torch.Tensor:
        """Return a step's indices into its round, which is drawn anew for each pass over it."""
        assert self._weights is not None
        round_index = self.round.number
        step_in_round = step - self.round.first_step
        samples = np.arange(step_in_round * self.schedule.batch_size, (step_in_round + 1) * self.schedule.batch_size)
        passes, offsets = np.divmod(samples, len(self._weights))
        orders = {}
        for pass_index in set(passes):
            rng = np.random.default_rng([self.stream.config.seed, distributed.rank(), round_index, pass_index, 1])
            orders[pass_index] = weighted_order(self._weights, rng)
        return torch.tensor([orders[pass_index][offset] for pass_index, offset in zip(passes, offsets, strict=True)])


@dataclass
class _StepLoader:
    """The batches of some steps."""

    data: DistillationDataModule
    steps: range

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[TeacherTargets]:
        return map(self.data.batch, self.steps)


def should_crop(val_set: ValidationSet, student_similarity: float, seed: int) -> bool:
    """Return whether the student should get crops of a view, with the teacher's output for the whole of it.

    Crops add variety, but mislead if the teacher's own output changes by much of the student's gap under them.

    Args:
        val_set: The images to test that on.
        student_similarity: That of the untrained student's outputs to the teacher's, in percent.
        seed: Seeds the test's crops.
    """
    if val_set.dense:
        return False
    teacher = val_set.teacher
    count = _NUM_CROP_TEST_IMAGES
    images = val_set.images(teacher.size)[:count].float()
    boxes = random_boxes(images, None, _STUDENT_CROPS, np.random.default_rng(seed))
    crops = crop_batch(images, boxes, teacher.size, teacher.preprocessing.interpolation).round().clamp(0, 255).byte()
    crop_outputs = infer(teacher, crops, val_set.hardware)
    val_set.passes += len(crops)
    crop_error = (
        1 - output_similarity(crop_outputs, val_set.teacher_output.outputs[:count], bool(teacher.classes)).mean().item()
    )
    return crop_error < _MAX_CROP_ERROR_SHARE * (1 - student_similarity / 100)
