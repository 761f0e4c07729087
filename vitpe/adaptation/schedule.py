"""Sharing a budget between the teacher and the student, and laying out the student's steps."""

import math
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vitpe.adaptation.budget import Budget, Limits
from vitpe.adaptation.class_targets import balancing_weights, crowded_share, effective_share
from vitpe.adaptation.student import TrainableWeights, choose_trainable, training_flops
from vitpe.adaptation.targets import TargetStream, TeacherTargets
from vitpe.models.vit import ViT, forward_flops
from vitpe.utils import distributed

# The teacher's largest share of the budget while it has new images, and that for which it goes round them again.
_TEACHER_SHARE_FOR_IMAGES = 0.6
_TEACHER_SHARE_FOR_VIEWS = 0.15
# A round has enough views to tell which classes are too common, and to be worth starting a GPU's loaders for.
_VIEWS_PER_ROUND = 4_096
# A round is begun only if the time that is left is this many times what the teacher takes for it.
_LAST_ROUND_MARGIN = 1.3
# What training on an image is taken to cost before the weights are chosen, in the student's forward passes.
_EXPECTED_STEP_COST = 2.4
# A view that is shown less often than this gains nothing from being cropped anew each time.
_MIN_REPEATS_FOR_CROPS = 2.5
# Where no length is asked for, a small model need not take the whole default time.
_DEFAULT_EPOCHS = 100
_MIN_DEFAULT_STEPS = 2_000
_MIN_IMAGES_READ = 512
_MAX_VALIDATIONS = 8
_VALIDATION_SHARE = 0.02


class Round(NamedTuple):
    """A round's number, from 0, and the step that it began at."""

    number: int
    first_step: int


@dataclass(frozen=True)
class DistillationSchedule:
    """The batches of a job. In each round the teacher computes new views, and the student then trains on them.

    Attributes:
        num_views: The views in one round, for each rank.
        steps_per_round: The fewest steps in a round, or None if the first round is the only one.
        steps_per_epoch: An epoch is the stretch between two validations.
        num_samples: How many samples the job is expected to train on, over all ranks.
        trainable: Which weights learn.
        cropped: Whether the student gets another crop of a view each time.
        num_rounds: The most rounds.
        round_time_share: What the teacher takes for a round, as a share of the time that is left after the first.
        crowded_share: The share of the first round's views that are of a few, too common classes.
    """

    batch_size: int
    num_views: list[int]
    steps_per_round: int | None
    steps_per_epoch: int
    num_samples: int
    trainable: TrainableWeights
    cropped: bool
    num_rounds: int = 1
    round_time_share: float = 0.0
    crowded_share: float = 0.0

    def epoch_of(self, step: int) -> int:
        """Return the epoch that a step is in."""
        return step // self.steps_per_epoch

    def is_round_over(self, current: Round, step: int, progress: float) -> bool:
        """Return whether a new round begins at a step, by which that share of the budget is spent.

        Under a time limit, the student's speed is only a guess. So a round lasts for both its steps and its time: a
        slow student still sees every view, and a fast one does not hand its time to the teacher.
        """
        if not self.steps_per_round or step < current.first_step + self.steps_per_round:
            return False
        rounds_done = current.number + 1
        # The first round's targets were computed before the clock started.
        planned_end = rounds_done / self.num_rounds * (1 + self.round_time_share) - self.round_time_share
        latest_start = 1 - _LAST_ROUND_MARGIN * self.round_time_share
        return rounds_done < self.num_rounds and planned_end <= progress <= latest_start


def default_batch_size(student: ViT, device: torch.device) -> int:
    """Return a batch size that gives the device enough tokens. A CPU gains nothing from more than a few hundred."""
    tokens_per_image = student.tokens_at(student.size)
    if device.type == "cpu":
        return min(max(round(512 / tokens_per_image), 2), 32)
    return min(max(round(2**14 / tokens_per_image), 8), 128)


def default_steps(stream: TargetStream, batch_size: int) -> int:
    """Return the most steps of a job that was given neither steps nor minutes."""
    local_steps = math.ceil(_DEFAULT_EPOCHS * len(stream.split) / batch_size)
    return max(_MIN_DEFAULT_STEPS, *distributed.all_gather(local_steps))


def expected_passes(source: ViT, student: ViT, num_samples: int) -> float:
    """Estimate the native passes of a job that trains on so many samples, the teacher's included."""
    step_flops = _EXPECTED_STEP_COST * forward_flops(student, student.size)
    return num_samples * step_flops / forward_flops(source, source.size) / (1 - _TEACHER_SHARE_FOR_IMAGES)


def plan_distillation(
    stream: TargetStream,
    source: ViT,
    student: ViT,
    *,
    batch_size: int,
    num_val_images: int,
    steps: int | None,
    limits: Limits,
) -> tuple[TeacherTargets, DistillationSchedule, Budget]:
    """Run the teacher for its share of the budget, and lay out the student's steps from how far it came.

    Args:
        stream: The teacher's views.
        source: The model at its native size, by which passes are counted.
        student: The student before training.
        batch_size: The student's, on each rank.
        num_val_images: Decides how often the budget allows a validation.
        steps: The limit on steps.
        limits: The limits on the teacher and the student together.

    Returns:
        The first round of targets, the schedule, and the budget that is left for the student.
    """
    # From here on, a cost is counted in the teacher's views, and is that of one rank.
    teacher_flops = stream.passes_per_view * forward_flops(source, stream.teacher.size)
    forward_cost = forward_flops(student, student.size) / teacher_flops
    max_cost = math.inf
    if limits.passes is not None:
        max_cost = (1 - _VALIDATION_SHARE) * limits.passes * forward_flops(source, source.size) / teacher_flops
    shares = _BudgetShares(
        num_images=max(distributed.all_gather(len(stream.split))),
        sample_cost=_EXPECTED_STEP_COST * forward_cost,
        max_samples=math.inf if steps is None else steps * batch_size,
    )

    def affordable_cost(num_views: int, seconds: float) -> float:
        """Return the cost that the limits allow, if the teacher takes so long for so many views."""
        if limits.deadline is None:
            return max_cost
        return min(max_cost, num_views * (limits.deadline - start_time) / max(seconds, 1e-6))

    def views_wanted(num_done: int, views_in_memory: int) -> int:
        cost = affordable_cost(num_done, time.monotonic() - start_time)
        return shares.views_per_round(cost, min(views_in_memory, _VIEWS_PER_ROUND))

    if limits.deadline is None:
        most_views = shares.views_per_round(max_cost, _VIEWS_PER_ROUND)
    else:
        most_views = math.ceil(min(shares.views(max_cost), _VIEWS_PER_ROUND))
    start_time = time.monotonic()
    targets, num_views = stream.compute(0, most_views, views_wanted)
    round_seconds = max(distributed.all_gather(time.monotonic() - start_time))
    if not all(distributed.all_gather(targets is not None)) or targets is None:
        raise stream.split.nothing_readable_error()
    views_per_rank = distributed.all_gather(num_views)
    num_views = max(views_per_rank)

    cost = min(distributed.all_gather(affordable_cost(num_views, round_seconds)))
    num_rounds = max(round(shares.views(cost) / num_views), 1)
    total_views = num_rounds * num_views
    expected_samples = max(min((cost - total_views) / shares.sample_cost, shares.max_samples), 1)
    num_samples = math.ceil(distributed.world_size() * expected_samples)
    diversity = effective_share(balancing_weights(targets.classes, student.spec))
    num_images = sum(distributed.all_gather(diversity * min(total_views, len(stream.split))))
    trainable = choose_trainable(num_images, num_samples)

    if limits.passes is not None:
        affordable_samples = max(max_cost - total_views, 0) * teacher_flops / training_flops(student, trainable)
        steps = int(min(affordable_samples, shares.max_samples) / batch_size)
    seconds = None
    expected_steps: float = steps or 1
    round_time_share = 0.0
    if limits.deadline is not None:
        seconds = min(distributed.all_gather(limits.deadline - time.monotonic()))
        expected_steps = min(expected_samples / batch_size, steps or math.inf)
        round_time_share = round_seconds / max(seconds, 1e-6)

    spent = total_views + expected_samples * shares.sample_cost
    num_validations = int(_VALIDATION_SHARE * spent / (num_val_images * forward_cost))
    num_validations = min(max(num_validations, 1), _MAX_VALIDATIONS)
    schedule = DistillationSchedule(
        batch_size,
        views_per_rank,
        steps_per_round=math.ceil(expected_steps / num_rounds) if num_rounds > 1 else None,
        steps_per_epoch=math.ceil(expected_steps / num_validations),
        num_samples=num_samples,
        trainable=trainable,
        cropped=expected_samples >= _MIN_REPEATS_FOR_CROPS * diversity * total_views,
        num_rounds=num_rounds,
        round_time_share=round_time_share,
        crowded_share=max(distributed.all_gather(crowded_share(targets.classes, student.spec))),
    )
    return targets, schedule, Budget(steps, seconds)


@dataclass(frozen=True)
class _BudgetShares:
    """The rule for how many views the teacher computes. Costs are in such views, and may be infinite.

    Attributes:
        num_images: The training images of one rank.
        sample_cost: What training on a view once costs.
        max_samples: What the limit on steps allows.
    """

    num_images: int
    sample_cost: float
    max_samples: float

    def views(self, cost: float) -> float:
        """Return the views of a whole job: new images for as long as there are any, and then fewer crops of them."""
        # A few steps cost little, and are better spent on different images than on repeats.
        fewest = min(self.max_samples, _MIN_IMAGES_READ, cost / (1 + self.sample_cost))
        images = min(max(self._affordable_views(cost, _TEACHER_SHARE_FOR_IMAGES), fewest), self.num_images)
        return max(images, self._affordable_views(cost, _TEACHER_SHARE_FOR_VIEWS), 1)

    def views_per_round(self, cost: float, max_views: int) -> int:
        """Return the size of the equal rounds that those views are divided into."""
        views = self.views(cost)
        return math.ceil(views / math.ceil(views / max_views))

    def _affordable_views(self, cost: float, teacher_share: float) -> float:
        repeats = max((1 / teacher_share - 1) / self.sample_cost, 1)
        return min(cost / (1 + repeats * self.sample_cost), self.max_samples / repeats)
