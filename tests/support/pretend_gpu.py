"""A GPU's faults on a CPU: the meta device stands in for it, under a watch on every operator.

Like a GPU, the meta device is not the host. So whatever would mix the two, or wait for one, shows in the operators.
"""

import traceback
from contextlib import nullcontext, suppress
from pathlib import Path

import torch
from lightning import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vitpe.training import trainer
from vitpe.training.monitor import TrainingMonitor
from vitpe.utils.hardware import Hardware

META = torch.device("meta")
aten = torch.ops.aten
# The host has to learn the values, or the shape of the result.
READ_BY_THE_HOST = {
    *(aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.unique_consecutive, aten.bincount),
}
INDEXING = {aten.index, aten.index_put, aten.index_put_}


class _MetaHardware(Hardware):
    def autocast(self):
        return nullcontext()


HARDWARE = _MetaHardware(META, torch.float32)


class Watch(TorchDispatchMode):
    """`faults` holds (step, what, where). Whatever the host reads from the device comes back as ones."""

    def __init__(self):
        super().__init__()
        self.step, self.faults, self.operators, self._constructors = 0, [], 0, _Constructors(self)

    def __enter__(self):
        self._constructors.__enter__()
        return super().__enter__()

    def __exit__(self, *details):
        super().__exit__(*details)
        self._constructors.__exit__(*details)

    def record(self, what):
        frames = [frame for frame in traceback.extract_stack() if Path(frame.filename).parts[-3:].count("vitpe")]
        self.faults.append((self.step, what, f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_device = any(tensor.is_meta for tensor in tensors)
        self.operators += on_device
        if kind is aten._to_copy and kwargs.get("device", args[0].device) != args[0].device:
            if on_device or not kwargs.get("non_blocking"):
                self.record("waits")
            if on_device:
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        elif kind is aten.copy_:
            if args[0].device != args[1].device and args[1].ndim and args[2:] != (True,):
                self.record("waits")
        elif on_device and kind in READ_BY_THE_HOST:
            self.record("waits")
            return operator(torch.ones(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        elif on_device and kind in INDEXING and any(tensor.dtype == torch.bool for tensor in tensors[1:]):
            self.record("waits")
        elif on_device and any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            self.record("mixes devices")
        return operator(*args, **kwargs)


class _Constructors(TorchFunctionMode):
    """`torch.tensor(numbers, device=gpu)` is a blocking copy that no operator shows."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        copies = function is torch.Tensor.new_tensor or (
            function in (torch.tensor, torch.as_tensor) and result is not args[0]
        )
        if copies and result.is_meta:
            self.watch.record("waits")
        return result


class _Enough(Exception):
    pass


class _MetaAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def watch_training(run, steps, monkeypatch):
    """Call `run`, which starts a training run, for that many steps. Gives the watch, and the steps that logged.

    What comes before the first step counts as step 0, and so does what follows the last.
    """
    watch, logged, fit = Watch(), set(), trainer.Trainer.fit
    strategy = SingleDeviceStrategy(META, _MetaAccelerator())

    def fit_on_the_device(module, data, config, hardware, out, start):
        return trainer.fit(module, data, config, HARDWARE, out)

    monkeypatch.setattr("vitpe.training.run.fit", fit_on_the_device)
    monkeypatch.setattr(
        trainer, "_placement", lambda _: {"strategy": strategy, "accelerator": "auto", "precision": "32-true"}
    )
    # Neither can be computed without values, and each is part of logging.
    monkeypatch.setattr("vitpe.training.monitor.table_statistics", lambda model: {})
    monkeypatch.setattr("vitpe.training.monitor.table_map", lambda model: logged.add(watch.step))
    monkeypatch.setattr(TrainingMonitor, "_log", lambda *_: logged.add(watch.step))

    class Counter(Callback):
        def on_train_epoch_start(self, *_):
            watch.step = 1

        def on_train_batch_end(self, lightning, *_):
            if lightning.global_step == steps:
                watch.step = 0
                raise _Enough
            watch.step = lightning.global_step + 1

    def watched_fit(lightning, *args, **kwargs):
        lightning.callbacks.append(Counter())
        with watch:
            fit(lightning, *args, **kwargs)

    monkeypatch.setattr(trainer.Trainer, "fit", watched_fit)
    with suppress(_Enough):
        run()
    return watch, logged
