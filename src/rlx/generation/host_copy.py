"""The baseline of an external engine under `cluster.weight_sync=delta`."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import cached_property

import torch

from rlx.errors import RunError
from rlx.generation.base import BucketHandle, checksums
from rlx.generation.delta import DeltaBucket
from rlx.generation.receiving import Receiver
from rlx.generation.transports import Bucket, BufferLayout, SharedBuffer, SharedMemoryBucket
from rlx.process.calls import call

SendToWorkers = Callable[[list[BucketHandle]], Awaitable[list[dict[str, int]]]]  # to the checksums of what each got


class HostCopy:
    """This is a copy of the checkpoint in shared memory, which deltas change and the engine's workers load.

    The engine's own weights cannot take a delta, since its loader fuses, splits, reorders and may quantise them. There
    is one copy for each engine, in the adapter's process.
    """

    def __init__(self, send_to_workers: SendToWorkers, workers: int) -> None:
        self._send_to_workers = send_to_workers
        self._workers = workers
        self._receiver = Receiver()
        self._layout = BufferLayout({}, 0)
        self._loading: asyncio.Task[None] | None = None

    async def update(self, handle: DeltaBucket, receiver: int) -> dict[str, int]:
        """Apply a bucket's changes, and return its checksums. The workers load it while the next changes arrive."""
        changes = await call(self._receiver.fetch, handle.changes, torch.device("cpu"), receiver)
        layout, bucket = self._place(handle)
        found = await call(handle.apply, changes, bucket.__getitem__)
        await self.loaded()
        self._loading = asyncio.create_task(self._load(layout, bucket))
        return found

    async def loaded(self) -> None:
        """Return once the workers have all buckets so far."""
        loading, self._loading = self._loading, None
        if loading:
            await loading

    @cached_property
    def _memory(self) -> SharedBuffer:
        return SharedBuffer()

    def _place(self, handle: DeltaBucket) -> tuple[BufferLayout, Bucket]:
        """Return where the bucket's tensors lie in the copy, and views of them. New ones go at its end."""
        new = {
            name: torch.empty(shape, dtype=dtype, device="meta")
            for name, (dtype, shape) in handle.tensors.items()
            if name not in self._layout.entries
        }
        if new:
            self._layout = self._layout.extended(new)
        layout = BufferLayout({name: self._layout.entries[name] for name in handle.tensors}, self._layout.nbytes)
        return layout, layout.split(self._memory.at_least(layout.nbytes))

    async def _load(self, layout: BufferLayout, bucket: Bucket) -> None:
        found_by_worker = await self._send_to_workers([SharedMemoryBucket(layout, self._memory.path)] * self._workers)
        expected = await call(checksums, bucket)
        if any(found != expected for found in found_by_worker):
            raise RunError(
                "The weight sync did not take effect: a worker of the engine read other values than its copy in host "
                "memory holds. Resume with another cluster.weight_sync, such as files."
            )
