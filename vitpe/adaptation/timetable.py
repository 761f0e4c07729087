"""Sharing a budget between the teacher and the student."""

import math
import time

import torch

from vitpe.adaptation.budget import Budget
from vitpe.adaptation.course import Timetable
from vitpe.adaptation.exam import Exam
from vitpe.adaptation.goal import Goal
from vitpe.adaptation.lessons import Lessons
from vitpe.adaptation.teacher import Teacher
from vitpe.models.cost import relative_cost
from vitpe.models.vit import ViT
from vitpe.utils import distributed

# The teacher's most of the budget. A fresh view of a known image teaches less than a new image does.
_SHARE_FOR_IMAGES, _SHARE_FOR_VIEWS = 0.35, 0.15
_FORWARDS_PER_STEP = 2.4
# Where no length is asked for, a small model need not take the whole default time.
_DEFAULT_PASSES, _LEAST_DEFAULT_STEPS = 100, 2_000
_ALWAYS_READ = 512
_MOST_CHECKS, _CHECKS_SHARE = 8, 0.03
# The tokens that a batch aims at, and its fewest and most images. A CPU gains nothing from more.
_CPU_BATCH, _GPU_BATCH = (512, 2, 16), (2**14, 8, 128)


def batch_size_for(student: ViT, device: torch.device) -> int:
    tokens, least, most = _CPU_BATCH if device.type == "cpu" else _GPU_BATCH
    return min(max(round(tokens / student.tokens_at(student.size)), least), most)


def first_round(
    teacher: Teacher, student: ViT, exam: Exam, goal: Goal, deadline: float | None
) -> tuple[Lessons, Timetable, Budget]:
    """Have the teacher read for its share of the budget, and lay out the rest from how far it came."""
    batch, images = goal.batch_size or batch_size_for(student, teacher.hardware.device), len(teacher.split)
    steps = goal.steps
    if goal.steps is None and goal.minutes is None:
        steps = max(_LEAST_DEFAULT_STEPS, *distributed.all_gather(math.ceil(_DEFAULT_PASSES * images / batch)))
    # What showing a lesson once costs, as a share of making it.
    cost = _FORWARDS_PER_STEP * relative_cost(student, exam.teacher)
    of_image, of_view = (max((1 / share - 1) / cost, 1) for share in (_SHARE_FOR_IMAGES, _SHARE_FOR_VIEWS))
    wanted = 2**62
    if steps:
        whole = min(images, max(steps * batch / of_image, min(steps * batch, _ALWAYS_READ)))
        wanted = math.ceil(max(whole, steps * batch / of_view))

    def showings(lessons: int) -> float:
        return of_image if lessons < images else of_view

    def is_late(lessons: int) -> bool:
        return (
            deadline is not None and (time.monotonic() - started) * (1 + showings(lessons) * cost) > deadline - started
        )

    started = time.monotonic()
    lessons, taken = teacher.teach(0, wanted, is_late if deadline else None)
    now = time.monotonic()
    if not all(distributed.all_gather(lessons is not None)) or lessons is None:
        raise teacher.split.nothing_readable()
    counts, out_of_memory = distributed.all_gather(taken), taken < wanted and not is_late(taken)

    seconds = None if deadline is None else min(distributed.all_gather(deadline - now))
    by_the_clock = math.inf if seconds is None else seconds / (batch * cost * max(now - started, 1e-6) / taken)
    expected = min(distributed.all_gather(min(steps or math.inf, by_the_clock)))
    checks = min(max(int(_CHECKS_SHARE * expected * batch * _FORWARDS_PER_STEP / len(exam)), 1), _MOST_CHECKS)
    round_steps = max(distributed.all_gather(math.ceil(taken * showings(taken) / batch)))
    per_round = round_steps if any(distributed.all_gather(out_of_memory)) else None
    return lessons, Timetable(batch, counts, per_round, max(math.ceil(expected / checks), 1)), Budget(steps, seconds)
