"""What differs between a CPU and a GPU, and the one thread for tensor work, which leaves the event loop free."""

import asyncio
import errno
import functools
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from rlx.config.sections import ModelConfig
from rlx.cpu import matmul, shims
from rlx.cpu import process as cpu_process
from rlx.errors import DeviceMemoryError, first_line
from rlx.models.gpu_check import require_working_gpu
from rlx.process import progress

T = TypeVar("T")

# Only torch's caching allocator has an exception class for it. These are the messages of torch's CPU allocator, of C++,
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
    """Return whether this error, or the one that it was raised from, is a failed allocation on a GPU or on the CPU."""
    if isinstance(error, DeviceMemoryError | torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, OSError) and error.errno == errno.ENOMEM:
        return True
    if isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _FAILED_ALLOCATION):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


def compute_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    automatic = "bfloat16" if device.type == "cuda" else "float32"
    return getattr(torch, automatic if config.dtype == "auto" else config.dtype)


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy numbers to the device. Unlike `torch.tensor`, this does not wait for the work that a GPU has queued."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def free_memory(device: str | torch.device) -> None:
    """Hand back what the allocator holds unused, for another process on this device."""
    if torch.device(device).type == "cuda":
        torch.cuda.empty_cache()
    else:
        cpu_process.free_memory()


@functools.cache
def _thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "rlx-compute")


def use_device(name: str) -> torch.device:
    """Set the process up for work on this device."""
    if name == "cpu":
        cpu_process.configure()
    elif name == "cuda":
        require_working_gpu()
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and hardly two passes have the same
    return torch.device(name)


@contextmanager
def torch_settings_restored() -> Iterator[None]:
    """After the block, undo `use_device` and any seeding, and hand back unused memory. This is for a user's process."""
    deterministic = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    fills_memory = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    uses_cudnn, dtype = torch.backends.cuda.cudnn_sdp_enabled(), torch.get_default_dtype()
    # To ask a GPU for its generator would start CUDA on it, and take memory from the ranks.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        if not gpus and torch.cuda.device_count():
            torch.cuda.manual_seed_all(torch.initial_seed())
        torch.set_default_dtype(dtype)
        torch.use_deterministic_algorithms(deterministic[0], warn_only=deterministic[1])
        torch.utils.deterministic.fill_uninitialized_memory = fills_memory  # type: ignore[attr-defined]
        torch.backends.cuda.enable_cudnn_sdp(uses_cudnn)
        torch.cuda.empty_cache()
        cpu_process.reset_allocator()


def prepare_library(library: Literal["megatron", "automodel"], device: torch.device) -> None:
    """Makes a training library that assumes CUDA usable on this device. Call it before the library is imported."""
    if device.type != "cpu":
        return
    if library == "megatron":
        shims.for_megatron()
    else:
        shims.for_automodel()


def prepare_module(module: nn.Module, device: torch.device) -> None:
    """Gives the module the fastest linear layers for this device."""
    if device.type == "cpu":
        matmul.speed_up_linears(module)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes what torch's function does, for [rows, in] inputs and outside autograd."""
    if inputs.is_cpu:
        return matmul.linear(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)
