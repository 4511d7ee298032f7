"""The one thread on which a process does its tensor work, so that its event loop stays free."""

import asyncio
import ctypes
import errno
import functools
import os
import platform
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from rlx.config.sections import ModelConfig
from rlx.errors import DeviceMemoryError, first_line
from rlx.models.gpu_check import require_working_gpu
from rlx.process import progress

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
# Only torch's caching allocator has an exception class for it. These are the words of torch's CPU allocator, of C++,
# of CUDA itself (also as Triton and NCCL pass them on) and of cuBLAS.
_FAILED_ALLOCATION = ("DefaultCPUAllocator:", "std::bad_alloc", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


async def compute(function: Callable[..., T], *args: Any) -> T:
    """Calls run one after another. A second thread would bring a second team of OpenMP threads, and slow both."""
    try:
        return await asyncio.get_running_loop().run_in_executor(_thread(), function, *args)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # they hold the tensors of the call, whose memory a retry needs
        if isinstance(error, DeviceMemoryError):
            raise
        name = getattr(function, "__qualname__", repr(function))
        raise DeviceMemoryError(f"The device ran out of memory in {name}: {first_line(error)}") from None
    finally:
        progress.tick()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this error, or the one that it was raised from, is a failed allocation on a GPU or on the CPU."""
    if isinstance(error, DeviceMemoryError | torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and any(words in str(error) for words in _FAILED_ALLOCATION):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def compute_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    automatic = "bfloat16" if device.type == "cuda" else "float32"
    return getattr(torch, automatic if config.dtype == "auto" else config.dtype)


def free_memory(device: str | torch.device) -> None:
    """Hand back what the allocator holds unused, for another process on this device."""
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@functools.cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "rlx-compute")


def use_device(name: str) -> torch.device:
    """Set the process up for work on this device."""
    if name == "cpu":
        # A resume is exact only if sums are taken in a fixed order.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):  # each new shape adds a compiled kernel
            os.environ.setdefault(cache, "128")
        if platform.libc_ver()[0] == "glibc":  # keep freed memory, or each large tensor faults its pages in anew
            for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
                ctypes.CDLL(None).mallopt(option, value)
    elif name == "cuda":
        require_working_gpu()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and hardly two passes have the same
    return torch.device(name)
