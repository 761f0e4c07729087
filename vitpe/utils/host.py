"""This process's share of the host's cores and memory, within the limits of a container or a SLURM job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from vitpe.utils import distributed

GB = 2**30
_MAX_MEMORY_SHARE = 0.8
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def is_slurm_task() -> bool:
    """Return whether srun started the job's processes itself, and not through torchrun."""
    return int(os.environ.get("SLURM_NTASKS", 1)) > 1 and "LOCAL_WORLD_SIZE" not in os.environ


def local_rank() -> int:
    """Return this process's number among those of the job on this host, also before they have met."""
    if "LOCAL_RANK" not in os.environ and is_slurm_task():
        return int(os.environ.get("SLURM_LOCALID", 0))
    return int(os.environ.get("LOCAL_RANK", 0))


def local_world_size() -> int:
    """Return how many of the job's processes share this host."""
    world_size = distributed.torch_rank_and_world_size()[1]
    if world_size == 1:
        return 1
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    if is_slurm_task():
        return math.ceil(world_size / int(os.environ.get("SLURM_NNODES", 1)))
    return min(world_size, torch.cuda.device_count() or world_size)


def cores() -> int:
    """Return how many cores are this process's own."""
    bound = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    usable = min([bound, *_cpu_quotas()])
    if not is_slurm_task():
        return max(usable // local_world_size(), 1)
    # srun usually binds each task to its own CPUs, so the affinity has been divided already.
    if "SLURM_CPUS_PER_TASK" in os.environ:
        return min(usable, int(os.environ["SLURM_CPUS_PER_TASK"]))
    on_node = int(os.environ.get("SLURM_CPUS_ON_NODE", os.cpu_count() or 1))
    return min(usable, max(on_node // local_world_size(), 1))


def memory() -> int:
    """Return how many bytes of memory are this process's own, used or not."""
    limits = [psutil.virtual_memory().total, *_memory_limits().values(), *_slurm_limits()]
    return min(limits) // local_world_size()


def is_short_of_memory() -> bool:
    """Return whether all programs together have used most of the host's memory, or of a container's."""
    state = psutil.virtual_memory()
    if state.total - state.available > _MAX_MEMORY_SHARE * state.total:
        return True
    return any(_memory_used(group) > _MAX_MEMORY_SHARE * limit for group, limit in _memory_limits().items())


def _cgroups() -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it. A container sees only some."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        # cgroup v2 names no controller.
        if controllers in ("", "memory"):
            group = Path(path.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / folder for folder in (group, *group.parents))


def _cpu_quotas() -> Iterator[int]:
    """Yield each control group's limit in cores, as `docker run --cpus` sets it."""
    for group in _cgroups():
        with suppress(OSError, ValueError):  # A group without a limit says "max".
            quota, period = map(int, (group / "cpu.max").read_text().split())
            yield math.ceil(quota / period)


def _memory_limits() -> dict[Path, int]:
    """Return the limit in bytes of each control group that has one, in cgroup v2 or v1."""
    limits = {}
    for group in _cgroups():
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits[group] = int((group / name).read_text())
    return limits


def _memory_used(group: Path) -> int:
    """Return the bytes that a control group uses, without the cached files that the kernel can drop."""
    with suppress(OSError):
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        names = ("total_rss", "total_shmem") if "total_rss" in counts else ("anon", "shmem")
        return sum(int(counts.get(name, 0)) for name in names)
    return 0


def _slurm_limits() -> Iterator[int]:
    """Yield the job's memory on this node, which not every cluster enforces by a control group."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or per_cpu * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    if megabytes:
        yield megabytes * 2**20
