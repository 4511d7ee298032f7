"""Settings of the whole process, which make work on a CPU reproducible and spare its memory allocator."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # the numbers of these options in glibc's malloc.h


def configure() -> None:
    # A resume is exact only if sums are taken in a fixed order.
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # Each new shape adds a compiled kernel. These hold the shapes of one layer, and more would fragment the heap.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "32")
    if _has_glibc():  # keep freed memory, or each large tensor faults its pages in anew
        for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
            ctypes.CDLL(None).mallopt(option, value)


def reset_allocator() -> None:
    """Undo what `configure` told the allocator. glibc cannot tell the earlier values, so these are its defaults."""
    if _has_glibc():
        for option, value in (
            (_M_ARENA_MAX, 8 * (os.cpu_count() or 1)),
            (_M_MMAP_MAX, 65536),
            (_M_TRIM_THRESHOLD, 2**17),
        ):
            ctypes.CDLL(None).mallopt(option, value)
    free_memory()


def free_memory() -> None:
    """Hands the freed memory that `configure` has the allocator keep back to the system."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
