"""Collective operations among the processes of one vitpe job. Every function also works in a single process.

A process group that somebody else started does not count as a job, because its ranks need not all call vitpe.

torch is imported only by the functions that need it, since `--help` and `--print_config` import this module.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from vitpe.errors import UserError

T = TypeVar("T")

# The other ranks may have to wait while rank 0 makes a long download.
_TIMEOUT = timedelta(hours=12)

_joined = False


def set_joined(joined: bool) -> None:
    """Record whether torch's process group is a job that vitpe launched, in which every rank calls these functions."""
    global _joined
    _joined = joined


def world_size() -> int:
    """Return the number of processes in this vitpe job."""
    if not _joined:
        return 1
    return torch_rank_and_world_size()[1]


def rank() -> int:
    """Return this process's rank in this vitpe job."""
    if not _joined:
        return 0
    return torch_rank_and_world_size()[0]


def torch_rank_and_world_size() -> tuple[int, int]:
    """Return the rank and world size in torch's process group, whoever started it, or `(0, 1)` if there is none."""
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def all_gather(value: T) -> list[T]:
    """Gather a picklable value from every rank, in the order of the ranks."""
    if world_size() == 1:
        return [value]
    import torch.distributed as dist

    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_cpu_group())
    return values


def all_reduce_max(number: int) -> int:
    """Return the largest of the ranks' numbers. This is cheap enough to call at every step."""
    if world_size() == 1:
        return number
    import torch
    import torch.distributed as dist

    tensor = torch.tensor(number)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_cpu_group())
    return int(tensor)


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call a function on rank 0 alone, and return its result, or raise its UserError, on every rank."""
    result: Any = None
    failure = None
    if rank() == 0:
        try:
            result = function()
        except UserError as error:
            failure = error
    result, failure = all_gather((result, failure))[0]
    if failure is not None:
        failure.on_every_rank = True
        raise failure
    return result


def rank_zero_first(function: Callable[[], T]) -> T:
    """Call a function on rank 0 and then on the other ranks, so that rank 0 alone downloads what it needs."""
    # The result is kept here and not returned, since `run_on_rank_zero` would pickle it and send it to every rank.
    results: list[T] = []
    run_on_rank_zero(lambda: results.append(function()))
    return results[0] if results else function()


@cache
def _cpu_group() -> Any:
    """Return a process group that communicates on the CPU, so that nothing here waits for a GPU."""
    import torch.distributed as dist

    return dist.new_group(backend="gloo", timeout=_TIMEOUT)
