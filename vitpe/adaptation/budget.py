"""The budget of steps or seconds: sharing it between the teacher and the student, and keeping to it."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.loggers import Logger

from vitpe.adaptation.targets import TargetStream, TeacherTargets
from vitpe.config.schema import TrainerConfig
from vitpe.models.vit import ViT
from vitpe.training.monitor import ProgressMonitor
from vitpe.utils import distributed

logger = logging.getLogger(__name__)

# The teacher's largest share of the budget. Another view of a known image teaches less than a new image does.
_TEACHER_SHARE_FOR_IMAGES = 0.35
_TEACHER_SHARE_FOR_VIEWS = 0.15
_FORWARD_PASSES_PER_STEP = 2.4
# Where no length is asked for, a small model need not take the whole default time.
_DEFAULT_EPOCHS = 100
_MIN_DEFAULT_STEPS = 2_000
_MIN_IMAGES_READ = 512
_MAX_VALIDATIONS = 8
_VALIDATION_SHARE = 0.03
# The ranks agree on the share of the time that has passed as an integer out of this.
_CLOCK_RESOLUTION = 10**6


@dataclass(frozen=True)
class Budget:
    """Training ends after `steps` or `seconds`, whichever comes first."""

    steps: int | None
    seconds: float | None


@dataclass(frozen=True)
class DistillationSchedule:
    """The batches of a job. Targets are computed in rounds, of as many as the memory holds.

    Attributes:
        num_views: The views in one round, for each rank.
        steps_per_round: None if the first round is the only one.
        steps_per_epoch: An epoch is the stretch between two validations.
        cropped: Whether the student gets another crop of a view each time.
    """

    batch_size: int
    num_views: list[int]
    steps_per_round: int | None
    steps_per_epoch: int
    cropped: bool = True

    def epoch_of(self, step: int) -> int:
        """Return the epoch that a step is in."""
        return step // self.steps_per_epoch

    def round_of(self, step: int) -> tuple[int, int]:
        """Return the round that a step is in, and its number within that round."""
        if not self.steps_per_round:
            return 0, step
        return divmod(step, self.steps_per_round)

    def views_seen(self, steps: int) -> int:
        """Return how many views the teacher has computed, over all ranks, after so many steps."""
        last_round, _ = self.round_of(max(steps - 1, 0))
        return (last_round + 1) * sum(self.num_views)


def default_batch_size(student: ViT, device: torch.device) -> int:
    """Return a batch size that gives the device enough tokens. A CPU gains nothing from more than a few hundred."""
    tokens_per_image = student.tokens_at(student.size)
    if device.type == "cpu":
        return min(max(round(512 / tokens_per_image), 2), 16)
    return min(max(round(2**14 / tokens_per_image), 8), 128)


def default_steps(stream: TargetStream, batch_size: int) -> int:
    """Return the most steps of a job that was given neither steps nor minutes."""
    local_steps = math.ceil(_DEFAULT_EPOCHS * len(stream.split) / batch_size)
    return max(_MIN_DEFAULT_STEPS, *distributed.all_gather(local_steps))


def plan_distillation(
    stream: TargetStream,
    *,
    student_cost: float,
    batch_size: int,
    num_val_images: int,
    steps: int | None,
    deadline: float | None,
    cropped: bool,
) -> tuple[TeacherTargets, DistillationSchedule, Budget]:
    """Run the teacher for its share of the budget, and lay out the student's steps from how far it came.

    Args:
        stream: The teacher's views.
        student_cost: The student's FLOPs, as a share of the teacher's.
        batch_size: The student's, on each rank.
        num_val_images: Decides how often the budget allows a validation.
        steps: The limit on steps.
        deadline: The limit on time, on `time.monotonic`'s clock.
        cropped: As in `DistillationSchedule`.

    Returns:
        The first round of targets, the schedule, and the budget that is left for the student.
    """
    num_images = len(stream.split)
    # What training on a view once costs, as a share of computing its target.
    train_cost = _FORWARD_PASSES_PER_STEP * student_cost
    repeats_per_image = max((1 / _TEACHER_SHARE_FOR_IMAGES - 1) / train_cost, 1)
    repeats_per_view = max((1 / _TEACHER_SHARE_FOR_VIEWS - 1) / train_cost, 1)
    max_views = 2**62
    if steps:
        num_samples = steps * batch_size
        whole_images = min(num_images, max(num_samples / repeats_per_image, min(num_samples, _MIN_IMAGES_READ)))
        max_views = math.ceil(max(whole_images, num_samples / repeats_per_view))

    def repeats(num_views: int) -> float:
        """Return how often the student is to see each of so many views."""
        return repeats_per_image if num_views < num_images else repeats_per_view

    def is_late(num_views: int) -> bool:
        """Return whether training on that many views would take up the rest of the time."""
        if deadline is None:
            return False
        return (time.monotonic() - start_time) * (1 + repeats(num_views) * train_cost) > deadline - start_time

    start_time = time.monotonic()
    targets, num_views = stream.compute(0, max_views, is_late if deadline else None)
    end_time = time.monotonic()
    if not all(distributed.all_gather(targets is not None)) or targets is None:
        raise stream.split.nothing_readable_error()
    views_per_rank = distributed.all_gather(num_views)
    is_memory_full = num_views < max_views and not is_late(num_views)

    seconds = None
    expected_steps = steps or math.inf
    if deadline is not None:
        seconds = min(distributed.all_gather(deadline - end_time))
        seconds_per_step = batch_size * train_cost * max(end_time - start_time, 1e-6) / num_views
        expected_steps = min(expected_steps, seconds / seconds_per_step)
    expected_steps = min(distributed.all_gather(expected_steps))
    num_validations = int(_VALIDATION_SHARE * expected_steps * batch_size * _FORWARD_PASSES_PER_STEP / num_val_images)
    num_validations = min(max(num_validations, 1), _MAX_VALIDATIONS)

    steps_per_round = max(distributed.all_gather(math.ceil(num_views * repeats(num_views) / batch_size)))
    needs_rounds = any(distributed.all_gather(is_memory_full))
    schedule = DistillationSchedule(
        batch_size,
        views_per_rank,
        steps_per_round=steps_per_round if needs_rounds else None,
        steps_per_epoch=max(math.ceil(expected_steps / num_validations), 1),
        cropped=cropped,
    )
    return targets, schedule, Budget(steps, seconds)


class BudgetMonitor(ProgressMonitor):
    """Tracks how much of the budget is spent, and stops the fit when all is. The ranks share one clock."""

    def __init__(self, config: TrainerConfig, loggers: list[Logger], budget: Budget) -> None:
        super().__init__(config, loggers, total=100)
        self.budget = budget
        self._seconds = 0.0
        self._share_spent = 0.0

    @property
    def state_key(self) -> str:
        """The name under which checkpoints store this callback's state."""
        return "SpendBudget"

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"seconds": self._seconds, "done": self._share_spent}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._seconds = state_dict["seconds"]
        self._share_spent = state_dict["done"]

    def is_spent_in(self, checkpoint: dict[str, Any]) -> bool:
        """Return whether a checkpoint is that of a fit that has used up its budget."""
        return checkpoint["callbacks"][self.state_key]["done"] >= 1

    def progress(self) -> float:
        """Return the share of the budget that is spent by the middle of the next step."""
        if self._share_spent:
            return self._share_spent
        # The first step of a budget in seconds, whose length is not known yet, takes the clock's smallest unit.
        return 0.5 / (self.budget.steps or _CLOCK_RESOLUTION)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._start_time = time.monotonic() - self._seconds

    def completed(self) -> float:
        return min(100 * self._share_spent, 100)

    def update_progress(self) -> None:
        """Count to the middle of the next step, which at a large size can take a minute."""
        self._seconds = time.monotonic() - self._start_time
        self._share_spent = (self.step + 0.5) / self.budget.steps if self.budget.steps else 0.0
        if self.budget.seconds is not None:
            time_share = min(self._seconds * (self.step + 0.5) / self.step / self.budget.seconds, 1)
            time_share = distributed.all_reduce_max(int(_CLOCK_RESOLUTION * time_share)) / _CLOCK_RESOLUTION
            self._share_spent = max(self._share_spent, time_share)

    def log_validation(self, trainer: Trainer, scores: dict[str, float]) -> None:
        logger.info(
            f"Step {self.step:,}, {self.completed():.0f}% done: loss {self.train_loss:.3f}, agreement "
            f"{scores['val_agreement']:.1f}%, {self.images_per_second:,.0f} images/s"
        )
