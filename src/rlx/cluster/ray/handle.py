"""The driver's handle on a Ray actor that it has started: it calls the actor, watches it for stalls, and ends it."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import ray

from rlx.cluster.ray.client import ActorClient, repeating
from rlx.process import progress
from rlx.process.concurrency import cancel
from rlx.process.stall_watch import Vitals, beat_seconds, wait_for_stall
from rlx.process.worker import WorkerDiedError

_HEARTBEAT = "heartbeat"


class RayHandle(ActorClient):
    """This is the handle of an actor's owner. It sees the calls of all the actor's clients, through heartbeats."""

    def __init__(
        self,
        name: str,
        where: str,
        actor: Any,
        *,
        stall_timeout: float,
        is_stopped: Callable[[], bool],
        kill: Callable[[], Awaitable[None]],
    ) -> None:
        super().__init__(name, where, actor)
        self._kill = kill
        self._vitals = Vitals()
        self._vitals_time = time.monotonic()
        watches = [self._watch_for_ending()]
        if math.isfinite(stall_timeout):
            watches += [self._ask_for_heartbeats(stall_timeout), self._watch_for_stall(stall_timeout, is_stopped)]
        self._life = asyncio.create_task(self._kill_after_death([asyncio.create_task(watch) for watch in watches]))

    async def death(self) -> WorkerDiedError:
        """This returns once the process has gone too, so that its successor finds the GPU empty."""
        await asyncio.shield(self._life)
        return await super().death()

    async def close(self) -> None:
        """Kill the actor, whatever it is doing."""
        await super().close()
        await self.death()

    def note_lost_node(self, cause: str) -> None:
        self._note_death(f"The {self.name} ({self._where}) was lost with its node, {cause}")

    async def _kill_after_death(self, watches: list[asyncio.Task[None]]) -> None:
        try:
            await self._died.wait()
        finally:
            await cancel(watches)
        await self._kill()

    async def _watch_for_ending(self) -> None:
        try:
            self._note_death(await repeating(self._actor.ending.remote))
        except ray.exceptions.RayError as error:
            self._note_failure(error)

    async def _ask_for_heartbeats(self, stall_timeout: float) -> None:
        while True:
            try:
                vitals = await repeating(self._actor.vitals.remote)
            except ray.exceptions.RayError as error:
                self._note_failure(error)
                return
            if vitals.activity != self._vitals.activity:
                progress.tick()
            self._vitals, self._vitals_time = vitals, time.monotonic()
            await asyncio.sleep(beat_seconds(stall_timeout))

    async def _watch_for_stall(self, stall_timeout: float, is_stopped: Callable[[], bool]) -> None:
        def vitals() -> Vitals:
            """An actor that is frozen cannot say who waits for it, so an overdue heartbeat counts as a call."""
            silent_seconds = time.monotonic() - self._vitals_time
            methods = self._vitals.methods | set(self._waiting.values())
            if silent_seconds > 2 * beat_seconds(stall_timeout) and methods <= set(self.excused):
                methods |= {_HEARTBEAT}
            activity = self._vitals.activity, self._answers  # an answer counts before the next heartbeat tells of it
            return Vitals(methods, activity, self._vitals.silent_seconds + silent_seconds)

        stall = await wait_for_stall(stall_timeout, vitals, lambda: self.excused, is_stopped)
        self._note_death(f"The {self.name} ({self._where}) {stall}")
