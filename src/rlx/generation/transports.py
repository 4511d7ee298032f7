"""How a bucket of weights travels. A rank packs it, and an engine opens the small handle that names it."""

import abc
import math
import mmap
import os
import secrets
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rlx.artifacts import files
from rlx.errors import BroadcastError, failed_write
from rlx.generation.base import BucketHandle, checksums

Bucket = dict[str, Tensor]

_ALIGNMENT = 16  # bytes; a tensor must begin at a multiple of the size of its elements


@dataclass(frozen=True)
class PackedBucket:
    """This is what the driver gets of a bucket: a way for engines to open it, and what they should then hold."""

    handle: BucketHandle
    checksums: dict[str, int]
    nbytes: int  # that travel to each receiver
    moves_baseline: bool = False  # of the deltas


class Sender(abc.ABC):
    """A sender is the end of a transport on a training rank. It packs a bucket while the one before is on its way."""

    def __init__(self) -> None:
        self._held: deque[Any] = deque()  # what the packed buckets are kept in until `release`, the oldest first

    def connect(self, receivers: int) -> None:  # noqa: B027
        """This is called before the first sync, after a failed one, and when the engines are others than before."""

    def begin_sync(self, *, dense: bool) -> None:  # noqa: B027
        """A dense sync must not build on any earlier one."""

    @abc.abstractmethod
    def pack(self, bucket: Bucket) -> BucketHandle: ...

    def pack_with_checksums(self, bucket: Bucket) -> PackedBucket:
        return PackedBucket(self.pack(bucket), checksums(bucket), bytes_in(bucket))

    async def begin_sending(self) -> None:  # noqa: B027
        """This runs when the engines are given the handle of the oldest bucket."""

    async def finish_sending(self) -> BroadcastError | None:
        """Wait until that bucket has left. A failure is returned, since the rank can go on."""
        return None

    def abort(self) -> None:  # noqa: B027
        """End all waits for a bucket, here and in the engines."""

    def release(self, keep: int = 0) -> None:
        """The engines are done with all packed buckets but the last `keep`."""
        while len(self._held) > keep:
            self._free(self._held.popleft())

    def close(self) -> None:
        self.abort()
        self.release()

    def _free(self, held: Any) -> None:  # noqa: B027
        """Most memory is freed with its last reference."""


def bytes_in(bucket: Bucket) -> int:
    return sum(tensor.nbytes for tensor in bucket.values())


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat view of a contiguous tensor's memory, or of a contiguous copy."""
    return tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


@dataclass(frozen=True)
class BufferLayout:
    """This says where the tensors of a bucket lie in one buffer of bytes. Each keeps its own dtype."""

    entries: dict[str, tuple[int, torch.dtype, torch.Size]]  # by name: the first byte, the dtype and the shape
    nbytes: int

    @staticmethod
    def of(bucket: Bucket) -> "BufferLayout":
        return BufferLayout({}, 0).extended(bucket)

    def extended(self, bucket: Bucket) -> "BufferLayout":
        entries, end = dict(self.entries), self.nbytes
        for name, tensor in bucket.items():
            start = math.ceil(end / _ALIGNMENT) * _ALIGNMENT
            entries[name] = start, tensor.dtype, tensor.shape
            end = start + tensor.nbytes
        return BufferLayout(entries, end)

    def split(self, buffer: Tensor) -> Bucket:
        """Return the tensors, as views of the buffer."""
        return {
            name: buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for name, (start, dtype, shape) in self.entries.items()
        }

    def fill(self, buffer: Tensor, bucket: Bucket) -> None:
        for name, view in self.split(buffer).items():
            view.copy_(bucket[name])


@dataclass(frozen=True)
class DirectBucket:
    """This handle holds the tensors themselves."""

    bucket: Bucket

    def open(self, device: torch.device) -> Bucket:
        return self.bucket


class DirectSender(Sender):
    """This hands the tensors themselves to an engine in the same process."""

    def pack(self, bucket: Bucket) -> BucketHandle:
        return DirectBucket(dict(bucket))


class SharedBuffer:
    """This is host memory that other processes of the node can map, and that can grow."""

    def __init__(self) -> None:
        # Without a name, unlike a file in /dev/shm, so a kill leaves nothing behind.
        self._descriptor = os.memfd_create("rlx-weights")
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self.path = Path(f"/proc/{os.getpid()}/fd/{self._descriptor}")

    def at_least(self, nbytes: int) -> Tensor:
        if len(self._bytes) < nbytes:
            os.ftruncate(self._descriptor, nbytes)
            self._bytes = torch.frombuffer(mmap.mmap(self._descriptor, 0), dtype=torch.uint8)
        return self._bytes

    def close(self) -> None:
        os.close(self._descriptor)


@dataclass(frozen=True)
class SharedMemoryBucket:
    """This handle names a buffer in host memory."""

    layout: BufferLayout
    path: Path

    def open(self, device: torch.device) -> Bucket:
        with self.path.open("r+b") as file:
            return self.layout.split(torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8))


@dataclass(frozen=True)
class _IpcBucket:
    """This handle names a buffer on a GPU."""

    layout: BufferLayout
    handle: tuple[Any, ...]

    def open(self, device: torch.device) -> Bucket:
        arguments = list(self.handle)
        arguments[6] = device.index or 0  # the same GPU, by this process's count
        return self.layout.split(rebuild_cuda_tensor(*arguments))

    def withdraw(self) -> None:
        """Count the handle as opened and closed. Until that has happened once, torch never frees the buffer."""
        counter_file, counter_offset = self.handle[11:13]
        torch.UntypedStorage._release_ipc_counter_cuda(counter_file, counter_offset)


class SharedMemorySender(Sender):
    """This lets processes on the same device map the sender's buffer, by CUDA IPC or by shared memory on a CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._spare: list[SharedBuffer] = []  # a CPU keeps its two buffers, since new pages are slow to come
        self._unsent: _IpcBucket | None = None  # the last that was packed, until the engines are given it

    def pack(self, bucket: Bucket) -> BucketHandle:
        layout, device = BufferLayout.of(bucket), next(iter(bucket.values())).device
        if device.type == "cpu":
            shared = self._spare.pop() if self._spare else SharedBuffer()
            self._held.append(shared)
            layout.fill(shared.at_least(layout.nbytes), bucket)
            return SharedMemoryBucket(layout, shared.path)
        buffer = torch.empty(layout.nbytes, dtype=torch.uint8, device=device)
        self._held.append(buffer)
        layout.fill(buffer, bucket)
        torch.cuda.synchronize()  # the engine's stream does not wait for ours
        self._unsent = _IpcBucket(layout, reduce_tensor(buffer)[1])
        return self._unsent

    async def begin_sending(self) -> None:
        self._unsent = None

    def release(self, keep: int = 0) -> None:
        if self._unsent and not keep:  # the sync has broken off
            self._unsent.withdraw()
            self._unsent = None
        is_on_gpu = any(isinstance(held, Tensor) for held in self._held)
        super().release(keep)
        if is_on_gpu:
            torch.cuda.ipc_collect()

    def close(self) -> None:
        super().close()
        while self._spare:
            self._spare.pop().close()

    def _free(self, held: SharedBuffer | Tensor) -> None:
        if isinstance(held, SharedBuffer):
            self._spare.append(held)


@dataclass(frozen=True)
class _FileBucket:
    """This handle names a safetensors file."""

    path: Path

    def open(self, device: torch.device) -> Bucket:
        return load_file(self.path)


class FileSender(Sender):
    """This writes each bucket into the run folder, which every node sees."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    def pack(self, bucket: Bucket) -> BucketHandle:
        # A new name each time, since a network file system may serve an old file's content from its cache.
        path = files.unfinished(self._folder / f"weights-{secrets.token_hex(8)}.safetensors")
        self._held.append(path)
        try:
            save_file({name: tensor.contiguous() for name, tensor in bucket.items()}, path)
        except SafetensorError as error:
            raise failed_write(error) from None
        return _FileBucket(path)

    def _free(self, held: Path) -> None:
        held.unlink(missing_ok=True)
