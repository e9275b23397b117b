"""Making glibc's allocator suit a process that runs for months. With any other C library, these do nothing."""

import ctypes
import platform

from histovote.service.settings import MB

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def set_malloc_thresholds() -> None:
    """Reuse a batch's memory without faulting it in again, and give back a region's or a model's when it is freed."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 10 * MB)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 24 * MB)


def release_free_memory() -> None:
    """Give free pages back to the system. Without this, a few swaps leave the process twice its size."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
