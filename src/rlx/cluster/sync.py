"""Carries the policy's weights to the engines, a bucket at a time, and checks that each arrived."""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from rlx.cluster import transports
from rlx.cluster.ranks import RankedPolicy
from rlx.config.layout import Layout
from rlx.config.schema import Config
from rlx.errors import RankLostError, RunError, UserError
from rlx.process.together import collective
from rlx.process.worker import Handle, WorkerDiedError


def choose_transport(config: Config, layout: Layout, embedded: bool) -> str:
    wanted = config.cluster.weight_sync
    obstacles = {}
    if not set(layout.replicas) <= set(layout.ranks) or sys.platform != "linux":
        obstacles["shared"] = "Linux, and a training rank on the device of every engine"
    if layout.ranks[0].gpu is not None and layout.ranks[0] in layout.replicas:
        obstacles["collective"] = "engines on other GPUs than the policy's"
    if wanted in obstacles:
        raise UserError(f"cluster.weight_sync={wanted} needs {obstacles[wanted]}. Set it to auto.")
    if wanted != "auto":
        return wanted
    if embedded:
        return "direct"
    if config.generation.python:
        obstacles["collective"] = "one version of torch at both ends"
    return next(name for name in ("shared", "collective", "files") if name not in obstacles)


class WeightSync:
    def __init__(self, policy: RankedPolicy, layout: Layout, transport: str, folder: Path, bucket_mb: float) -> None:
        self._policy, self._ranks, self._transport, self._folder = policy, policy.ranks, transport, folder
        self._bucket_bytes = int(bucket_mb * 2**20)
        # For each engine, the rank that sends to it.
        self._sources = [layout.ranks.index(place) if transport == "shared" else 0 for place in layout.replicas]
        self._connected: dict[int, Handle] = {}  # the engines that the senders were set up for

    async def send(self, engines: Mapping[int, Handle], frozen_too: bool) -> None:
        async with self._ranks.turn:  # so that no optimizer step falls between two buckets
            connected, self._connected = self._connected, {}  # a failure leaves the senders unusable
            if connected != engines:
                sources = {self._sources[index] for index in engines}
                senders = [
                    (self._sender(len(engines)) if rank in sources else None,) for rank in sorted(self._ranks.handles)
                ]
                await self._ranks.call_each("set_sender", senders)
            await self._ranks.call("begin_sync", self._policy.number, self._bucket_bytes, frozen_too)
            while (packed := await self._ranks.call("next_parcel"))[0]:
                await self._deliver(engines, packed)
            self._connected = dict(engines)

    def _sender(self, receivers: int) -> Callable[[], transports.Sender]:
        if self._transport == "collective":
            return partial(transports.Broadcast, self._ranks.address, receivers)
        if self._transport == "files":
            return partial(transports.Files, self._folder)
        return transports.Shared if self._transport == "shared" else transports.Direct

    async def _deliver(self, engines: Mapping[int, Handle], packed: list[tuple[object, dict[str, int]]]) -> None:
        calls = [
            engine.call("load_weights", packed[self._sources[index]][0], receiver)
            for receiver, (index, engine) in enumerate(engines.items())
        ]
        sending = [self._ranks.call_one(0, "send")] if self._transport == "collective" else []
        outcomes = await collective([*calls, *sending])
        for kind in (RankLostError, WorkerDiedError, RunError, Exception):  # the cause before its echoes
            if error := next((outcome for outcome in outcomes if isinstance(outcome, kind)), None):
                raise error
        for (index, engine), found in zip(engines.items(), outcomes, strict=False):
            sent = packed[self._sources[index]][1]
            if wrong := [name for name in sent if found.get(name) != sent[name]]:
                raise RunError(
                    f"The weight sync did not take effect: {len(wrong)} of {len(sent)} tensors in {engine.name} differ "
                    f"from the policy's, such as {wrong[0]}. The run stops rather than learn from stale samples. "
                    f"The transport was {self._transport}; resume with another cluster.weight_sync, such as files."
                )
