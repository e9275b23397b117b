"""Keeps freed memory in the process while a network trains on the CPU.

By default glibc maps each large tensor afresh and unmaps it after the step, which takes about half of the time.
"""

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
"""Options of `mallopt`, from malloc.h."""


def keep_freed_memory() -> None:
    """Call it before TensorFlow starts its threads: each would get an arena, which holds no more than 64 MB."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)
