"""Worker processes that decode images: torch's DataLoader, for datasets whose items are whole batches."""

import errno
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from vitpe.errors import RetryableError, first_line
from vitpe.utils import host

T = TypeVar("T")

MAX_WORKERS = 16
# Forked workers share this process's decoded images. From Python 3.14, fork is no longer Linux's default.
WORKERS_ARE_FORKED = sys.platform == "linux"
_MIN_BATCHES_PER_WORKER = 4
# Starting a worker takes about as long as decoding this many small images.
_MIN_IMAGES_PER_WORKER = 2_048
_CHUNK_SIZE = 128


def load_batches(dataset: Any, keys: Iterable[Any], workers: int, device: torch.device) -> Iterator[Any]:
    """Start the workers, and return an iterator of `dataset[key]` for each key. The workers end with the iterator.

    They are never `persistent_workers`, each of which leaks two file descriptors when memory is pinned.

    Args:
        dataset: Returns a whole batch, as a tuple or a list, for each key.
        keys: What to look up in `dataset`, in order.
        workers: The number of processes. With 0, the batches are made in this one.
        device: Where the batches will be used. For a GPU, their memory is pinned.
    """
    loader: DataLoader[Any] = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_move_to_shared_memory if workers else _identity,
        num_workers=workers,
        multiprocessing_context="fork" if workers and WORKERS_ARE_FORKED else None,
        pin_memory=device.type == "cuda",
        # A loader that is given no generator draws from the global one, and so shifts dropout's draws.
        generator=torch.Generator(),
        sampler=keys,
        worker_init_fn=_shield_from_signals,
    )
    try:
        return map(_raise_if_error, iter(loader))
    except OSError as error:
        # The locks of the workers' queues are files in /dev/shm too.
        if error.errno in (errno.ENOSPC, errno.EFBIG):
            raise _shared_memory_error(error) from error
        raise


def default_workers(device: torch.device, num_batches: int) -> int:
    """Return how many workers feed a model: none on a CPU, whose cores the model needs, and else all cores but one."""
    if device.type == "cpu":
        return 0
    return min(host.cores() - 1, MAX_WORKERS, num_batches // _MIN_BATCHES_PER_WORKER)


def map_chunks(function: Callable[[range], T], num_images: int, workers: int | None = None) -> Iterator[T]:
    """Make one pass over some images in worker processes, and return an iterator of the results for each chunk.

    The workers are forked by this call, so make it before a progress bar starts its thread.

    Args:
        function: Takes the indices of a chunk of images, and returns a tuple or a list. It must pickle.
        num_images: The indices run from 0 up to this.
        workers: The number of processes. By default one for each core, since nothing else is running, if there are
            enough images for that to pay.
    """
    if workers is None:
        workers = min(host.cores(), MAX_WORKERS, num_images // _MIN_IMAGES_PER_WORKER)
        if workers == 1:
            workers = 0
    chunks = chunk_indices(num_images, _CHUNK_SIZE)
    return load_batches(_FunctionDataset(function), chunks, workers, torch.device("cpu"))


def chunk_indices(count: int, chunk_size: int) -> list[range]:
    """Cut `range(count)` into consecutive ranges of at most `chunk_size`."""
    return [range(start, min(start + chunk_size, count)) for start in range(0, count, chunk_size)]


@dataclass
class _FunctionDataset:
    """A dataset whose item for a key is `function(key)`."""

    function: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        return self.function(key)


def _identity(batch: Any) -> Any:
    return batch


def _move_to_shared_memory(batch: Any) -> Any:
    """Move the tensors of a worker's batch into shared memory, and return the batch, or else the error.

    Left to the queue, this would fail in a thread that drops the batch, and the job would wait for it for ever.
    """
    try:
        for field in batch:
            values = field if isinstance(field, list) else [field]
            for value in values:
                if isinstance(value, Tensor):
                    value.share_memory_()
    except RuntimeError as error:
        return _shared_memory_error(error)
    return batch


def _raise_if_error(batch: Any) -> Any:
    if isinstance(batch, RetryableError):
        raise batch
    return batch


def _shared_memory_error(cause: Exception) -> RetryableError:
    return RetryableError(
        f"The workers that decode images have run out of shared memory (/dev/shm): {first_line(cause)}. "
        "In Docker, start the container with --shm-size 8g or --ipc host. Or lower data.workers: 0 needs none."
    )


def _shield_from_signals(worker_id: int) -> None:
    """Make a worker ignore Ctrl-C, and SIGTERM from any process but its parent.

    Ctrl-C and a scheduler's SIGTERM reach every process, and the run needs its workers until it has saved.
    """
    if hasattr(os, "setpgrp"):
        os.setpgrp()
    else:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_on_sigterm_from_parent, daemon=True).start()


def _exit_on_sigterm_from_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent.pid:
        continue
    os._exit(0)
