"""How much training there is to be, and the callback that spends it."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import Logger

from vitpe.config.schema import TrainerConfig
from vitpe.training.progress import Progress
from vitpe.utils import distributed

logger = logging.getLogger(__name__)

_PARTS = 10**6


@dataclass(frozen=True)
class Budget:
    """Training ends after `steps` or `seconds`, whichever is first."""

    steps: int | None
    seconds: float | None


class SpendBudget(Progress):
    """Tells the module how much is spent. The ranks share one clock, so that they have one rate."""

    def __init__(self, config: TrainerConfig, loggers: list[Logger], budget: Budget) -> None:
        super().__init__(config, loggers, total=100)
        self.budget, self.seconds, self.done = budget, 0.0, 0.0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"seconds": self.seconds, "done": self.done}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.seconds, self.done = state_dict["seconds"], state_dict["done"]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._began = time.monotonic() - self.seconds
        pl_module.done = self.done or 0.5 / (self.budget.steps or _PARTS)

    def completed(self) -> float:
        return min(100 * self.done, 100)

    def is_ending(self) -> bool:
        """Counted to the middle of the next step, which at a large size can take a minute."""
        self.seconds = time.monotonic() - self._began
        self.done = (self.step + 0.5) / self.budget.steps if self.budget.steps else 0.0
        if self.budget.seconds is not None:
            by_the_clock = self.seconds * (self.step + 0.5) / self.step / self.budget.seconds
            self.done = max(self.done, distributed.all_reduce_max(int(_PARTS * min(by_the_clock, 1))) / _PARTS)
        return self.done >= 1

    def after_step(self, module: Any) -> None:
        module.done = self.done

    def after_validation(self, trainer: Trainer, scores: dict[str, float]) -> None:
        logger.info(
            f"Step {self.step:,}, {self.completed():.0f}% done: loss {self.latest['train_loss']:.3f}, agreement "
            f"{scores['val_agreement']:.1f}%, {self.latest['images_per_second']:,.0f} images/s"
        )
