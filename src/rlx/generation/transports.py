"""How a bucket of weights travels. A rank packs it, and an engine opens the small handle that names it."""

import abc
import math
import mmap
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rlx.artifacts import files
from rlx.errors import failed_write
from rlx.generation.base import BucketHandle, checksums
from rlx.policy import rendezvous
from rlx.process.calls import call

Bucket = dict[str, Tensor]

_ALIGNMENT = 16  # bytes; a tensor must begin at a multiple of the size of its elements


@dataclass(frozen=True)
class PackedBucket:
    """This is what the driver gets of a bucket: a way for engines to open it, and what they should then hold."""

    handle: BucketHandle
    checksums: dict[str, int]


class Sender(abc.ABC):
    """A sender is the end of a transport on a training rank. A handle that it gives holds until it packs the next."""

    @abc.abstractmethod
    def pack(self, bucket: Bucket) -> BucketHandle: ...

    def pack_with_checksums(self, bucket: Bucket) -> PackedBucket:
        return PackedBucket(self.pack(bucket), checksums(bucket))

    async def send(self) -> None:  # noqa: B027
        """This runs while the engines open the handle."""

    def free_buffers(self) -> None:  # noqa: B027
        """This is called when a sync is over."""

    def close(self) -> None:
        self.free_buffers()


@dataclass(frozen=True)
class BufferLayout:
    """This says where the tensors of a bucket lie in one buffer of bytes. Each keeps its own dtype."""

    entries: dict[str, tuple[int, torch.dtype, torch.Size]]  # by name: the first byte, the dtype and the shape
    nbytes: int

    @classmethod
    def of(cls, bucket: Bucket) -> Self:
        entries, start = {}, 0
        for name, tensor in bucket.items():
            entries[name] = start, tensor.dtype, tensor.shape
            start += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        return cls(entries, start)

    def split(self, buffer: Tensor) -> Bucket:
        """Return the tensors, as views of the buffer."""
        return {
            name: buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for name, (start, dtype, shape) in self.entries.items()
        }

    def fill(self, buffer: Tensor, bucket: Bucket) -> None:
        for name, view in self.split(buffer).items():
            view.copy_(bucket[name])


def _device_of(bucket: Bucket) -> torch.device:
    return next(iter(bucket.values())).device


@dataclass(frozen=True)
class DirectBucket:
    """This handle holds the tensors themselves."""

    bucket: Bucket

    def open(self, device: torch.device, receiver: int) -> Bucket:
        return self.bucket


class DirectSender(Sender):
    """This hands the tensors themselves to an engine in the same process."""

    def pack(self, bucket: Bucket) -> BucketHandle:
        return DirectBucket(bucket)


@dataclass(frozen=True)
class _SharedMemoryBucket:
    """This handle names a buffer in host memory."""

    layout: BufferLayout
    path: Path

    def open(self, device: torch.device, receiver: int) -> Bucket:
        with self.path.open("r+b") as file:
            return self.layout.split(torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8))


@dataclass(frozen=True)
class _IpcBucket:
    """This handle names a buffer on a GPU."""

    layout: BufferLayout
    handle: tuple[Any, ...]

    def open(self, device: torch.device, receiver: int) -> Bucket:
        arguments = list(self.handle)
        arguments[6] = device.index or 0  # the same GPU, by this process's count
        return self.layout.split(rebuild_cuda_tensor(*arguments))


class SharedMemorySender(Sender):
    """This lets processes on the same device map the sender's buffer, by CUDA IPC or by shared memory on a CPU."""

    def __init__(self) -> None:
        self._buffer: Tensor | None = None
        self._descriptor: int | None = None

    def pack(self, bucket: Bucket) -> BucketHandle:
        layout, device = BufferLayout.of(bucket), _device_of(bucket)
        if self._buffer is None or len(self._buffer) < layout.nbytes:
            self.close()
            self._buffer = self._allocate(layout, device)
        layout.fill(self._buffer, bucket)
        if device.type == "cpu":
            return _SharedMemoryBucket(layout, Path(f"/proc/{os.getpid()}/fd/{self._descriptor}"))
        torch.cuda.synchronize()  # the engine's stream does not wait for ours
        return _IpcBucket(layout, reduce_tensor(self._buffer)[1])

    def free_buffers(self) -> None:
        if self._buffer is not None and self._buffer.is_cuda:  # a CPU keeps it, since new pages are slow to come
            self._buffer = None
            torch.cuda.ipc_collect()

    def close(self) -> None:
        self.free_buffers()
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._buffer = self._descriptor = None

    def _allocate(self, layout: BufferLayout, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
        # Without a name, unlike a file in /dev/shm, so a kill leaves nothing behind.
        self._descriptor = os.memfd_create("rlx-weights")
        os.ftruncate(self._descriptor, layout.nbytes)
        return torch.frombuffer(mmap.mmap(self._descriptor, 0), dtype=torch.uint8)


@dataclass(frozen=True)
class _FileBucket:
    """This handle names a safetensors file."""

    path: Path

    def open(self, device: torch.device, receiver: int) -> Bucket:
        return load_file(self.path)


class FileSender(Sender):
    """This writes each bucket into the run folder, which every node sees."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None

    def pack(self, bucket: Bucket) -> BucketHandle:
        self.free_buffers()
        # A new name each time, since a network file system may serve an old file's content from its cache.
        self._path = files.unfinished(self._folder / f"weights-{secrets.token_hex(8)}.safetensors")
        try:
            save_file({name: tensor.contiguous() for name, tensor in bucket.items()}, self._path)
        except SafetensorError as error:
            raise failed_write(error) from None
        return _FileBucket(self._path)

    def free_buffers(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)


class _Group:
    """This is a process group of its own for the sending rank, which is member 0, and the engines' workers."""

    def __init__(self, store: dist.Store, member: int, size: int, device: torch.device) -> None:
        self._on_gpus = device.type == "cuda"
        backend: Any = dist.ProcessGroupNCCL if self._on_gpus else dist.ProcessGroupGloo
        self._backend = backend(store, member, size, rendezvous.PATIENCE)

    def broadcast(self, flat: Tensor) -> None:
        self._backend.broadcast(flat, 0).wait()
        if self._on_gpus:
            torch.cuda.current_stream().synchronize()

    def abort(self) -> None:
        """Free a GPU from a broadcast that a dead peer will never finish."""
        self._backend.abort()


@dataclass(frozen=True)
class _BroadcastBucket:
    """This handle says how to receive a broadcast."""

    layout: BufferLayout
    address: str
    port: int
    token: str
    receivers: int

    _joined: ClassVar[dict[tuple[str, int], _Group]] = {}  # by token and receiver

    def open(self, device: torch.device, receiver: int) -> Bucket:
        if not (group := self._joined.get((self.token, receiver))):
            for old in [key for key in list(self._joined) if key[0] != self.token]:
                if left := self._joined.pop(old, None):
                    left.abort()
            store = rendezvous.join_store(self.address, self.port)
            group = self._joined[self.token, receiver] = _Group(store, 1 + receiver, 1 + self.receivers, device)
        flat = torch.empty(self.layout.nbytes, dtype=torch.uint8, device=device)
        group.broadcast(flat)
        return self.layout.split(flat)


class BroadcastSender(Sender):
    """This broadcasts to other devices, over NCCL or gloo."""

    def __init__(self, address: str, receivers: int) -> None:
        self._address = address
        self._receivers = receivers
        self._token = secrets.token_hex(8)  # by which a receiver knows that it must join a new group
        self._store = rendezvous.open_store(address)
        self._group: _Group | None = None
        self._flat: Tensor | None = None

    def pack(self, bucket: Bucket) -> BucketHandle:
        self.free_buffers()  # so that two buffers are never held at once
        layout = BufferLayout.of(bucket)
        self._flat = torch.empty(layout.nbytes, dtype=torch.uint8, device=_device_of(bucket))
        layout.fill(self._flat, bucket)
        return _BroadcastBucket(layout, self._address, self._store.port, self._token, self._receivers)

    async def send(self) -> None:
        await call(self._broadcast, self._flat)

    def free_buffers(self) -> None:
        self._flat = None

    def close(self) -> None:
        if self._group:
            self._group.abort()

    def _broadcast(self, flat: Tensor) -> None:
        self._group = self._group or _Group(self._store, 0, 1 + self._receivers, flat.device)
        self._group.broadcast(flat)
