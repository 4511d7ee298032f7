"""`cluster.weight_sync=collective`: one broadcast carries a bucket to all engines."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.errors import BroadcastError
from rlx.generation.broadcast_group import BroadcastGroup
from rlx.generation.transports import Bucket, BufferLayout, Sender, as_bytes
from rlx.models.device import compute
from rlx.policy.buckets import in_buckets
from rlx.process.calls import call
from rlx.records import required

# Smaller tensors are copied into messages of up to this size, and larger ones travel from their own memory. A copy
# costs a CPU half as much as a broadcast does, and a GPU next to nothing.
_MESSAGE_BYTES = {"cpu": 2**20, "cuda": 64 * 2**20}


@dataclass(frozen=True)
class BroadcastBucket:
    """This handle says how to receive a bucket, which comes as one broadcast for each message."""

    messages: list[BufferLayout]
    address: str
    port: int
    token: str  # by which a receiver knows that it must join a new group
    receivers: int


class BroadcastSender(Sender):
    """This broadcasts to other devices, over NCCL or gloo."""

    def __init__(self, address: str, device: str) -> None:
        super().__init__()
        self._address = address
        self._device = torch.device(device)
        self._group: BroadcastGroup | None = None
        self._token, self._receivers = "", 0
        self._broadcasts: list[dist.Work] = []
        self._failure: BroadcastError | None = None

    def connect(self, receivers: int) -> None:
        self.abort()
        self._group = BroadcastGroup.of_sender(self._address, receivers, self._device)
        self._token, self._receivers, self._failure = secrets.token_hex(8), receivers, None

    def pack(self, bucket: Bucket) -> BroadcastBucket:
        parts = [part for part in in_buckets(bucket.items(), _MESSAGE_BYTES[self._device.type]) if part]
        messages = [BufferLayout.of(part) for part in parts]
        self._held.append([self._joined(part, message) for part, message in zip(parts, messages, strict=True)])
        return BroadcastBucket(messages, self._address, required(self._group).port, self._token, self._receivers)

    async def begin_sending(self) -> None:
        group = required(self._group)
        try:
            await call(group.join)
            # Two NCCL communicators can deadlock if threads race to use them, so the thread that gathers starts these.
            self._broadcasts = await compute(group.begin, self._held[0])
        except BroadcastError as error:
            self._failure = error

    async def finish_sending(self) -> BroadcastError | None:
        broadcasts, self._broadcasts = self._broadcasts, []
        try:
            await call(required(self._group).wait, broadcasts)
        except BroadcastError as error:
            self._failure = self._failure or error
        return self._failure

    def abort(self) -> None:
        if self._group:
            self._group.abort()

    def close(self) -> None:
        super().close()
        self._group = None

    def _joined(self, part: Bucket, layout: BufferLayout) -> Tensor:
        if len(part) == 1:
            [tensor] = part.values()
            return as_bytes(tensor.to(self._device))
        buffer = torch.empty(layout.nbytes, dtype=torch.uint8, device=self._device)
        layout.fill(buffer, part)
        return buffer


class BroadcastReceiver:
    """This is the receiving end in one process. It stays in a group until the sender forms another."""

    def __init__(self) -> None:
        self._token: str | None = None
        self._group: BroadcastGroup | None = None

    def begin(
        self, handle: BroadcastBucket, device: torch.device, receiver: int, weight: Callable[[str], Tensor] | None
    ) -> Callable[[], Bucket]:
        """Start to receive, and return a function that waits for the bucket.

        A large tensor lands straight in the `weight` of its name, if that is laid out alike. The others are new.
        """
        if handle.token != self._token:
            self.close()
            self._token = handle.token
            self._group = BroadcastGroup(handle.address, handle.port, 1 + receiver, 1 + handle.receivers, device)
        group = required(self._group)
        group.join()
        buffers = [_buffer_for(message, device, weight) for message in handle.messages]
        broadcasts = group.begin(buffers)

        def wait() -> Bucket:
            group.wait(broadcasts)
            bucket: Bucket = {}
            for message, buffer in zip(handle.messages, buffers, strict=True):
                bucket |= message.split(buffer)
            return bucket

        return wait

    def close(self) -> None:
        if self._group:
            self._group.abort()
        self._token = self._group = None


def _buffer_for(message: BufferLayout, device: torch.device, weight: Callable[[str], Tensor] | None) -> Tensor:
    if weight and len(message.entries) == 1:
        [(name, (_, dtype, shape))] = message.entries.items()
        target = weight(name)
        if (target.dtype, target.shape, target.device.type) == (dtype, shape, device.type) and target.is_contiguous():
            return as_bytes(target)
    return torch.empty(message.nbytes, dtype=torch.uint8, device=device)
