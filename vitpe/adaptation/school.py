"""One teacher and one student, trained by the Trainer and the callbacks that every run uses."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitpe.adaptation import int8
from vitpe.adaptation.budget import SpendBudget
from vitpe.adaptation.course import Course
from vitpe.adaptation.cropping import crops_help
from vitpe.adaptation.distiller import Distiller
from vitpe.adaptation.exam import Exam
from vitpe.adaptation.goal import Goal
from vitpe.adaptation.record import Plan
from vitpe.adaptation.student import capacity_for, folded, make_student
from vitpe.adaptation.teacher import Teacher
from vitpe.adaptation.timetable import first_round
from vitpe.checkpoints.files import read_weights_file
from vitpe.config.schema import TrainerConfig
from vitpe.data.config import DataConfig
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.models.vit import ViT
from vitpe.training.exact_resume import ResumeAtStep
from vitpe.training.metrics_file import MetricsFile
from vitpe.training.saving import SaveCheckpoints
from vitpe.training.trainer import run_trainer
from vitpe.utils import distributed
from vitpe.utils.run_folder import BEST, LAST

logger = logging.getLogger(__name__)

_TRAINER = TrainerConfig(checkpoint_minutes=1)
_INT8_IMAGES = 8
_SAMPLE = 64


class School:
    """`start` is left as it was. `folder` gets the checkpoints and the metrics."""

    def __init__(self, start: ViT, split: Split, exam: Exam, goal: Goal, config: DataConfig, folder: Path) -> None:
        self.start, self.exam, self.goal, self.folder, self.hardware = start, exam, goal, folder, exam.hardware
        self.images, self.capacity = len(split), capacity_for(start, len(split))
        teacher = self._fastest(exam.teacher)
        student = start if self.capacity.rank is None else self._fastest(start)
        in_int8 = teacher is not exam.teacher or student is not start
        self.precision = f"{self.hardware}{', with frozen matrices in int8' * in_int8}"
        self.teacher = Teacher(teacher, start, split, config, self.hardware, exam.dense, bool(goal.flip))
        self.module = Distiller(*make_student(student, self.capacity, config.seed), exam)
        self.metrics, self.steps = MetricsFile(folder, ("val_agreement", "val_closeness")), 0

    def _fastest(self, model: ViT) -> ViT:
        if not int8.suits(model, self.hardware):
            return model
        return int8.in_int8(model, model.preprocessing.normalize(self.exam.images(model.size)[:_INT8_IMAGES]))

    def run(self, plan: Plan, deadline: float | None, store: Callable[[Plan], None]) -> None:
        """Goes on from the folder's last checkpoint, if it has one. Completes the plan, if that is new."""
        course = self._course(plan, deadline)
        store(plan)
        assert plan.budget is not None
        if plan.budget.seconds is not None and plan.budget.seconds <= 0:
            return
        last = self._saved(LAST)
        self.steps = last["global_step"] if last else 0
        progress = SpendBudget(_TRAINER, [self.metrics], plan.budget)
        if last and last["callbacks"][progress.state_key]["done"] >= 1:
            return
        images_per_step = course.timetable.batch_size * distributed.world_size()
        self.module.prepare(course.lessons_at(self.steps).take(slice(_SAMPLE)), images_per_step, self.images)
        logger.info(
            f"Learning from {'crops of ' * course.timetable.cropped}{sum(course.timetable.lessons):,} views at a time, "
            f"in batches of {course.timetable.batch_size}: {self.capacity}."
        )
        saver = SaveCheckpoints(self.folder, _TRAINER.checkpoint_minutes, "val_closeness", plan.closeness)
        callbacks = [ResumeAtStep(course.timetable.epoch_of), progress]
        try:
            run_trainer(self.module, course, _TRAINER, self.hardware, callbacks, saver, steps=-1)
        finally:
            self.steps = max(self.steps, progress.step)

    def _course(self, plan: Plan, deadline: float | None) -> Course:
        lessons = None
        if plan.timetable is None:
            cropped = distributed.run_on_rank_zero(
                lambda: crops_help(self.exam, plan.closeness, self.teacher.config.seed)
            )
            lessons, timetable, plan.budget = first_round(self.teacher, self.start, self.exam, self.goal, deadline)
            plan.timetable = replace(timetable, cropped=cropped)
        return Course(self.teacher, self.start, plan.timetable, lessons)

    def saved_models(self) -> Iterator[ViT]:
        """As plain models: the last checkpoint's, and the best one's if that is earlier and not the start."""
        saved = {each["global_step"]: each for each in map(self._saved, (BEST, LAST)) if each and each["global_step"]}
        for checkpoint in saved.values():
            self.module.load_state_dict(checkpoint["state_dict"], strict=False)
            yield folded(self.module.student.to(self.hardware.device), self.start)

    def _saved(self, name: str) -> Any:
        return distributed.run_on_rank_zero(lambda: _read_checkpoint(self.folder / name))


def _read_checkpoint(path: Path) -> Any:
    """Return None if there is none. A damaged one is deleted, so that the job can go on from its plan."""
    if not path.exists():
        return None
    try:
        return read_weights_file(path)
    except UserError:
        logger.info(f"{path} is damaged, so the job goes on without it.")
        path.unlink()
        return None
