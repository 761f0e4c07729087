"""A job's budget of native passes, steps or seconds, and the callback that keeps training to it.

A *native pass* is the operations of one forward pass of the source at its native size.
"""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import Logger

from vitpe.config.schema import TrainerConfig
from vitpe.training.monitor import ProgressMonitor
from vitpe.utils import distributed

logger = logging.getLogger(__name__)

# The ranks agree on the share of the time that has passed as an integer out of this.
_CLOCK_RESOLUTION = 10**6


@dataclass(frozen=True)
class Limits:
    """What a job, or a part of it, may take. Any of these may be None.

    Attributes:
        passes: Native passes, on each rank.
        deadline: When it has to end, on `time.monotonic`'s clock.
    """

    passes: float | None
    deadline: float | None

    def passes_left(self, seconds_per_pass: float) -> float:
        """Return how many native passes fit in both limits, at a pace. With no limit, that is infinite."""
        passes = math.inf if self.passes is None else self.passes
        if self.deadline is None:
            return passes
        return min(passes, (self.deadline - time.monotonic()) / seconds_per_pass)

    def without(self, passes: float, seconds: float = 0.0) -> "Limits":
        """Return what is left after so many passes are spent, and so many seconds are kept back."""
        return Limits(
            passes=None if self.passes is None else self.passes - passes,
            deadline=None if self.deadline is None else self.deadline - seconds,
        )


@dataclass(frozen=True)
class Budget:
    """Training ends after `steps` or `seconds`, whichever comes first."""

    steps: int | None
    seconds: float | None

    @property
    def is_empty(self) -> bool:
        """Whether it allows no step at all."""
        return self.steps == 0 or (self.seconds is not None and self.seconds <= 0)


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
