"""What runs in a training rank: its part of each policy, and the sending end of the weight sync."""

import logging
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.generation.base import BucketHandle, checksums
from rlx.generation.transports import Sender
from rlx.models.base import Model
from rlx.models.device import compute, free_memory
from rlx.models.gpu_check import require_working_gpu
from rlx.policy import rendezvous
from rlx.policy.base import Loss, PolicyBackend, RankInfo, WeightSelection
from rlx.records import Batch, Scores


class TrainingWorker:
    """A policy is named by its number, in the order of the starts."""

    def __init__(self, rank: int, ranks: int, device: str) -> None:
        if device == "cuda":  # before the process group or a look at its memory fails with a less helpful message
            require_working_gpu()
        self._rank, self._ranks, self._device = rank, ranks, device
        self._policies: list[PolicyBackend] = []
        self._sender: Sender | None = None
        self._buckets: AsyncIterator[dict[str, Tensor]]

    def listen(self, address: str) -> int:
        self._store = rendezvous.open_store(address)
        return self._store.port

    async def join(self, address: str, port: int) -> None:
        os.environ.update(RANK=str(self._rank), WORLD_SIZE=str(self._ranks), LOCAL_RANK="0")
        if self._rank:  # all ranks would warn of the same things
            logging.disable(logging.WARNING)

        def join() -> None:
            backend = "cpu:gloo,cuda:nccl" if self._device == "cuda" else "gloo"
            store = rendezvous.join_store(address, port)
            dist.init_process_group(
                backend, store=store, rank=self._rank, world_size=self._ranks, timeout=rendezvous.PATIENCE
            )

        await compute(join)

    async def start(self, factory: Callable[[], PolicyBackend]) -> tuple[int, RankInfo]:
        self._policies.append(policy := factory())
        return len(self._policies) - 1, await policy.start()

    async def score(self, policy: int, batch: Batch) -> Scores:
        return await self._policies[policy].score(batch)

    async def accumulate(self, policy: int, batch: Batch, loss: Loss) -> Scores:
        return await self._policies[policy].accumulate(batch, loss)

    async def step(self, policy: int, lr: float) -> float:
        return await self._policies[policy].step(lr)

    async def discard_gradients(self, policy: int) -> None:
        await self._policies[policy].discard_gradients()

    async def offload(self, policy: int) -> int:
        return await self._policies[policy].offload()

    async def restore(self, policy: int) -> None:
        await self._policies[policy].restore()

    async def save(self, policy: int, folder: Path) -> None:
        await self._policies[policy].save(folder)

    async def saved(self, policy: int) -> None:
        await self._policies[policy].saved()

    async def load(self, policy: int, folder: Path) -> None:
        await self._policies[policy].load(folder)

    async def export(self, policy: int, folder: Path) -> None:
        await self._policies[policy].export(folder)

    def shareable_model(self, policy: int) -> Model | None:
        return self._policies[policy].shareable_model()

    def gpu_memory(self) -> tuple[int, int]:
        """The free and the total bytes of this rank's GPU."""
        return torch.cuda.mem_get_info()

    async def free_memory(self) -> None:
        await compute(free_memory, self._device)

    async def start_profile(self) -> None:
        self._profile = torch.profiler.profile(record_shapes=True)
        await compute(self._profile.start)  # it sees the work of the thread that starts it

    async def stop_profile(self, stem: Path) -> None:
        await compute(self._profile.stop)
        await compute(self._profile.export_chrome_trace, f"{stem}_rank_{self._rank}.json.gz")

    def set_sender(self, factory: Callable[[], Sender] | None) -> None:
        if self._sender:
            self._sender.close()
        self._sender = factory() if factory else None

    def begin_sync(self, policy: int, bucket_bytes: int, selection: WeightSelection, every_rank: bool = True) -> None:
        self._buckets = self._policies[policy].weights(bucket_bytes, selection, every_rank)

    async def next_parcel(self) -> tuple[BucketHandle | None, dict[str, int]] | None:
        """None after the last. Every rank helps to gather a bucket, and those with a sender pack it."""
        if (bucket := await anext(self._buckets, None)) is None:
            if self._sender:
                self._sender.rest()
            return None
        if not self._sender:
            return None, {}
        return await compute(self._sender.pack, bucket), await compute(checksums, bucket)

    async def send(self) -> None:
        assert self._sender is not None
        await self._sender.send()

    async def close(self) -> None:
        self.set_sender(None)
        while self._policies:
            await self._policies.pop().close()
