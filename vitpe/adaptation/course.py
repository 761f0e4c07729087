"""What the student is shown at each step, as Lightning's datamodule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from vitpe.adaptation.cropping import CROPS, NO_CROPS
from vitpe.adaptation.lessons import Lessons, coin_flips, random_boxes
from vitpe.adaptation.teacher import Teacher
from vitpe.evaluation.patch_features import shared_grid
from vitpe.models.vit import ViT
from vitpe.utils import distributed
from vitpe.utils.hardware import to_device


@dataclass(frozen=True)
class Timetable:
    """Lessons come in rounds, of as many as the memory holds.

    Attributes:
        lessons: In one round, for each rank.
        steps_per_round: None if the first round is the only one.
        steps_per_epoch: An epoch is the stretch between two checks on the held-out images.
        cropped: Whether each showing of a lesson is another crop of it.
    """

    batch_size: int
    lessons: list[int]
    steps_per_round: int | None
    steps_per_epoch: int
    cropped: bool = True

    def epoch_of(self, step: int) -> int:
        return step // self.steps_per_epoch

    def round_of(self, step: int) -> tuple[int, int]:
        """The round, and the step within it."""
        return divmod(step, self.steps_per_round) if self.steps_per_round else (0, step)


class Course(LightningDataModule):
    """A batch is a function of its step. `first_round` saves computing those lessons again."""

    def __init__(self, teacher: Teacher, student: ViT, timetable: Timetable, first_round: Lessons | None) -> None:
        super().__init__()
        self.teacher, self.size, self.timetable = teacher, student.size, timetable
        self.grid = shared_grid(student.grid_at(student.size), teacher.grid)
        self._round, self._lessons = 0, first_round

    def lessons_at(self, step: int) -> Lessons:
        number, count = self.timetable.round_of(step)[0], self.timetable.lessons[distributed.rank()]
        if self._lessons is None or number != self._round:
            self._lessons = None  # Two rounds need not fit in the memory.
            self._round, self._lessons = number, self.teacher.teach(number * count, count)[0]
        if self._lessons is None:
            raise self.teacher.split.nothing_readable()
        return self._lessons

    def batch(self, step: int) -> Lessons:
        teacher, lessons, size = self.teacher, self.lessons_at(step), self.timetable.batch_size
        seed, count = [teacher.config.seed, distributed.rank()], len(lessons.outputs)
        number, within = self.timetable.round_of(step)
        passes, places = np.divmod(np.arange(within * size, (within + 1) * size), count)
        orders = {each: np.random.default_rng([*seed, number, each, 1]).permutation(count) for each in set(passes)}
        chosen = torch.tensor([orders[each][place] for each, place in zip(passes, places, strict=True)])
        batch, how = lessons.take(to_device(chosen, teacher.hardware.device)), teacher.model.preprocessing
        # A patch's feature also says where it is, so it does not hold for a crop or a mirror image.
        if teacher.dense:
            return batch.cropped(None, self.size, self.grid, how.interpolation)
        rng = np.random.default_rng([*seed, step, 0, 2])
        crops = CROPS if self.timetable.cropped else NO_CROPS
        boxes = random_boxes(batch.pictures, None if how.crop_mode == "squash" else self.size, crops, rng)
        batch = batch.cropped(boxes, self.size, self.grid, how.interpolation)
        return batch.mirrored(coin_flips(batch.pictures, rng)) if teacher.flip else batch

    def train_dataloader(self) -> "_Epoch":
        assert self.trainer is not None
        step, length = self.trainer.global_step, self.timetable.steps_per_epoch
        # Before the clock starts, so that a resume does not pay for them twice.
        self.lessons_at(step)
        return _Epoch(self, range(step, step - step % length + length))

    def val_dataloader(self) -> DataLoader[Any]:
        """One turn, in which the module sits its exam."""
        return DataLoader(TensorDataset(torch.zeros(1)), sampler=[0], generator=torch.Generator())


@dataclass
class _Epoch:
    course: Course
    steps: range

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Lessons]:
        return map(self.course.batch, self.steps)
