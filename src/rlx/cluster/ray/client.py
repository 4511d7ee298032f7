"""Calls the object that a Ray actor holds. The driver has a client for each actor, and so do rollout workers."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

import ray

from rlx.cluster.ray.actor import CallId, ChildDiedError
from rlx.cluster.ray.serialization import Message, ObjectPart, SentByRay, pack, unpack_result
from rlx.errors import RunError, first_line
from rlx.process.calls import call as call_in_thread
from rlx.process.messages import describe_arguments
from rlx.process.worker import WorkerDiedError
from rlx.records import required

T = TypeVar("T")

_RETRY_SECONDS = 0.2


async def repeating(send: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call of an actor for as long as the connection to it is broken. Its owner ends an actor that stays away.

    Ray's own retries would print a line for each call that an actor leaves behind, at the end of every run.
    """
    while True:
        with contextlib.suppress(ray.exceptions.ActorUnavailableError):
            return await send()
        await asyncio.sleep(_RETRY_SECONDS)


def cause_of_death(error: Exception) -> str:
    """Return what Ray's error says of an actor's end. Ray buries that in many lines of figures and advice."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        usage = first_line(error).partition(". ")[2]
        return f"Ray ended it, because its node ran out of host memory. {usage}."
    reason = str(error).strip().splitlines()[-1].rpartition("Worker exit detail: ")[2].removeprefix("\\t").strip()
    return (
        "Its own error, if any, is above; without one, memory may have run out. "
        f"Ray says: {reason.partition('. ')[0].rstrip('.')}."
    )


@dataclass
class _Round:
    """A round is the calls that were made in one turn of the event loop."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    calls: list[Message] = field(default_factory=list)
    sending: "asyncio.Task[None] | None" = None


class ActorClient(SentByRay):
    """A client is a `Handle` that another actor can be sent. It learns of a death only from its own calls."""

    excused: Collection[str] = ()

    def __init__(self, name: str, where: str, actor: Any) -> None:
        self.name = name
        self._where = where
        self._actor = actor
        self._round: _Round | None = None
        self._sending: set[asyncio.Task[None]] = set()
        self._cancelling: set[asyncio.Task[None]] = set()
        self._answers = 0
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
            self._round.sending = sending = asyncio.create_task(self._send(self._round))
            self._sending.add(sending)
            sending.add_done_callback(self._sending.discard)
        this_round, place = self._round, len(self._round.calls)
        this_round.calls.append(message)
        del message  # which may be large, and is soon in the object store
        answering = asyncio.create_task(self._answer(this_round, place))
        self._waiting[answering] = method
        try:
            await asyncio.wait([answering])
        except asyncio.CancelledError:
            answering.cancel()
            self._cancelling.add(cancelling := asyncio.create_task(self._cancel(this_round, place)))
            cancelling.add_done_callback(self._cancelling.discard)
            raise
        finally:
            del self._waiting[answering]
        if answering.cancelled():
            raise await self.death()
        self._received.append((this_round.id, place))
        self._answers += 1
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
                f"Ray's object store did not take {message.size / 1e6:,.0f} MB: {first_line(error)}\n"
                "Check that Ray runs on the driver's node, and that /dev/shm and /tmp there have room."
            ) from None

    async def death(self) -> WorkerDiedError:
        await self._died.wait()
        assert self._death
        return self._death

    async def close(self) -> None:
        """Give up the calls in progress. The actor is its owner's to end."""
        self._note_death(f"The {self.name} ({self._where}) was closed.")

    async def _send(self, this_round: _Round) -> None:
        self._round = None
        calls, this_round.calls = this_round.calls, []
        received, self._received = self._received, []

        async def begin() -> None:
            # Large arguments go through the node's object store, and a frozen one must not hold up the event loop.
            [begun] = await call_in_thread(lambda: [self._actor.begin.remote(this_round.id, calls, received)])
            await begun

        try:
            await repeating(begin)
        except ray.exceptions.RayError as error:
            self._note_failure(error)

    async def _answer(self, this_round: _Round, place: int) -> tuple[Any, BaseException | None]:
        async def result() -> tuple[Any, BaseException | None]:
            answer, bulk = self._actor.result.remote(this_round.id, place)
            return unpack_result(await answer, bulk)

        await asyncio.shield(required(this_round.sending))
        try:
            return await repeating(result)
        except ray.exceptions.RayError as error:
            self._note_failure(error)
            return None, self._death

    async def _cancel(self, this_round: _Round, place: int) -> None:
        await asyncio.wait([required(this_round.sending)])
        if self.alive and ray.is_initialized():
            with contextlib.suppress(ray.exceptions.RayError):  # the call has ended with the actor
                await repeating(lambda: self._actor.cancel.remote(this_round.id, place))

    def _note_failure(self, error: Exception) -> None:
        """The object's own errors come as answers, so any error of Ray's means that it has gone."""
        self._note_death(f"The {self.name} ({self._where}) has died. {cause_of_death(error)}")

    def _note_death(self, message: str) -> None:
        if self._death is None:
            self._death = WorkerDiedError(message)
            self._died.set()
            for waiting in [*self._waiting, *self._sending, *self._cancelling]:
                waiting.cancel()
