"""Carries the policy's weights to the engines, a bucket at a time, and checks that each arrived."""

import itertools
import logging
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from rlx.config.layout import Layout
from rlx.errors import RankLostError, RunError, UserError
from rlx.generation import transports
from rlx.generation.base import EngineCapabilities, WeightUpdate, collectives
from rlx.policy.base import WeightSelection
from rlx.policy.client import PolicyClient
from rlx.process.concurrency import gather_outcomes
from rlx.process.worker import Handle, WorkerDiedError

log = logging.getLogger(__name__)

_SMALLEST_BUCKET_BYTES, _CPU_BUCKET_BYTES, _LARGEST_BUCKET_BYTES = 64 * 2**20, 256 * 2**20, 2 * 2**30


def choose_transport(
    wanted: str, layout: Layout, in_driver: bool = False, engine_collectives: str | None = None
) -> str:
    """Return the transport for `cluster.weight_sync`. `engine_collectives` is known once the engines have started."""
    missing = {}  # by transport, what it needs and this run lacks
    if not set(layout.workers) <= set(layout.ranks) or sys.platform != "linux":
        missing["shared"] = "Linux, and a training rank on the device of every engine"
    if layout.device == "cuda" and layout.ranks[0] in layout.workers:
        missing["collective"] = "engines on other GPUs than the policy's"
    elif engine_collectives and engine_collectives != collectives(layout.device):
        missing["collective"] = (
            f"one version at both ends, and the policy has {collectives(layout.device)} and the engines "
            f"{engine_collectives} (docs/install.md lists the versions that agree)"
        )
    if wanted in missing:
        raise UserError(f"cluster.weight_sync={wanted} needs {missing[wanted]}. Set it to auto.")
    if wanted != "auto":
        return wanted
    fastest = next(transport for transport in ("shared", "collective", "files") if transport not in missing)
    if engine_collectives and fastest == "files":
        log.warning("Weights travel through files, which is slower. A broadcast needs %s.", missing["collective"])
    return "direct" if in_driver else fastest


def bucket_bytes(free: int, total: int) -> int:
    """Return the size of a bucket for a GPU with so many bytes. Larger buckets take fewer round trips.

    A sender holds a bucket twice, and so does an engine. Both must fit into what is free on a GPU that they share, and
    an engine with GPUs of its own has only the part of them that its weights and cache leave.
    """
    return max(min(free // 8, total // 64, _LARGEST_BUCKET_BYTES), _SMALLEST_BUCKET_BYTES)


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
    ) -> None:
        if capabilities.unsupported_reason:
            raise UserError(capabilities.unsupported_reason)
        self._model_id = policy.model_id
        self._ranks = policy.ranks
        self._transport = transport
        self._folder = folder
        self._bucket_mb = bucket_mb
        self._device = layout.device
        self._as_checkpoint = capabilities.checkpoint
        # For each worker of each engine, the rank that sends to it.
        self._source_ranks = [
            [layout.ranks.index(device) if transport == "shared" else 0 for device in devices]
            for devices in layout.replicas
        ]
        self._workers_per_engine = len(layout.replicas[0])
        self._connected: dict[int, Handle] = {}  # the engines that the senders were set up for

    async def send(self, engines: Mapping[int, Handle], frozen_too: bool) -> None:
        """Send the weights to these paused engines. One that slept has lost the frozen weights too."""
        ranks = self._ranks
        async with ranks.lock:  # so that no optimizer step falls between two buckets
            connected, self._connected = self._connected, {}  # a failure leaves the senders unusable
            sources = {rank for index in engines for rank in self._source_ranks[index]}
            if connected != engines:
                sender = self._sender(receivers=len(engines) * self._workers_per_engine)
                await ranks.call_each(
                    "set_sender", [(sender if rank in sources else None,) for rank in sorted(ranks.handles)]
                )
            every_rank = sources != {0}
            size = await self._bucket_bytes()
            await ranks.call("begin_sync", self._model_id, size, self._selection(frozen_too), every_rank)
            for bucket_number in itertools.count():
                has_bucket, packed_by_rank = zip(*await ranks.call("pack_next_bucket"), strict=True)
                if not has_bucket[0]:
                    break
                await self._deliver(engines, packed_by_rank, is_first=bucket_number == 0)
            self._connected = dict(engines)

    def _selection(self, frozen_too: bool) -> WeightSelection:
        if self._as_checkpoint:
            return "checkpoint"
        return "all" if frozen_too else "trained"

    async def _bucket_bytes(self) -> int:
        if self._bucket_mb is not None:
            return int(self._bucket_mb * 2**20)
        if self._device == "cpu":
            return _CPU_BUCKET_BYTES
        return min(bucket_bytes(free, total) for free, total in await self._ranks.call("gpu_memory"))

    def _sender(self, receivers: int) -> Callable[[], transports.Sender]:
        if self._transport == "collective":
            return partial(transports.BroadcastSender, self._ranks.address, receivers)
        if self._transport == "files":
            return partial(transports.FileSender, self._folder)
        return transports.SharedMemorySender if self._transport == "shared" else transports.DirectSender

    async def _deliver(
        self, engines: Mapping[int, Handle], packed_by_rank: Sequence[transports.PackedBucket], is_first: bool
    ) -> None:
        """Have each engine load one bucket, and compare its checksums with the sender's."""
        calls = []
        for position, (index, engine) in enumerate(engines.items()):
            handles = [packed_by_rank[rank].handle for rank in self._source_ranks[index]]
            update = WeightUpdate(handles, receiver=position * self._workers_per_engine, first=is_first)
            calls.append(engine.call("load_weights", update))
        if self._transport == "collective":
            calls.append(self._ranks.call_one(0, "send"))
        outcomes = await gather_outcomes(calls)
        for kind in (RankLostError, WorkerDiedError, RunError, Exception):  # the cause before its echoes
            if error := next((outcome for outcome in outcomes if isinstance(outcome, kind)), None):
                raise error

        for (index, engine), loaded_by_worker in zip(engines.items(), outcomes, strict=False):
            sent = packed_by_rank[self._source_ranks[index][0]].checksums
            wrong = [name for name in sent if any(loaded.get(name) != sent[name] for loaded in loaded_by_worker)]
            if wrong:
                raise RunError(
                    f"The weight sync did not take effect: {len(wrong)} of {len(sent)} tensors in {engine.name} differ "
                    f"from the policy's, such as {wrong[0]}. The run stops rather than learn from stale samples. "
                    f"The transport was {self._transport}; resume with another cluster.weight_sync, such as files."
                )
