"""What runs in a training rank: its shard of each model, and the sending end of the weight sync."""

import logging
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.artifacts import checksums
from rlx.bulk import as_bulk
from rlx.models.base import Model
from rlx.models.device import compute, free_memory
from rlx.models.gpu_check import require_working_gpu
from rlx.policy import rendezvous
from rlx.policy.base import Loss, PolicyBackend, RankInfo, WeightSelection
from rlx.process.calls import call
from rlx.process.user_modules import UserModules
from rlx.records import Batch, Scores, required


class BucketSender(Protocol):
    """This is the sending end of a transport for weights. `rlx.generation.transports` has them."""

    def connect(self, receivers: int) -> None: ...

    def begin_sync(self, *, dense: bool) -> None: ...

    def pack_with_checksums(self, bucket: dict[str, Tensor]) -> Any: ...

    async def begin_sending(self) -> None: ...

    async def finish_sending(self) -> Exception | None: ...

    def abort(self) -> None: ...

    def release(self, keep: int = 0) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class SyncPlan:
    """This is what the ranks are told at the start of a weight sync."""

    model_id: int
    bucket_bytes: int
    selection: WeightSelection
    senders: list[int]  # the ranks
    new_receivers: int | None  # their number, unless they are those of the last sync
    dense: bool


@dataclass(frozen=True)
class SyncRound:
    """This is a rank's answer to a round of a weight sync."""

    has_bucket: bool  # whether it gathered a further one
    packed: Any = None  # what its sender made of that
    send_failure: Exception | None = None


class TrainingWorker:
    """A training worker is one rank. It holds a backend for each model of the run, known by the order of the starts."""

    def __init__(self, rank: int, world_size: int, device: str) -> None:
        if device == "cuda":  # before the process group or a look at its memory fails with a less helpful message
            require_working_gpu()
        self._rank = rank
        self._world_size = world_size
        self._device = device
        self._policies: list[PolicyBackend] = []
        self._store: dist.TCPStore | None = None  # on rank 0, where the others meet
        self._profile: torch.profiler.profile | None = None
        self._sender: BucketSender | None = None
        self._buckets: AsyncIterator[dict[str, Tensor]] | None = None  # of the sync in progress

    def use_modules(self, user_modules: UserModules) -> None:
        user_modules.install()

    def listen(self, address: str) -> int:
        self._store = rendezvous.open_store(address)
        return self._store.port

    async def join(self, address: str, port: int) -> None:
        os.environ.update(RANK=str(self._rank), WORLD_SIZE=str(self._world_size), LOCAL_RANK="0")
        if self._rank:  # all ranks would warn of the same things
            logging.disable(logging.WARNING)

        def join() -> None:
            backend = "cpu:gloo,cuda:nccl" if self._device == "cuda" else "gloo"
            store = rendezvous.join_store(address, port)
            dist.init_process_group(
                backend, store=store, rank=self._rank, world_size=self._world_size, timeout=rendezvous.PATIENCE
            )

        await compute(join)

    async def start(self, factory: Callable[[], PolicyBackend]) -> tuple[int, RankInfo]:
        backend = factory()
        self._policies.append(backend)
        return len(self._policies) - 1, await backend.start()

    async def score(self, model_id: int, batch: Batch, answers: bool = True) -> Scores | None:
        scores = await self._policies[model_id].score(batch)
        return _for_the_driver(scores, batch) if answers else None

    async def accumulate(self, model_id: int, batch: Batch, loss: Loss, answers: bool = True) -> Scores | None:
        scores = await self._policies[model_id].accumulate(batch, loss)
        return _for_the_driver(scores, batch) if answers else None

    async def step(self, model_id: int, lr: float) -> float:
        return await self._policies[model_id].step(lr)

    async def discard_gradients(self, model_id: int) -> None:
        await self._policies[model_id].discard_gradients()

    async def offload(self, model_id: int) -> int:
        return await self._policies[model_id].offload()

    async def restore(self, model_id: int) -> None:
        await self._policies[model_id].restore()

    async def save(self, model_id: int, folder: Path) -> None:
        await self._policies[model_id].save(folder)

    async def saved(self, model_id: int) -> None:
        await self._policies[model_id].saved()

    async def checksums(self, folder: Path, names: list[str]) -> dict[str, str] | OSError:
        """An error is returned, since one that is raised would reach the driver only as text."""
        try:
            return await checksums.in_thread(folder, names)
        except OSError as error:
            return error

    async def load(self, model_id: int, folder: Path) -> None:
        await self._policies[model_id].load(folder)

    async def export(self, model_id: int, folder: Path) -> None:
        await self._policies[model_id].export(folder)

    def shareable_model(self, model_id: int) -> Model | None:
        return self._policies[model_id].shareable_model()

    def gpu_memory(self) -> tuple[int, int]:
        """Return the free and the total bytes of this rank's GPU."""
        return torch.cuda.mem_get_info()

    async def free_memory(self) -> None:
        await compute(free_memory, self._device)

    async def start_profile(self) -> None:
        self._profile = torch.profiler.profile(record_shapes=True)
        await compute(self._profile.start)  # it sees the work of the thread that starts it

    async def stop_profile(self, stem: Path) -> None:
        profile = required(self._profile)
        await compute(profile.stop)
        await compute(profile.export_chrome_trace, f"{stem}_rank_{self._rank}.json.gz")

    def set_sender(self, factory: Callable[[], BucketSender] | None) -> None:
        if self._sender:
            self._sender.close()
        self._sender = factory() if factory else None

    async def begin_sync(self, plan: SyncPlan) -> None:
        self._buckets = self._policies[plan.model_id].weights(plan.bucket_bytes, plan.selection, plan.senders)
        if self._sender:
            if plan.new_receivers is not None:
                await call(self._sender.connect, plan.new_receivers)
            self._sender.begin_sync(dense=plan.dense)

    async def sync_round(self, sends: bool, gathers: bool) -> SyncRound:
        """Send the bucket that was packed last, and meanwhile gather and pack the next.

        Every rank helps to gather, and only those with a sender pack and send. The engines have all earlier buckets.
        """
        if not (sender := self._sender):
            return SyncRound(*await self._next_bucket(None)) if gathers else SyncRound(False)
        sender.release(keep=1 if sends else 0)
        try:
            if sends:
                await sender.begin_sending()
            has_bucket, packed = await self._next_bucket(sender) if gathers else (False, None)
            return SyncRound(has_bucket, packed, await sender.finish_sending() if sends else None)
        except BaseException:
            sender.abort()  # a broadcast that is left waiting would block the GPU, and so a last checkpoint
            raise

    async def abort_sync(self) -> None:
        await call(required(self._sender).abort)

    def end_sync(self) -> None:
        self._buckets = None
        if self._sender:
            self._sender.release()

    async def _next_bucket(self, sender: BucketSender | None) -> tuple[bool, Any]:
        """Return whether there was a further bucket, and what the sender made of it."""
        if (bucket := await anext(required(self._buckets), None)) is None:
            return False, None
        packed = await compute(sender.pack_with_checksums, bucket) if sender else None
        bucket.clear()  # or the backend's iterator would hold these tensors while it gathers the next
        return True, packed

    async def close(self) -> None:
        self.set_sender(None)
        while self._policies:
            await self._policies.pop().close()


def _for_the_driver(scores: Scores, batch: Batch) -> Scores:
    """Leave out what the driver does not read, and mark as bulk what it only passes on."""
    if reduce := batch.reduce_scores:
        pairs = zip(scores.values, batch.samples, strict=True)
        scores = replace(scores, values=[reduce(rows, sample) if rows.ndim > 1 else rows for rows, sample in pairs])
    if batch.top_k:
        ids = [as_bulk(rows) for rows in required(scores.top_k_ids)]
        logprobs = [as_bulk(rows) for rows in required(scores.top_k_logprobs)]
        scores = replace(scores, top_k_ids=ids, top_k_logprobs=logprobs)
    return scores
