"""What an engine is. Its calls are async and carry plain records, so it may live in another process."""

import ctypes
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from rlx.records import Completion, Request

if TYPE_CHECKING:
    from torch import Tensor

# Of each tensor, so many stretches of so many values are checked. Single values would each be a miss in the cache.
_CHECKED_STRETCHES, _STRETCH = 64, 256


# This says where to get a bucket of weights, under their Hugging Face names. Each transport has a small class for it,
# which a `Receiver` knows how to open.
BucketHandle = Any


@dataclass(frozen=True)
class WeightUpdate:
    """This is one bucket of a weight sync, as an engine is sent it."""

    buckets: list[BucketHandle]  # for each of its workers, or one for all of them if it is a delta
    receiver: int  # the number of its first worker among all that receive this bucket
    first: bool  # of an update; an earlier one that was broken off is void
    is_oversized: bool = False  # a tensor that is larger than a bucket, beside which a GPU may have room for no other


@dataclass(frozen=True)
class EngineCapabilities:
    """This is what the weight sync must know of an engine."""

    collectives: str  # the library that it would broadcast with
    checkpoint: bool = False  # whether it takes weights only as a whole checkpoint
    unsupported_reason: str | None = None  # if it can sample from this model but not update it: why, and the remedy
    host_collectives: str | None = None  # the library that it would broadcast host memory with


@dataclass(frozen=True)
class DeviceSharing:
    """This says how an engine shares its devices with the training ranks."""

    colocated: bool = False  # whether a training rank is on them too
    sleeps: bool = False  # whether it gives up their memory while the policy trains
    memory_share: float = 0.85  # of each GPU's total memory, for its weights and its cache


class Sampler(Protocol):
    """A `Sampler` is what episodes need of an engine, or of a pool of engines."""

    async def generate(self, request: Request) -> Completion:
        """Many calls may be in progress; cancelling one aborts it. A fault of the engine is raised as RunError."""

    async def release(self, episode: int) -> None:
        """The episode makes no more requests, so whatever was kept of its history can go."""


class Engine(Sampler, Protocol):
    """An `Engine` is one replica of the inference backend.

    It is built as `Class(config.generation, model=, device=, shared=, sharing=)`, and with `diffusion=` for a masked
    model.

    `shared` is the policy's own model or None. An engine that is given one samples from it, and is sent no weights.
    """

    async def start(self) -> EngineCapabilities: ...

    async def pause(self) -> None:
        """Returns once no token is being computed. Requests wait, and keep what they have sampled."""

    async def sleep(self) -> None:
        """Pause, and give up the device's memory, the weights with it. No request is in progress."""

    async def wake(self) -> None:
        """Take the memory back, and stay paused: all the weights have to be loaded."""

    async def load_weights(self, update: WeightUpdate) -> list[dict[str, int]]:
        """Load a bucket, which is allowed only while paused. Returns the checksums of what each worker has got.

        The loading may go on until `resume`. After a BroadcastError, the next update is a `first` one.
        """

    async def resume(self, version: int) -> None:
        """Go on, with the weights now known as `version`. No new request is served from a cache of older ones."""

    async def close(self) -> None: ...


def collectives(device: str) -> str:
    """Return the library with which this process would broadcast, and its version."""
    import torch

    if device == "cuda":
        return "NCCL " + ".".join(map(str, _nccl_version()))
    return f"gloo of torch {torch.__version__.partition('+')[0]}"


def _nccl_version() -> tuple[int, ...]:
    """Returns the version of the NCCL that torch has loaded, which need not be the one that it was compiled with."""
    import torch

    try:
        library = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    except OSError:  # this build of torch has NCCL linked in
        return tuple(torch.cuda.nccl.version()[:3])
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))
    return code.value // 10000, code.value // 100 % 100, code.value % 100


def checksums(tensors: "Mapping[str, Tensor]") -> dict[str, int]:
    """Sums the bits of an even sample of each tensor. A step changes the sum, and the device does not."""
    import torch

    def sample(tensor: "Tensor") -> "Tensor":
        flat = tensor.detach().reshape(-1)
        if len(flat) <= _CHECKED_STRETCHES * _STRETCH:
            return flat
        return flat.unfold(0, _STRETCH, (len(flat) - _STRETCH) // (_CHECKED_STRETCHES - 1))

    sums = [sample(tensor).float().view(torch.int32).sum(dtype=torch.int64) for tensor in tensors.values()]
    return dict(zip(tensors, torch.stack(sums).tolist(), strict=True))
