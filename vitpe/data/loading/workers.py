"""torch's DataLoader, for data sets whose items are whole batches."""

import multiprocessing
import os
import signal
import threading
from typing import Any

import torch
from torch.utils.data import DataLoader

from vitpe import ranks

_MOST_WORKERS = 16


def cores() -> int:
    """This process's share of the machine's cores."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable // min(ranks.count(), max(torch.cuda.device_count(), 1)), _MOST_WORKERS + 1)


def batch_loader(batches: Any, workers: int | None, device: torch.device, count: int, sampler: Any) -> DataLoader[Any]:
    """For about `count` batches. With `workers` unset: none on a CPU, whose cores the model needs, else most cores."""
    if workers is None:
        workers = 0 if device.type == "cpu" else max(min(cores() - 1, count // 4), 0)
    return DataLoader(
        batches,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
        # A loader without a generator of its own draws from the global one, and so shifts dropout's draws.
        generator=torch.Generator(),
        sampler=sampler,
        worker_init_fn=_outlast_signals,
    )


def _outlast_signals(worker: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process, and the run needs its workers until it has saved."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_end_when_the_parent_asks, daemon=True).start()


def _end_when_the_parent_asks() -> None:
    parent: Any = multiprocessing.parent_process()
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        continue
    os._exit(0)


def _unchanged(batch: Any) -> Any:
    return batch
