"""This process's share of the host's CPU cores and memory, within the limits of a container or a SLURM job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from vitpe.utils import distributed

MB = 2**20
GB = 2**30
# Memory is short once more than this fraction of it is in use.
_MAX_MEMORY_FRACTION = 0.8
_PROC_CGROUP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def cores() -> int:
    """Return the number of CPU cores that this process can use without competing with the job's other processes."""
    usable_cores = min([_count_affinity_cores(), *_cgroup_cpu_quotas()])
    if not _is_slurm_task():
        return max(usable_cores // local_world_size(), 1)
    # srun usually binds each task to its own CPUs, so the affinity has been divided already.
    if "SLURM_CPUS_PER_TASK" in os.environ:
        return min(usable_cores, int(os.environ["SLURM_CPUS_PER_TASK"]))
    node_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", os.cpu_count() or 1))
    return min(usable_cores, max(node_cores // local_world_size(), 1))


def memory() -> int:
    """Return this process's share of the host's memory in bytes, whether it is in use or not."""
    limits = [psutil.virtual_memory().total, *_cgroup_memory_limits().values()]
    slurm_limit = _slurm_memory_limit()
    if slurm_limit:
        limits.append(slurm_limit)
    return min(limits) // local_world_size()


def is_short_of_memory() -> bool:
    """Return whether all programs together have used most of the host's memory, or of a container's."""
    host_memory = psutil.virtual_memory()
    if host_memory.total - host_memory.available > _MAX_MEMORY_FRACTION * host_memory.total:
        return True
    limits = _cgroup_memory_limits()
    return any(_cgroup_memory_used(cgroup) > _MAX_MEMORY_FRACTION * limit for cgroup, limit in limits.items())


def local_rank() -> int:
    """Return this process's rank among the job's processes on this host, even before the process group starts."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    if _is_slurm_task():
        return int(os.environ.get("SLURM_LOCALID", 0))
    return 0


def local_world_size() -> int:
    """Return the number of the job's processes on this host."""
    _, world_size = distributed.torch_rank_and_world_size()
    if world_size == 1:
        return 1
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    if _is_slurm_task():
        return math.ceil(world_size / int(os.environ.get("SLURM_NNODES", 1)))
    return min(world_size, torch.cuda.device_count() or world_size)


def _count_affinity_cores() -> int:
    """Return the number of cores that the operating system lets this process run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _is_slurm_task() -> bool:
    """Return whether srun started the job's processes itself, and not through torchrun."""
    return int(os.environ.get("SLURM_NTASKS", 1)) > 1 and "LOCAL_WORLD_SIZE" not in os.environ


def _slurm_memory_limit() -> int:
    """Return the SLURM job's bytes on this node, or 0 if it has no limit. Not every cluster enforces it by a cgroup."""
    megabytes_per_node = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    if megabytes_per_node:
        return megabytes_per_node * MB
    megabytes_per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    return megabytes_per_cpu * int(os.environ.get("SLURM_CPUS_ON_NODE", 0)) * MB


def _cgroup_folders() -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors. A container sees only some of them."""
    if not _PROC_CGROUP_FILE.exists():
        return
    for line in _PROC_CGROUP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # cgroup v2 names no controller.
        if controllers in ("", "memory"):
            cgroup = Path(path.lstrip("/"))
            for folder in (cgroup, *cgroup.parents):
                yield _CGROUP_ROOT / controllers / folder


def _cgroup_cpu_quotas() -> Iterator[int]:
    """Yield each cgroup's limit in cores, as `docker run --cpus` sets it."""
    for cgroup in _cgroup_folders():
        # A cgroup without a limit has no such file, or has "max" for its quota.
        with suppress(OSError, ValueError):
            quota, period = (cgroup / "cpu.max").read_text().split()
            yield math.ceil(int(quota) / int(period))


def _cgroup_memory_limits() -> dict[Path, int]:
    """Return the limit in bytes of each cgroup that has one, in cgroup v2 or v1."""
    limits = {}
    for cgroup in _cgroup_folders():
        for file_name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits[cgroup] = int((cgroup / file_name).read_text())
    return limits


def _cgroup_memory_used(cgroup: Path) -> int:
    """Return the bytes that a cgroup uses, without the cached files that the kernel can drop."""
    try:
        lines = (cgroup / "memory.stat").read_text().splitlines()
    except OSError:
        return 0
    stats = dict(line.split() for line in lines)
    is_v1 = "total_rss" in stats
    keys = ("total_rss", "total_shmem") if is_v1 else ("anon", "shmem")
    return sum(int(stats.get(key, 0)) for key in keys)
