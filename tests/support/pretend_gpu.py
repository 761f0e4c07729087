"""Finding on a CPU what would slow or break a step on a GPU. torch's meta device stands in for the GPU.

Like a GPU, the meta device is not the host. So whatever would mix the two, or make the host wait, shows in the
operators that run.
"""

import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vitpe
from vitpe.training.monitor import TrainingMonitor
from vitpe.utils.hardware import Hardware

META = torch.device("meta")

# The kinds of fault.
WAITS = "waits"
MIXES_DEVICES = "mixes devices"

aten = torch.ops.aten
# After these, the host has to learn the values, or the shape of the result.
_SYNCHRONIZING_OPERATORS = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}
_INDEXING_OPERATORS = {aten.index, aten.index_put, aten.index_put_}
_PACKAGE = Path(vitpe.__file__).parent


class MetaHardware(Hardware):
    """Hardware for the meta device, which has no autocast."""

    def autocast(self):
        return nullcontext()


class Fault(NamedTuple):
    """An operation that a GPU would be slowed or stopped by. `location` is the innermost line of vitpe that ran it."""

    step: int
    kind: str
    location: str


class Watch(TorchDispatchMode):
    """Records the faults of the code that runs within it. Whatever the host reads from the device comes back as ones.

    Attributes:
        step: The training step that faults are put down to.
        faults: A `Fault` for each.
        operators: How many operators ran on the device.
    """

    def __init__(self):
        super().__init__()
        self.step = 0
        self.faults = []
        self.operators = 0
        self._constructor_watch = _ConstructorWatch(self)

    def __enter__(self):
        self._constructor_watch.__enter__()
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._constructor_watch.__exit__(*exception)

    def record(self, kind):
        """Record a fault at the line that is running."""
        location = ""
        for frame in traceback.extract_stack():
            if Path(frame.filename).is_relative_to(_PACKAGE):
                location = f"{frame.filename}:{frame.lineno}"
        self.faults.append(Fault(self.step, kind, location))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        packet = operator.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_on_device = any(tensor.is_meta for tensor in tensors)
        if is_on_device:
            self.operators += 1

        if packet is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            if is_on_device:
                self.record(WAITS)
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
            if not kwargs.get("non_blocking"):
                self.record(WAITS)
        elif packet is aten.copy_:
            target, source = args[:2]
            is_non_blocking = args[2:] == (True,)
            if target.device != source.device and source.ndim > 0 and not is_non_blocking:
                self.record(WAITS)
        elif is_on_device:
            if packet in _SYNCHRONIZING_OPERATORS:
                self.record(WAITS)
                return operator(torch.ones(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
            if packet in _INDEXING_OPERATORS and any(tensor.dtype == torch.bool for tensor in tensors[1:]):
                self.record(WAITS)
            elif any(tensor.is_cpu and tensor.ndim > 0 for tensor in tensors):
                self.record(MIXES_DEVICES)
        return operator(*args, **kwargs)


class _ConstructorWatch(TorchFunctionMode):
    """Records `torch.tensor(numbers, device=gpu)`, a blocking copy that no operator shows."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor):
            is_copy = result is not args[0]
        else:
            is_copy = function is torch.Tensor.new_tensor
        if is_copy and result.is_meta:
            self.watch.record(WAITS)
        return result


def watch_training(run, num_steps):
    """Watch the first steps of a training run on the meta device.

    Steps count from 1. What comes before the first counts as step 0, and so does what follows the last.

    Args:
        run: Starts the run.
        num_steps: The step after which to end it.

    Returns:
        The `Watch`, and the set of steps that logged.
    """
    watch = Watch()
    logging_steps = set()
    fit = Trainer.fit

    def watched_fit(trainer, *args, **kwargs):
        trainer.callbacks.append(_StepCounter(watch, num_steps))
        with watch:
            fit(trainer, *args, **kwargs)

    def skip_logging(*args):
        logging_steps.add(watch.step)

    strategy = SingleDeviceStrategy(META, _MetaAccelerator())
    device_arguments = {"strategy": strategy, "accelerator": "auto", "precision": "32-true"}
    with pytest.MonkeyPatch.context() as patch, suppress(_LastStepDone):
        patch.setattr(Trainer, "fit", watched_fit)
        patch.setattr("vitpe.training.trainer._device_arguments", lambda hardware: device_arguments)
        # Neither can be computed without values.
        patch.setattr("vitpe.training.monitor.table_map", skip_logging)
        patch.setattr(TrainingMonitor, "_log_training", skip_logging)
        run()
    return watch, logging_steps


class _MetaAccelerator(CPUAccelerator):
    """Lets Lightning take the meta device."""

    def setup_device(self, device):
        pass


class _LastStepDone(Exception):
    """Ends a watched run before its validation, which needs values."""


class _StepCounter(Callback):
    """Keeps a `Watch` at the step that is running, including the making of its batch."""

    def __init__(self, watch, num_steps):
        self.watch = watch
        self.num_steps = num_steps

    def on_train_epoch_start(self, trainer, pl_module):
        self.watch.step = trainer.global_step + 1

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step == self.num_steps:
            self.watch.step = 0
            raise _LastStepDone
        self.watch.step = trainer.global_step + 1
