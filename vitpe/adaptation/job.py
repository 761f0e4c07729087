"""Moving a model to a new size with unlabelled images, within a budget."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from vitpe.adaptation.exam import LEAST_HELD, Exam, percent, set_exam
from vitpe.adaptation.goal import Goal
from vitpe.adaptation.record import Adaptation, Plan
from vitpe.adaptation.school import School
from vitpe.adaptation.search import search
from vitpe.adaptation.verdict import check_labels, final_score
from vitpe.choices import ADAPT_MIN_IMAGES
from vitpe.data.config import DataConfig
from vitpe.data.depth import require_decodable
from vitpe.data.leakage import Leak, NoScore, without_leaks
from vitpe.data.split import Split
from vitpe.errors import Stopped, UserError
from vitpe.evaluation.patch_features import is_for_patches
from vitpe.models.cost import forward_flops, relative_cost
from vitpe.models.resize import plan_resize, resize_model, with_patch
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_size, patch_grid
from vitpe.training.losses import Diverged
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware
from vitpe.utils.image_record import NO_CONTENT

logger = logging.getLogger(__name__)

# Of the images and of the time. A search rests on its held-out images, so it gets more.
_HELD_SHARES, _SEARCH_SHARES, _MOST_HELD = (0.1, 0.1), (0.2, 0.2), 512
# How often each held-out image is run at the new size, and what a searched size is taken to cost.
_SITTINGS, _SEARCHED_COMPUTE = 5, 0.5
_UNREADABLE_NAMED = 10
_SCORING_SHARE, _LEAST_SCORED, _MOST_SCORED = 0.15, 100, 10_000


@dataclass
class Job:
    """`teacher` is on the device, and is the job's own to change.

    Attributes:
        unseen: For the closing score.
        outputs: The model's output for each class of the data, if known. Labels are never trained on.
        deadline: On `time.monotonic`'s clock.
        stop: What interrupted the job, once it has run.
    """

    teacher: ViT
    split: Split
    unseen: Split | None
    outputs: list[int] | None
    goal: Goal
    config: DataConfig
    hardware: Hardware
    deadline: float | None
    stop: BaseException | None = None

    def __post_init__(self) -> None:
        self.split, self.unseen = self._shuffled(self.split), self.unseen and self._shuffled(self.unseen)
        require_decodable(self.split, self.teacher.preprocessing)
        unreadable: list[str] = []
        readable = self.split.readable(np.arange(len(self.split)), unreadable, self.teacher.preprocessing.decoding)
        if (count := sum(1 for _ in zip(range(ADAPT_MIN_IMAGES), readable, strict=False))) < ADAPT_MIN_IMAGES:
            raise UserError(
                f"'{self.split.name}' has {count} readable images, and adapting needs {ADAPT_MIN_IMAGES} or more"
                f"{', beside those kept for the closing score' * self.goal.searches}; a few hundred work well. "
                "With fewer, use: vitpe export SOURCE --size SIZE"
            )
        # The sample tells whether it is worth decoding the whole split to count them.
        if len(unreadable) > self.config.max_unreadable * ADAPT_MIN_IMAGES / 4:
            for problem in unreadable[:_UNREADABLE_NAMED]:
                logger.info(f"Left out {problem}")
            total = int((self.split.pixel_hashes == NO_CONTENT).sum())
            self.split.require_enough_readable(total, self.config.max_unreadable)

    def hold_out(self, plan: Plan | None) -> tuple[Exam, Plan]:
        """The held-out images, and what to start from. A resume brings its `plan`."""
        goal, teacher, left = self.goal, self.teacher, self.deadline and self.deadline - time.monotonic()
        of_images, of_time = _SEARCH_SHARES if goal.searches else _HELD_SHARES
        most = plan.held if plan else min(max(round(of_images * len(self.split)), LEAST_HELD), _MOST_HELD)
        size = goal.size and self._at_the_own_patch(goal.size)
        dense = size is not None and is_for_patches(teacher, size)
        compute = forward_flops(teacher, size) / forward_flops(teacher, teacher.size) if size else _SEARCHED_COMPUTE
        seconds = None if plan or left is None else of_time * left / (1 + _SITTINGS * compute)
        exam = set_exam(teacher, self.split.take(np.arange(most)), self.hardware, self.config.workers, dense, seconds)
        return exam, plan or distributed.run_on_rank_zero(lambda: self._plan(exam, left))

    def run(self, exam: Exam, plan: Plan, folder: Path, store: Callable[[Plan], None]) -> tuple[ViT, Adaptation]:
        """If it is interrupted, this gives the best model so far."""
        teacher, start = self.teacher, resize_model(self.teacher, plan.move)
        split = self.split.take(np.arange(plan.held, len(self.split)))
        school = School(start, split, exam, self.goal, self.config, folder)
        compute = relative_cost(start, teacher)
        closing = exam.seconds_per_image * (3 * len(exam) * compute + plan.scored * (1 + 2 * compute))
        logger.info(f"Starting from auto at {format_size(start.size)} ({plan.move}). {len(exam)} images are held out.")
        try:
            store(plan)
            school.run(plan, self.deadline and self.deadline - closing, store)
        except (KeyboardInterrupt, SystemExit, Stopped) as stop:
            self.stop = stop
        except Diverged:
            logger.info(
                "Warning: training left the finite numbers, and was ended. Under fp16, try --precision 32-true."
            )
        # Lightning has moved the student to the CPU, and with it the weights that these two share.
        teacher.to(self.hardware.device)
        start.to(self.hardware.device)

        best, closeness, agreement = start, plan.closeness, dict(plan.agreement)
        trained = [(model, exam.mark(model)) for model in school.saved_models()]
        if trained:
            found = distributed.run_on_rank_zero(lambda: [percent(marks.closeness) for _, marks in trained])
            model, marks = trained[found.index(max(found))]
            best, agreement["adapted"] = model if max(found) > closeness else start, percent(marks.agreement)
        agreement.setdefault("adapted", agreement["auto"])
        rounds = plan.timetable.round_of(max(school.steps - 1, 0))[0] + 1 if plan.timetable else 0
        lessons = rounds * sum(plan.timetable.lessons) if plan.timetable else 0
        record = Adaptation(
            native_size=teacher.size,
            size=start.size,
            images=min(lessons, len(split)),
            held_out=len(exam),
            steps=school.steps,
            auto=plan.move.settings(start),
            agreement=agreement,
            kept="auto" if best is start else "adapted",
            patch=start.patch,
            compute=compute,
            measure="patch features" if exam.dense else "class" if teacher.classes else "features",
            lessons=lessons,
            learned=str(school.capacity),
            hardware=school.precision,
            finished=self.stop is None,
            within=self.goal.within,
            candidates=plan.candidates,
            curves=distributed.run_on_rank_zero(school.metrics.curves),
        )
        return best, record

    def close(self, model: ViT, held_out: Exam, plan: Plan, record: Adaptation, leaks: list[Leak]) -> ViT:
        """Add the closing scores to the record. Return the model, or the start if labels show that to be better."""
        closing = None
        try:
            closing = self._closing_exam(plan, leaks)
        except KeyboardInterrupt as stop:
            self.stop = stop
            record.finished = False
        # The held-out images chose the weights. Their labels can show a fall, but give no true score.
        judge = closing if closing and closing.split.labelled else held_out
        if self.outputs is not None and judge.split.labelled:
            start = resize_model(self.teacher, plan.move)
            check, fell = distributed.run_on_rank_zero(partial(check_labels, judge, start, model, self.outputs))
            if judge is closing:
                record.by_labels = check
            if fell:
                model = start
                record.kept = "auto"
                record.less_accurate = True
        if closing and self.goal.searches:
            outputs = self.outputs if closing.split.labelled else None
            record.final = final_score(closing, model, outputs, self.goal.within)
        return model

    def _closing_exam(self, plan: Plan, leaks: list[Leak]) -> Exam | None:
        if self.unseen is None or not plan.scored or self.stop is not None:
            return None
        try:
            images, left_out = without_leaks(self.unseen.take(np.arange(min(plan.scored, len(self.unseen)))), leaks)
            for line in left_out:
                logger.info(line)
            exam = set_exam(self.teacher, images, self.hardware, self.config.workers, dense=False)
            images.require_enough_readable(len(images) - len(exam), self.config.max_unreadable)
        except NoScore as error:
            logger.info(str(error))
            return None
        return exam

    def _plan(self, exam: Exam, seconds: float | None) -> Plan:
        goal, teacher = self.goal, self.teacher
        if goal.size is None:
            move, candidates = search(exam, goal.within, goal.compute)
        else:
            move = exam.calibration().choose(self._at_the_own_patch(goal.size))
            move, candidates = with_patch(move, teacher, goal.patch or teacher.patch), []
        start = resize_model(teacher, move)
        rows, columns = start.grid_at(start.size)
        plain = plan_resize(teacher, (rows * teacher.patch[0], columns * teacher.patch[1]), "timm")
        marks = {
            "timm": exam.mark(resize_model(teacher, with_patch(plain, teacher, start.patch))),
            "auto": exam.mark(start),
        }
        scored = len(self.unseen or ())
        if self.config.limit_val is None:
            in_time = math.inf if seconds is None else _SCORING_SHARE * seconds / (1.5 * exam.seconds_per_image)
            scored = int(min(scored, max(in_time, _LEAST_SCORED), _MOST_SCORED))
        agreement = {name: percent(own.agreement) for name, own in marks.items()}
        return Plan(move, exam.asked, scored, agreement, percent(marks["auto"].closeness), candidates)

    def _at_the_own_patch(self, size: Size) -> Size:
        """The size that gives the same grid without a change of patch."""
        rows, columns = patch_grid(size, self.goal.patch or self.teacher.patch)
        return rows * self.teacher.patch[0], columns * self.teacher.patch[1]

    def _shuffled(self, split: Split) -> Split:
        return split.take(np.random.default_rng(self.config.seed).permutation(len(split)))
