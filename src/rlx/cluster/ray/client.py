"""Calls the object that a Ray actor holds. The driver has a client for each actor, and so do rollout workers."""

import asyncio
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import ray

from rlx.cluster.ray.actor import CallId, ChildDiedError
from rlx.cluster.ray.serialization import Message, ObjectPart, SentByRay, pack, unpack_result
from rlx.errors import RunError, first_line
from rlx.process.calls import call as call_in_thread
from rlx.process.messages import describe_arguments
from rlx.process.worker import WorkerDiedError


@dataclass
class _Sent:
    """This is a call that Ray has taken."""

    begun: Any  # a reference, so Ray delivers whatever is given it only after the round has begun
    place: int
    answer: Any
    bulk: Any


@dataclass
class _Round:
    """A round is the calls that were made in one turn of the event loop."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    calls: list[Message] = field(default_factory=list)
    sending: "asyncio.Task[list[_Sent]] | None" = None


class ActorClient(SentByRay):
    """A client is a `Handle` that another actor can be sent. It learns of a death only from its own calls."""

    excused: Collection[str] = ()

    def __init__(self, name: str, where: str, actor: Any) -> None:
        self.name = name
        self._where = where
        self._actor = actor
        self._round: _Round | None = None
        self._received: list[CallId] = []  # since the last round
        self._death: WorkerDiedError | None = None
        self._died = asyncio.Event()
        self._waiting: dict[asyncio.Future[Any], str] = {}  # the method of each call in progress

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorClient, (self.name, self._where, self._actor)

    @property
    def alive(self) -> bool:
        return self._death is None

    async def call(self, method: str, *args: Any) -> Any:
        if self._death:
            raise self._death
        message = pack((method, args), describe_arguments(method, self.name))
        if self._round is None:
            self._round = _Round()
            self._round.sending = asyncio.create_task(self._send(self._round))
        this_round, place = self._round, len(self._round.calls)
        assert this_round.sending
        this_round.calls.append(message)
        del message  # which may be large, and is soon in the object store
        answering = asyncio.create_task(self._answer(this_round.sending, place))
        self._waiting[answering] = method
        try:
            await asyncio.wait([answering])
        except asyncio.CancelledError:
            answering.cancel()
            this_round.sending.add_done_callback(lambda sending: self._cancel(sending, place))
            raise
        finally:
            del self._waiting[answering]
        if answering.cancelled():
            raise await self.death()
        self._received.append((this_round.id, place))
        result, error = answering.result()
        if isinstance(error, ChildDiedError):
            self._note_death(str(error))
            raise await self.death()
        if error:
            raise error
        return result

    async def share(self, value: Any) -> ObjectPart:
        """Put the value into the object store, from which each node fetches it once."""
        message = pack([value], f"A value for the {self.name}")
        putting = asyncio.create_task(call_in_thread(lambda: [ray.put(message)]))  # a bare reference would be awaited
        self._waiting[putting] = "arguments"
        try:
            await asyncio.wait([putting])
        finally:
            del self._waiting[putting]
            putting.cancel()
        if putting.cancelled():
            raise await self.death()
        try:
            return ObjectPart(putting.result()[0], 0)
        except (ray.exceptions.RayError, OSError) as error:
            raise RunError(
                f"Ray's object store did not take {len(message.pickled) / 1e6:,.0f} MB: {first_line(error)}\n"
                "Check that Ray runs on the driver's node, and that /dev/shm and /tmp there have room."
            ) from None

    async def death(self) -> WorkerDiedError:
        await self._died.wait()
        assert self._death
        return self._death

    async def close(self) -> None:
        """Give up the calls in progress. The actor is its owner's to end."""
        self._note_death(f"The {self.name} ({self._where}) was closed.")

    async def _send(self, this_round: _Round) -> list[_Sent]:
        self._round = None
        calls, this_round.calls = this_round.calls, []
        received, self._received = self._received, []

        def submit() -> list[_Sent]:
            begun = self._actor.begin.remote(this_round.id, calls, received)
            results = (self._actor.result.remote(begun, place) for place in range(len(calls)))
            return [_Sent(begun, place, *references) for place, references in enumerate(results)]

        # Large arguments go through the node's object store, and a frozen one must not hold up the event loop.
        return await call_in_thread(submit)

    async def _answer(self, sending: "asyncio.Task[list[_Sent]]", place: int) -> tuple[Any, BaseException | None]:
        try:
            sent = (await asyncio.shield(sending))[place]
            answer, bulk = sent.answer, sent.bulk
            sent.answer = sent.bulk = None  # or the longest call of the round would keep them in the object store
            return unpack_result(await answer, bulk)
        except ray.exceptions.RayError as error:
            self._note_failure(error)
            return None, self._death

    def _cancel(self, sending: "asyncio.Task[list[_Sent]]", place: int) -> None:
        if self.alive and not sending.cancelled() and not sending.exception() and ray.is_initialized():
            self._actor.cancel.remote(sending.result()[place].begun, place)

    def _note_failure(self, error: Exception) -> None:
        """The object's own errors come as answers, so any error of Ray's means that it has gone."""
        reason = str(error).strip().splitlines()[-1].rpartition("Worker exit detail: ")[2].removeprefix("\\t").strip()
        self._note_death(
            f"The {self.name} ({self._where}) has died. Its own error, if any, is above; without one, memory may have "
            f"run out. Ray says: {reason.partition('. ')[0].rstrip('.')}."
        )

    def _note_death(self, message: str) -> None:
        if self._death is None:
            self._death = WorkerDiedError(message)
            self._died.set()
            for waiting in self._waiting:
                waiting.cancel()
