"""torch's DataLoader, for data sets whose items are whole batches."""

import errno
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vitpe.errors import RetryableError, first_line
from vitpe.utils import host

MAX_WORKERS = 16
# Starting a worker takes about as long as decoding this many small images.
_IMAGES_PER_WORKER = 2_048
# Forked workers share this process's decoded images. From Python 3.14, fork is no longer Linux's default.
WORKERS_ARE_FORKED = sys.platform == "linux"


def default_workers(device: torch.device, num_batches: int) -> int:
    """Return no workers on a CPU, whose cores the model needs, and else one for all but one of the cores."""
    if device.type == "cpu":
        return 0
    return min(host.cores() - 1, MAX_WORKERS, num_batches // 4)


def workers_for_one_pass(num_images: int) -> int:
    """Return the workers that decode a split once while nothing else runs: one for each core, if that pays."""
    workers = min(host.cores(), MAX_WORKERS, num_images // _IMAGES_PER_WORKER)
    return workers if workers > 1 else 0


def load_batches(dataset: Any, keys: Iterable[Any], workers: int, device: torch.device) -> Iterator[Any]:
    """Start the workers, and return an iterator of `dataset[key]` for each key. The workers end with the iterator.

    They are never `persistent_workers`, each of which leaks two file descriptors when memory is pinned.
    """
    loader: DataLoader[Any] = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_share if workers else _unchanged,
        num_workers=workers,
        multiprocessing_context="fork" if workers and WORKERS_ARE_FORKED else None,
        pin_memory=device.type == "cuda",
        # A loader without a generator of its own draws from the global one, and so shifts dropout's draws.
        generator=torch.Generator(),
        sampler=keys,
        worker_init_fn=_outlast_signals,
    )
    try:
        return map(_raise_if_error, iter(loader))
    except OSError as error:
        # The locks of the workers' queues are files in /dev/shm too.
        if error.errno in (errno.ENOSPC, errno.EFBIG):
            raise _shared_memory_error(error) from error
        raise


def _share(batch: Any) -> Any:
    """Move a worker's batch into shared memory, or return the error.

    Left to the queue, this would fail in a thread that drops the batch, and the job would wait for it for ever.
    """
    try:
        for field in batch:
            for value in field if isinstance(field, list) else [field]:
                if isinstance(value, Tensor):
                    value.share_memory_()
    except RuntimeError as error:
        return _shared_memory_error(error)
    return batch


def _shared_memory_error(cause: Exception) -> RetryableError:
    return RetryableError(
        f"The workers that decode images have run out of shared memory (/dev/shm): {first_line(cause)}. "
        "In Docker, start the container with --shm-size 8g or --ipc host. Or lower data.workers: 0 needs none."
    )


def _raise_if_error(batch: Any) -> Any:
    if isinstance(batch, RetryableError):
        raise batch
    return batch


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
