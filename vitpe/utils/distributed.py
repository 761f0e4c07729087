"""What the processes of one vitpe job say to each other. Every function also works in a job of one process.

A process group that somebody else started is no such job: its ranks need not all call vitpe.
"""

from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from vitpe.errors import UserError

Value = TypeVar("Value")


_joined = False


def set_joined(joined: bool) -> None:
    global _joined
    _joined = joined


def torch_rank_and_world_size() -> tuple[int, int]:
    """This process's rank and the number of ranks, whoever started them."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def world_size() -> int:
    return torch_rank_and_world_size()[1] if _joined else 1


def rank() -> int:
    return torch_rank_and_world_size()[0] if _joined else 0


def all_gather(value: Value) -> list[Value]:
    """Every rank's value, in the order of the ranks."""
    values: list[Any] = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value, group=_host_group())
    return values


def all_reduce_max(number: int) -> int:
    """Cheap enough for every step."""
    if world_size() == 1:
        return number
    shared = torch.tensor(number)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group=_host_group())
    return int(shared)


def run_on_rank_zero(work: Callable[[], Value]) -> Value:
    """Only rank 0 does the work. Every rank gets its result, or its UserError."""
    outcome: tuple[Any, UserError | None] = (None, None)
    if rank() == 0:
        try:
            outcome = (work(), None)
        except UserError as error:
            outcome = (None, error)
    result, failure = all_gather(outcome)[0]
    if failure is not None:
        failure.on_every_rank = True
        raise failure
    return result


def rank_zero_first(work: Callable[[], Value]) -> Value:
    """Every rank does the work, but rank 0 first, so that it alone downloads."""
    results: list[Value] = []
    run_on_rank_zero(lambda: results.append(work()))
    return results[0] if results else work()


@cache
def _host_group() -> Any:
    # On the host, so that nothing here waits for a GPU. The others may wait through a long download.
    return dist.new_group(backend="gloo", timeout=timedelta(hours=12))
