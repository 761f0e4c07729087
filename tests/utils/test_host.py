"""A process's share of the cores and the memory."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from vitpe.data.cache import cache_bytes, preload_bytes
from vitpe.data.workers import default_workers
from vitpe.utils import distributed, host
from vitpe.utils.host import GB

SRUN = {"SLURM_NTASKS": 8, "SLURM_CPUS_ON_NODE": 64}


def write_cgroup_files(files):
    for name, content in files.items():
        Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroup", name).write_text(f"{content}\n")


@pytest.fixture
def fake_host(monkeypatch):
    """Return a function that fakes a host of 8 GPUs, and the job that this process is part of."""

    def install(world_size=1, affinity=64, total_gb=128, free_gb=100, cgroups="", **environment):
        for name in list(os.environ):
            if name.startswith(("SLURM_", "LOCAL_")):
                monkeypatch.delenv(name)
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(distributed, "torch_rank_and_world_size", lambda: (0, world_size))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity), raising=False)
        memory = SimpleNamespace(total=total_gb * GB, available=free_gb * GB)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
        Path("proc_cgroup").write_text(cgroups)
        monkeypatch.setattr(host, "_PROC_CGROUP_FILE", Path("proc_cgroup"))
        monkeypatch.setattr(host, "_CGROUP_ROOT", Path("cgroup"))

    return install


@pytest.mark.parametrize(
    ("job", "workers"),
    [
        ({"affinity": 16}, 15),
        ({"world_size": 8}, 7),
        ({"world_size": 16, "LOCAL_WORLD_SIZE": 4}, 15),
        ({"world_size": 8, "affinity": 8, "SLURM_CPUS_PER_TASK": 8, **SRUN}, 7),
        ({"world_size": 8, "affinity": 64, "SLURM_CPUS_PER_TASK": 8, **SRUN}, 7),
        ({"world_size": 8, "affinity": 8, **SRUN}, 7),
        ({"world_size": 8, "affinity": 64, "SLURM_NNODES": 2, **SRUN}, 15),
        ({"world_size": 16, "SLURM_NTASKS": 2, "SLURM_CPUS_PER_TASK": 64, "LOCAL_WORLD_SIZE": 8}, 7),
        ({"world_size": 8, "affinity": 2}, 0),
    ],
)
def test_the_cores_are_divided_once_among_the_processes_of_a_host(job, workers, fake_host):
    fake_host(**job)
    assert default_workers(torch.device("cuda"), num_batches=1000) == workers


@pytest.mark.parametrize(
    ("job", "files", "expected_gb"),
    [
        ({}, {}, 128),
        ({"world_size": 4}, {}, 32),
        ({"cgroups": "0::/job/step"}, {"job/step/memory.max": "max", "job/memory.max": 24 * GB}, 24),
        ({"cgroups": "0::/docker/hidden"}, {"memory.max": 6 * GB}, 6),
        ({"cgroups": "5:cpu:/a\n4:memory:/a"}, {"memory/a/memory.limit_in_bytes": 40 * GB}, 40),
        ({"cgroups": "4:memory:/"}, {"memory/memory.limit_in_bytes": 2**63 - 4096}, 128),
        ({"SLURM_MEM_PER_NODE": 16_384}, {}, 16),
        ({"world_size": 8, "SLURM_MEM_PER_CPU": 1_024, **SRUN}, {}, 8),
    ],
)
def test_the_memory_is_the_smallest_of_the_jobs_limits(job, files, expected_gb, fake_host):
    fake_host(**job)
    write_cgroup_files(files)
    assert host.memory() == expected_gb * GB


def test_a_containers_cpu_quota_limits_the_cores(fake_host):
    fake_host(cgroups="0::/job")
    write_cgroup_files({"cpu.max": "350000 100000", "job/cpu.max": "max 100000"})
    assert host.cores() == 4


@pytest.mark.parametrize(
    ("free_gb", "stat", "is_short"),
    [
        (100, f"anon {GB}\nfile {9 * GB}\nshmem {GB}", False),
        (20, f"anon {GB}", True),
        (100, f"anon {2 * GB}\nshmem {7 * GB}", True),
        (100, f"shmem 0\ntotal_rss {2 * GB}\ntotal_shmem {7 * GB}", True),
    ],
)
def test_memory_is_short_when_the_host_or_the_container_is_nearly_full(free_gb, stat, is_short, fake_host):
    fake_host(free_gb=free_gb, cgroups="0::/")
    write_cgroup_files({"memory.max": 10 * GB, "memory.stat": stat})
    assert host.is_short_of_memory() == is_short


@pytest.mark.parametrize(("total_gb", "cache_gb", "preload_gb"), [(128, 84, 2), (32, 12, 2), (16, 2, 2), (4, 1, 2)])
def test_images_get_more_memory_on_a_larger_host_unless_it_is_set(total_gb, cache_gb, preload_gb, fake_host):
    fake_host(total_gb=total_gb)
    assert cache_bytes(None) == cache_gb * GB
    assert preload_bytes(None) == preload_gb * GB
    assert cache_bytes(3) == preload_bytes(3) == 3 * GB
