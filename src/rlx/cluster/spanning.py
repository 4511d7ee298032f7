"""An engine that spans nodes has a process on each. This module makes them one engine to the driver."""

import asyncio
import operator
from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from rlx.errors import BroadcastError, RunError
from rlx.process.concurrency import cancel, gather
from rlx.process.worker import Handle, WorkerDiedError

_ECHO_SECONDS = 20.0  # for news of a death, after an error that it may have caused


@dataclass(frozen=True)
class EnginePart:
    """This tells a process which part of a spanning engine it is. The first part leads, and the others follow."""

    node_rank: int
    addresses: tuple[str, ...]  # of all the engine's nodes, in order


class SpanningHandle:
    """This is the handle of an engine that spans nodes. When any part dies, the others are killed.

    `leader` takes the calls, and drives the workers of all nodes through the engine's own channels. A follower only
    keeps its node's workers. So a follower that freezes shows as a stall of the leader.
    """

    def __init__(self, leader: Handle, followers: Sequence[Handle]) -> None:
        self.name = leader.name
        self.leader = leader
        self._parts = [leader, *followers]
        self._death = asyncio.create_task(self._end_together())

    @classmethod
    async def start(cls, starting: Sequence[Awaitable[Handle]]) -> Self:
        """Await the start of each part's process, the leader's first. If one fails, none is left running."""
        tasks = [asyncio.ensure_future(part) for part in starting]
        try:
            leader, *followers = await gather(*tasks)
        except BaseException:
            await gather(*(task.result().close() for task in tasks if not task.cancelled() and not task.exception()))
            raise
        return cls(leader, followers)

    def __reduce__(self) -> tuple[Any, ...]:
        """A rollout worker is sent the leader's handle alone, which dies with any other part."""
        return operator.getitem, ([self.leader], 0)

    @property
    def excused(self) -> Collection[str]:
        return self.leader.excused

    @excused.setter
    def excused(self, methods: Collection[str]) -> None:
        self.leader.excused = methods

    @property
    def alive(self) -> bool:
        return all(part.alive for part in self._parts)

    async def call(self, method: str, *args: Any) -> Any:
        try:
            return await (self._start_parts() if method == "start" else self.leader.call(method, *args))
        except BroadcastError:  # all its workers have answered, and the sync waits to begin again
            raise
        except RunError:
            # The part that is left often fails before the driver hears of the one that has died.
            await asyncio.wait([self._death], timeout=_ECHO_SECONDS)
            if self.alive:
                raise
        raise await self.death()

    async def share(self, value: Any) -> Any:
        return await self.leader.share(value)

    async def death(self) -> WorkerDiedError:
        """Waits until all parts have ended, and so have freed their devices. It names the one that died first."""
        return await asyncio.shield(self._death)

    async def close(self) -> None:
        await gather(*(part.close() for part in self._parts))
        await self.death()

    async def _start_parts(self) -> Any:
        port = await self.leader.call("rendezvous_port")
        capabilities = await gather(*(part.call("start", port) for part in self._parts))
        return capabilities[0]

    async def _end_together(self) -> WorkerDiedError:
        deaths = [asyncio.create_task(part.death()) for part in self._parts]
        try:
            first = await next(asyncio.as_completed(deaths))
        finally:
            await cancel(deaths)
        await gather(*(part.close() for part in self._parts))
        return first
