"""Keeping a step's memory for the next step, on a CPU. It cannot be undone, so only the commands do it."""

import ctypes
import platform

# glibc's numbers for M_TRIM_THRESHOLD and M_MMAP_THRESHOLD, and the most that it takes for each.
_LIMITS = {-1: 2**31 - 1, -3: 32 * 2**20}


def keep_freed_memory() -> None:
    """glibc gives freed activations back to the kernel, so every step would fault them in again, page by page."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _LIMITS.items():
            ctypes.CDLL(None).mallopt(option, value)
