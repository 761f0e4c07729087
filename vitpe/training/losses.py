"""The training losses since the last row of the log."""

import math

import numpy as np
import torch
from torch import Tensor

from vitpe.errors import UserError
from vitpe.utils import distributed


class Losses:
    """They stay on the device until they are asked for, so that a step never waits for them."""

    def __init__(self, accumulation: int) -> None:
        self.accumulation = accumulation
        self.by_step: list[float] = []
        self._waiting: list[Tensor] = []

    def add(self, loss: Tensor) -> None:
        """`loss` is one batch's, which Lightning has divided by the accumulation."""
        self._waiting.append(loss)

    def settle(self, step: int) -> list[float]:
        """Each step's loss over all ranks, up to `step`. Every rank must call this together."""
        if self._waiting:
            own = torch.stack(self._waiting).view(-1, self.accumulation).sum(1).tolist()
            self.by_step += np.mean(distributed.all_gather(own), axis=0).tolist()
            self._waiting = []
        for number, loss in enumerate(self.by_step, start=step - len(self.by_step) + 1):
            if not math.isfinite(loss):
                raise not_finite("The loss", number)
        return self.by_step


class Diverged(UserError):
    """Training left the finite numbers."""


def not_finite(what: str, step: int) -> UserError:
    cause = (
        "Before any update, that means damaged weights or an overflow in fp16: try trainer.precision 32-true."
        if step == 1
        else "The rate is probably too high: lower optim.lr or raise optim.warmup. Under fp16, try bf16-mixed."
    )
    error = Diverged(f"{what} stopped being finite at step {step:,}, and no checkpoint was saved since. {cause}")
    error.on_every_rank = True
    return error
