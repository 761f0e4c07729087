"""Tuning glibc's allocator for training on a CPU. It cannot be undone, so only the commands do it.

`scripts/benchmark_cpu_tuning.py` measures the gain.
"""

import ctypes
import platform

# mallopt's parameters, and the largest value that it takes for each.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_TRIM_THRESHOLD = 2**31 - 1
_MAX_MMAP_THRESHOLD = 32 * 2**20


def keep_freed_memory() -> None:
    """Stop glibc from returning freed activations to the kernel, from which every step would fault them in again."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_TRIM_THRESHOLD)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
