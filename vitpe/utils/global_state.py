"""Leaving the process as a job found it. torch and Lightning keep many of their settings in global state."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from vitpe.utils import distributed

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def restore_global_state() -> Iterator[None]:
    with ExitStack() as undo:
        # Asking for a GPU's generator would start CUDA, so one that nobody has used has no state to keep.
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        undo.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        # A notebook cell may have turned gradients off, and Lightning turns them on.
        undo.enter_context(torch.enable_grad())
        undo.callback(distributed.set_joined, distributed.world_size() > 1)
        strict, lenient = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.callback(_set_deterministic, strict, lenient)
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        if _CUBLAS in os.environ:
            undo.callback(os.environ.update, {_CUBLAS: os.environ[_CUBLAS]})
        else:
            undo.callback(os.environ.pop, _CUBLAS, None)
        # After Ctrl-C, Lightning ignores it for good.
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(number)) is not None:
                undo.callback(signal.signal, number, handler)

        # Lightning's start-up lines repeat ours, and its tips are for loaders and loggers that are not used here.
        for name in ("lightning.pytorch", "lightning.fabric"):
            lightning_logger = logging.getLogger(name)
            undo.callback(lightning_logger.setLevel, lightning_logger.level)
            lightning_logger.setLevel(max(logging.WARNING, lightning_logger.level))
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"lightning\.")
        yield


def _set_deterministic(strict: bool, lenient: bool) -> None:
    # Setting it imports the compiler, which takes a second.
    if strict != torch.are_deterministic_algorithms_enabled() or lenient:
        torch.use_deterministic_algorithms(strict, warn_only=lenient)
