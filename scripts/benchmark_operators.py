"""How many operators a training step dispatches, and how many of them a compiled run leaves outside its graphs.

On a GPU the host pays some microseconds for each, whatever its size. Views cost no kernel, and are not counted.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode

from vitpe.config.schema import RunConfig
from vitpe.data.augment import apply_augmentation
from vitpe.data.train_batches import TrainBatches
from vitpe.training.classifier import Classifier
from vitpe.training.monitor import TrainingMonitor
from vitpe.training.train import run_training

PARTS = ("augmentation", "model and loss", "clipping and optimiser", "loading and the loop")
# Of a run of twenty. It writes no log and records no table.
_COUNTED_STEP = 3


class _Counted(Exception):
    pass


class Operators(TorchDispatchMode):
    """`counts` is by part of the step, and by whether a compiled run has the operator in a graph."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[tuple[str, bool]] = Counter()
        self.part, self.in_graph = PARTS[-1], False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "aten" and not operator.is_view and "_unsafe_view" not in operator.name():
            self.counts[self.part, self.in_graph] += 1
        return operator(*args, **kwargs or {})

    def labelled(self, function: Callable[..., Any], part: str, in_graph: bool = False) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            outer, self.part, self.in_graph = (self.part, self.in_graph), part, in_graph
            try:
                return function(*args, **kwargs)
            finally:
                self.part, self.in_graph = outer

        return run


def count_operators(config: RunConfig) -> Counter[tuple[str, bool]]:
    """For one step of `vitpe train`, which runs uncompiled with labels where the compiled functions would be."""
    mode, ended = Operators(), TrainingMonitor.on_train_batch_end
    augmentation, model, optimiser, _ = PARTS

    def label(module: Any, *_: Any) -> bool:
        module.batch_loss = mode.labelled(module.batch_loss, model, True)
        module.orthogonalise_all = mode.labelled(module.orthogonalise_all, optimiser, True)
        module.backward = mode.labelled(module.backward, model, True)
        return False

    def end_step(monitor: TrainingMonitor, trainer: Any, *rest: Any) -> None:
        ended(monitor, trainer, *rest)
        if trainer.global_step == _COUNTED_STEP:
            raise _Counted(mode.counts.copy())
        mode.counts.clear()

    trainer = replace(config.trainer, max_epochs=-1, max_steps=20, accumulate_grad_batches=1, log_every_n_steps=20)
    with (
        tempfile.TemporaryDirectory() as folder,
        patch("vitpe.training.trainer.compile_run", label),
        patch("vitpe.data.loading.train_batches.apply_draws", mode.labelled(apply_augmentation, augmentation, True)),
        patch.object(TrainingMonitor, "on_train_batch_end", end_step),
        patch.object(TrainBatches, "finish", mode.labelled(TrainBatches.finish, augmentation)),
        patch.object(Classifier, "training_step", mode.labelled(Classifier.training_step, model)),
        patch.object(Classifier, "optimizer_step", mode.labelled(Classifier.optimizer_step, optimiser)),
        mode,
    ):
        try:
            run_training(replace(config, out=folder, trainer=trainer))
        except _Counted as counted:
            return counted.args[0]
    raise AssertionError("The run ended before the step that is counted.")


def report_operators(config: RunConfig) -> None:
    counts = count_operators(config)
    rows = {part: (counts[part, False] + counts[part, True], counts[part, False]) for part in PARTS}
    rows["all"] = (counts.total(), sum(outside for _, outside in rows.values()))
    print("\n| Part of a step | Operators, eager | Outside the graphs, compiled |\n|---|---|---|")
    for part, (eager, outside) in rows.items():
        print(f"| {part} | {eager:,} | {outside:,} |")
