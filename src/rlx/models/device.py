"""The one thread on which a process does its tensor work, so that its event loop stays free."""

import asyncio
import ctypes
import functools
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.process import progress

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


async def compute(function: Callable[..., T], *args: Any) -> T:
    """Calls run one after another. A second thread would bring a second team of OpenMP threads, and slow both."""
    try:
        return await asyncio.get_running_loop().run_in_executor(_thread(), function, *args)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The device ran out of memory in {function.__qualname__}: {first_line(error)}\n"
            "For training, lower policy.micro_batch_tokens, or set policy.activation_checkpointing=true or "
            "model.lora.rank. For sampling, lower generation.max_batch_size."
        ) from None
    finally:
        progress.tick()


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
    return torch.device(name)
