"""Carries the policy's weights to the engines, a bucket at a time, and checks that each arrived.

A sync goes in rounds. In each, the ranks send one bucket and gather the next, while the engines receive it.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlx.config.layout import Layout
from rlx.config.memory.sync import CPU_BUCKET_BYTES, bucket_bytes
from rlx.errors import BroadcastError, RunError, UserError
from rlx.generation.base import EngineCapabilities, WeightUpdate
from rlx.generation.transport_choice import sender_factory
from rlx.generation.transports import PackedBucket
from rlx.policy.base import WeightSelection
from rlx.policy.client import PolicyClient
from rlx.policy.worker import SyncPlan, SyncRound
from rlx.process.concurrency import cancel
from rlx.process.worker import Handle, WorkerDiedError

log = logging.getLogger(__name__)


class WeightSync:
    """The weight sync, which NeMo-RL calls the refit, directs ranks and engines. No weight passes through it."""

    def __init__(
        self,
        policy: PolicyClient,
        layout: Layout,
        capabilities: EngineCapabilities,
        transport: str,
        folder: Path,
        bucket_mb: float | None,
        stall_timeout: float | None = None,
    ) -> None:
        if capabilities.unsupported_reason:
            raise UserError(capabilities.unsupported_reason)
        self.bytes_sent = 0  # in all syncs so far; a bucket counts once, however many engines get it
        self._model_id = policy.model_id
        self._ranks = policy.ranks
        self._transport = transport
        self._new_sender = sender_factory(transport, self._ranks.address, layout.device, folder, capabilities)
        self._bucket_mb = bucket_mb
        self._stall_timeout = stall_timeout
        self._device = layout.device
        self._shares_gpus = layout.colocated and layout.device == "cuda"
        self._as_checkpoint = capabilities.checkpoint
        # For each receiver of each engine, the rank that sends to it. An engine receives a delta once, for all workers.
        self._source_ranks = [
            [layout.ranks.index(device) if transport == "shared" else 0 for device in devices]
            for devices in (replica[:1] if transport == "delta" else replica for replica in layout.replicas)
        ]
        self._receivers_per_engine = len(self._source_ranks[0])
        self._senders: list[int] = []  # the ranks that have one
        self._connected: dict[int, Handle] = {}  # the engines that the senders were set up for
        self._at_baseline: dict[int, Handle] = {}  # the engines that have verified the weights that were last packed

    async def send(self, engines: Mapping[int, Handle], frozen_too: bool) -> None:
        """Send the weights to these paused engines. One that slept has lost the frozen weights too.

        If one dies, this raises WorkerDiedError once the ranks and the other engines are ready to begin again.
        """
        async with self._ranks.lock:  # so that no optimizer step falls between two buckets
            try:
                await self._send_once(engines, frozen_too)
            except BroadcastError as error:  # such as from an engine that died just after it had answered
                log.warning("A broadcast of the weights broke off, and begins again: %s", error)
                await self._send_again(engines, frozen_too)
            if self._shares_gpus:  # the engines' caches are about to need the memory that the buckets took
                await self._ranks.call("free_memory")

    async def _send_again(self, engines: Mapping[int, Handle], frozen_too: bool) -> None:
        try:
            await self._send_once(engines, frozen_too)
        except BroadcastError as error:
            raise RunError(
                f"A broadcast of the weights broke off twice, although no engine died: {error}\nCheck the network "
                "between the first training rank and the engines, and that a bucket crosses it within "
                "cluster.stall_timeout. cluster.weight_sync=files needs no broadcast."
            ) from None

    async def _send_once(self, engines: Mapping[int, Handle], frozen_too: bool) -> None:
        # A failure leaves the senders without a group, and nobody at their baseline.
        connected, self._connected = self._connected, {}
        at_baseline, self._at_baseline = self._at_baseline, {}
        plan = SyncPlan(
            self._model_id,
            await self._bucket_bytes(),
            self._selection(frozen_too),
            senders=await self._set_senders(engines),
            new_receivers=None if connected == engines else len(engines) * self._receivers_per_engine,
            dense=frozen_too or any(at_baseline.get(index) is not engine for index, engine in engines.items()),
        )
        await self._ranks.call("begin_sync", plan)
        try:
            baseline_has_moved = await self._send_buckets(engines, plan)
        except (WorkerDiedError, BroadcastError):
            await self._ranks.call("end_sync")
            raise
        await self._ranks.call("end_sync")
        self._connected = dict(engines)
        # A restarted engine is usually sent the very weights that the others have, and they keep their baseline.
        self._at_baseline = dict(engines) if baseline_has_moved else at_baseline | dict(engines)

    async def _set_senders(self, engines: Mapping[int, Handle]) -> list[int]:
        senders = sorted({rank for index in engines for rank in self._source_ranks[index]})
        if senders != self._senders:
            factories = [(self._new_sender if rank in senders else None,) for rank in sorted(self._ranks.handles)]
            await self._ranks.call_each("set_sender", factories)
            self._senders = senders
        return senders

    def _selection(self, frozen_too: bool) -> WeightSelection:
        if self._as_checkpoint:
            return "checkpoint"
        return "all" if frozen_too else "trained"

    async def _bucket_bytes(self) -> int:
        if self._bucket_mb is not None:
            return int(self._bucket_mb * 2**20)
        if self._device == "cpu":
            return CPU_BUCKET_BYTES
        return min(bucket_bytes(free, total) for free, total in await self._ranks.call("gpu_memory"))

    async def _send_buckets(self, engines: Mapping[int, Handle], plan: SyncPlan) -> bool:
        """Return whether any bucket moved the baseline of the deltas."""
        is_first, baseline_has_moved = True, False
        by_rank: list[SyncRound] = await self._ranks.call("sync_round", False, True)
        while by_rank[0].has_bucket:
            packed_by_rank = [answer.packed for answer in by_rank]
            packed = packed_by_rank[plan.senders[0]]
            baseline_has_moved |= packed.moves_baseline
            self.bytes_sent += packed.nbytes
            # A GPU may have no room for a tensor that is larger than a bucket beside the next such one.
            is_oversized = self._device != "cpu" and packed.nbytes > plan.bucket_bytes
            by_rank = await self._deliver(engines, packed_by_rank, is_first=is_first, is_oversized=is_oversized)
            if is_oversized:
                by_rank = await self._ranks.call("sync_round", False, True)
            is_first = False
        return baseline_has_moved

    async def _deliver(
        self,
        engines: Mapping[int, Handle],
        packed_by_rank: Sequence[PackedBucket],
        *,
        is_first: bool,
        is_oversized: bool,
    ) -> list[SyncRound]:
        """Run a round in which each engine gets one bucket, and compare its checksums with the sender's."""
        on_ranks = asyncio.ensure_future(self._ranks.call("sync_round", True, not is_oversized))
        on_engines = []
        for position, (index, engine) in enumerate(engines.items()):
            handles = [packed_by_rank[rank].handle for rank in self._source_ranks[index]]
            receiver = position * self._receivers_per_engine
            update = WeightUpdate(handles, receiver, first=is_first, is_oversized=is_oversized)
            on_engines.append(asyncio.ensure_future(engine.call("load_weights", update)))
        try:
            by_rank = await self._wait_for_round(on_ranks, on_engines)
        finally:
            _, *outcomes = await cancel([on_ranks, *on_engines])
        errors = [error for error in (by_rank[0].send_failure, *outcomes) if isinstance(error, BaseException)]
        if errors:
            raise _cause(errors)
        for (index, engine), found_by_worker in zip(engines.items(), outcomes, strict=True):
            self._verify(engine, packed_by_rank[self._source_ranks[index][0]].checksums, found_by_worker)
        return by_rank

    async def _wait_for_round(
        self, on_ranks: asyncio.Future[list[SyncRound]], on_engines: Sequence[asyncio.Future[Any]]
    ) -> list[SyncRound]:
        """Return the ranks' answers once every engine has answered or died.

        A broadcast is aborted at the first error, or after cluster.stall_timeout. That is before the stall watch ends
        a process that is alive but blocked. So those who only waited answer, and the watch ends the one that is stuck.
        """
        _, waiting = await asyncio.wait(
            [on_ranks, *on_engines], timeout=self._stall_timeout, return_when=asyncio.FIRST_EXCEPTION
        )
        ranks_have_failed = on_ranks.done() and on_ranks.exception()
        if waiting and not ranks_have_failed:
            await self._ranks.call_one(self._senders[0], "abort_sync")
        by_rank = await on_ranks
        await asyncio.wait(on_engines)
        return by_rank

    def _verify(self, engine: Handle, sent: dict[str, int], found_by_worker: list[dict[str, int]]) -> None:
        if wrong := [name for name in sent if any(found.get(name) != sent[name] for found in found_by_worker)]:
            raise RunError(
                f"The weight sync did not take effect: {len(wrong)} of {len(sent)} tensors in {engine.name} differ "
                f"from the policy's, such as {wrong[0]}. The run stops rather than learn from stale samples. "
                f"The transport was {self._transport}; resume with another cluster.weight_sync, such as files."
            )


def _cause(errors: list[BaseException]) -> BaseException:
    """Return the error of which the others are likely to be echoes."""
    deaths = [error for error in errors if isinstance(error, WorkerDiedError)]
    others = [error for error in errors if not isinstance(error, BroadcastError)]
    if others:
        return (deaths or others)[0]
    return BroadcastError("; ".join(sorted(set(map(str, errors)))))
