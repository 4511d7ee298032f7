"""Carries the policy's weights to the engines, a bucket at a time, and checks that each arrived."""

import logging
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from rlx.config.layout import Layout
from rlx.errors import RankLostError, RunError, UserError
from rlx.generation import transports
from rlx.generation.base import BucketHandle, EngineCapabilities, WeightUpdate, collectives
from rlx.policy.client import PolicyClient
from rlx.process.concurrency import collective
from rlx.process.worker import Handle, WorkerDiedError

log = logging.getLogger(__name__)

_SMALLEST_BUCKET_BYTES, _CPU_BUCKET_BYTES, _LARGEST_BUCKET_BYTES = 64 * 2**20, 256 * 2**20, 2 * 2**30


def choose_transport(wanted: str, layout: Layout, embedded: bool = False, theirs: str | None = None) -> str:
    """`theirs` is the engines' library for collectives, once that is known."""
    obstacles, device = {}, layout.device
    if not set(layout.workers) <= set(layout.ranks) or sys.platform != "linux":
        obstacles["shared"] = "Linux, and a training rank on the device of every engine"
    if device == "cuda" and layout.ranks[0] in layout.workers:
        obstacles["collective"] = "engines on other GPUs than the policy's"
    elif theirs and theirs != (ours := collectives(device)):
        obstacles["collective"] = (
            f"one version at both ends, and the policy has {ours} and the engines {theirs} "
            "(docs/install.md lists the versions that agree)"
        )
    if wanted in obstacles:
        raise UserError(f"cluster.weight_sync={wanted} needs {obstacles[wanted]}. Set it to auto.")
    if wanted != "auto":
        return wanted
    if theirs and len(obstacles) == 2:
        log.warning("Weights travel through files, which is slower. A broadcast needs %s.", obstacles["collective"])
    return "direct" if embedded else next(name for name in ("shared", "collective", "files") if name not in obstacles)


def bucket_bytes(free: int, total: int) -> int:
    """The size of a bucket for a GPU with so many bytes. Larger buckets take fewer round trips.

    A sender holds a bucket twice, and so does an engine. Both must fit into what is free on a GPU that they share, and
    an engine with GPUs of its own has only the part of them that its weights and cache leave.
    """
    return max(min(free // 8, total // 64, _LARGEST_BUCKET_BYTES), _SMALLEST_BUCKET_BYTES)


class WeightSync:
    def __init__(
        self,
        policy: PolicyClient,
        layout: Layout,
        needs: EngineCapabilities,
        transport: str,
        folder: Path,
        bucket_mb: float | None,
    ) -> None:
        if needs.obstacle:
            raise UserError(needs.obstacle)
        self._policy, self._ranks, self._transport, self._folder = policy, policy.ranks, transport, folder
        self._bucket_mb, self._device, self._as_checkpoint = bucket_mb, layout.device, needs.checkpoint
        # For each worker of each engine, the rank that sends to it.
        self._sources = [
            [layout.ranks.index(place) if transport == "shared" else 0 for place in places]
            for places in layout.replicas
        ]
        self._span = len(layout.replicas[0])
        self._connected: dict[int, Handle] = {}  # the engines that the senders were set up for

    async def send(self, engines: Mapping[int, Handle], frozen_too: bool) -> None:
        async with self._ranks.turn:  # so that no optimizer step falls between two buckets
            connected, self._connected = self._connected, {}  # a failure leaves the senders unusable
            sources = {rank for index in engines for rank in self._sources[index]}
            if connected != engines:
                sender = self._sender(len(engines) * self._span)
                await self._ranks.call_each(
                    "set_sender", [(sender if rank in sources else None,) for rank in sorted(self._ranks.handles)]
                )
            selection = "checkpoint" if self._as_checkpoint else "all" if frozen_too else "trained"
            await self._ranks.call(
                "begin_sync", self._policy.number, await self._bucket_bytes(), selection, sources != {0}
            )
            first = True
            while (packed := await self._ranks.call("next_parcel"))[0]:
                await self._deliver(engines, packed, first)
                first = False
            self._connected = dict(engines)

    async def _bucket_bytes(self) -> int:
        if self._bucket_mb is not None:
            return int(self._bucket_mb * 2**20)
        if self._device == "cpu":
            return _CPU_BUCKET_BYTES
        return min(bucket_bytes(free, total) for free, total in await self._ranks.call("gpu_memory"))

    def _sender(self, receivers: int) -> Callable[[], transports.Sender]:
        if self._transport == "collective":
            return partial(transports.Broadcast, self._ranks.address, receivers)
        if self._transport == "files":
            return partial(transports.Files, self._folder)
        return transports.Shared if self._transport == "shared" else transports.Direct

    async def _deliver(
        self, engines: Mapping[int, Handle], packed: list[tuple[BucketHandle, dict[str, int]]], first: bool
    ) -> None:
        calls = [
            engine.call(
                "load_weights",
                WeightUpdate([packed[rank][0] for rank in self._sources[index]], number * self._span, first),
            )
            for number, (index, engine) in enumerate(engines.items())
        ]
        sending = [self._ranks.call_one(0, "send")] if self._transport == "collective" else []
        outcomes = await collective([*calls, *sending])
        for kind in (RankLostError, WorkerDiedError, RunError, Exception):  # the cause before its echoes
            if error := next((outcome for outcome in outcomes if isinstance(outcome, kind)), None):
                raise error
        for (index, engine), found in zip(engines.items(), outcomes, strict=False):
            sent = packed[self._sources[index][0]][1]
            if wrong := [name for name in sent if any(own.get(name) != sent[name] for own in found)]:
                raise RunError(
                    f"The weight sync did not take effect: {len(wrong)} of {len(sent)} tensors in {engine.name} differ "
                    f"from the policy's, such as {wrong[0]}. The run stops rather than learn from stale samples. "
                    f"The transport was {self._transport}; resume with another cluster.weight_sync, such as files."
                )
