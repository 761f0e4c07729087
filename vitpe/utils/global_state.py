"""Leaving the process as a job found it. torch and Lightning keep many of their settings in global state."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from vitpe.utils import distributed
from vitpe.utils.console import quiet_loggers
from vitpe.utils.signals import handle_signals

_CUBLAS_CONFIG = "CUBLAS_WORKSPACE_CONFIG"


@contextmanager
def restore_global_state() -> Iterator[None]:
    """Run a job with gradients on and Lightning quiet, and then restore generators, flags, loggers and handlers."""
    with ExitStack() as stack:
        # Asking for a GPU's generator would start CUDA, so one that nobody has used has no state to keep.
        gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        # A notebook cell may have turned gradients off, and Lightning turns them on.
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_restore_determinism())
        stack.callback(distributed.set_joined, distributed.world_size() > 1)
        # After Ctrl-C, Lightning ignores it for good.
        stack.enter_context(handle_signals(None))
        stack.enter_context(_quiet_lightning())
        yield


@contextmanager
def _restore_determinism() -> Iterator[None]:
    """Restore what the Trainer's `deterministic` and `benchmark` arguments set."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    cublas_config = os.environ.get(_CUBLAS_CONFIG)
    try:
        yield
    finally:
        # Setting it imports the compiler, which takes a second.
        if warn_only or deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        if cublas_config is None:
            os.environ.pop(_CUBLAS_CONFIG, None)
        else:
            os.environ[_CUBLAS_CONFIG] = cublas_config


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Hide Lightning's start-up lines, which repeat ours, and its tips on loaders and loggers that are not used."""
    # Importing Lightning sets its loggers' levels, so a job that imports it later quiets them there.
    names = [name for name in ("lightning.pytorch", "lightning.fabric") if name in sys.modules]
    with quiet_loggers(*names), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        yield
