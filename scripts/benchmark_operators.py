"""Count the operators that a training step dispatches, and those that a compiled run leaves outside its graphs.

On a GPU the host pays some microseconds for each, whatever its size. Views cost no kernel, and are not counted.
`scripts/benchmark.py --operators` prints the counts.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from enum import StrEnum
from typing import Any, NamedTuple
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode

import vitpe
from vitpe.config.schema import RunConfig
from vitpe.data import train_batches
from vitpe.training import classifier
from vitpe.training.monitor import TrainingMonitor

# In a run of these settings, the counted step writes no log and records no table.
COUNTED_STEP = 3
TRAINER_SETTINGS = {
    "max_epochs": -1,
    "max_steps": 20,
    "accumulate_grad_batches": 1,
    "log_every_n_steps": 20,
    "compile": False,
    "cuda_graphs": False,
}


class Part(StrEnum):
    """A part of a training step."""

    AUGMENTATION = "augmentation"
    MODEL = "model and loss"
    OPTIMIZER = "clipping and optimiser"
    LOOP = "loading and the loop"


class Scope(NamedTuple):
    """Where an operator runs: its part of the step, and whether a compiled run has it in a graph."""

    part: Part
    in_graph: bool


# The owner, the name and the scope of each function that begins a scope. The innermost one counts.
SCOPED_FUNCTIONS: list[tuple[object, str, Scope]] = [
    (train_batches.TrainBatches, "finish", Scope(Part.AUGMENTATION, in_graph=False)),
    (train_batches, "apply_augmentation", Scope(Part.AUGMENTATION, in_graph=True)),
    (classifier.Classifier, "training_step", Scope(Part.MODEL, in_graph=False)),
    (classifier.Classifier, "batch_loss", Scope(Part.MODEL, in_graph=True)),
    (classifier.Classifier, "backward", Scope(Part.MODEL, in_graph=True)),
    (classifier.Classifier, "optimizer_step", Scope(Part.OPTIMIZER, in_graph=False)),
    (classifier, "orthogonalize_stacks", Scope(Part.OPTIMIZER, in_graph=True)),
]


def report_operators(config: RunConfig) -> None:
    """Print a table of the operators in each part of a step."""
    counts = count_operators(config)
    print("\n| Part of a step | Operators, eager | Outside the graphs, compiled |")
    print("|---|---|---|")
    total_outside = 0
    for part in Part:
        inside = counts[Scope(part, in_graph=True)]
        outside = counts[Scope(part, in_graph=False)]
        total_outside += outside
        print(f"| {part} | {inside + outside:,} | {outside:,} |")
    print(f"| all | {counts.total():,} | {total_outside:,} |")


def count_operators(config: RunConfig) -> Counter[Scope]:
    """Count the operators of one step of `vitpe.train`, by scope. Nothing is compiled."""
    counter = OperatorCounter()
    on_train_batch_end = TrainingMonitor.on_train_batch_end
    step_counts: Counter[Scope] = Counter()

    def end_step(monitor: TrainingMonitor, trainer: Any, *args: Any) -> None:
        on_train_batch_end(monitor, trainer, *args)
        if trainer.global_step == COUNTED_STEP:
            step_counts.update(counter.counts)
            raise StopTraining
        counter.counts.clear()

    with ExitStack() as patches:
        for owner, name, scope in SCOPED_FUNCTIONS:
            patches.enter_context(patch.object(owner, name, counter.with_scope(getattr(owner, name), scope)))
        patches.enter_context(patch.object(TrainingMonitor, "on_train_batch_end", end_step))
        with counter, suppress(StopTraining):
            vitpe.train(config.to_settings(), {"out": None, "trainer": TRAINER_SETTINGS})
    if not step_counts:
        raise RuntimeError("The run ended before the step that is counted.")
    return step_counts


class StopTraining(Exception):
    """Ends the run once the step is counted."""


class OperatorCounter(TorchDispatchMode):
    """A dispatch mode that counts ATen operators other than views, by the scope that they run in."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[Scope] = Counter()
        self.scope = Scope(Part.LOOP, in_graph=False)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "aten" and not operator.is_view and "_unsafe_view" not in operator.name():
            self.counts[self.scope] += 1
        return operator(*args, **(kwargs or {}))

    def with_scope(self, function: Callable[..., Any], scope: Scope) -> Callable[..., Any]:
        """Wrap a function so that its operators are counted under `scope`."""

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            outer_scope = self.scope
            self.scope = scope
            try:
                return function(*args, **kwargs)
            finally:
                self.scope = outer_scope

        return wrapper
