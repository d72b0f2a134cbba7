"""What glibc does with freed memory. A server sets it too, so this file does without torch."""

import ctypes
import platform

from onward.engine import console

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -2, -3, -8  # from malloc.h


def reuse_freed_memory() -> None:
    """Make glibc keep freed memory: otherwise each layer pays for new page faults."""
    if GLIBC and console.owns_process:
        GLIBC.mallopt(M_MMAP_THRESHOLD, 32 * 2**20)  # as high as it goes when left to itself
        GLIBC.mallopt(M_TRIM_THRESHOLD, 256 * 2**20)


def return_freed_memory() -> None:
    """Left to itself, glibc keeps most of the copy of the weights that loading makes."""
    if GLIBC:
        GLIBC.mallopt(M_MMAP_THRESHOLD, 2**15)
        GLIBC.mallopt(M_TOP_PAD, 0)
        GLIBC.mallopt(M_ARENA_MAX, 1)  # threads share what each has freed
