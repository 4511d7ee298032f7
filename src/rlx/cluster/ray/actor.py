"""The Ray actor that holds one of a run's objects, in its own process or in a child."""

import asyncio
import os
import sys
from typing import Any

import numpy as np
import ray

from rlx.bulk import answering_through_object_store
from rlx.cluster.ray.serialization import Message, pack, unpack_arguments
from rlx.errors import RunError
from rlx.process import progress
from rlx.process.limits import raise_open_file_limit
from rlx.process.link import Child, Launch
from rlx.process.messages import CREATE, SerializationError, describe_error, describe_result, portable
from rlx.process.serve import invoke
from rlx.process.stall_watch import Vitals
from rlx.process.worker import Worker, WorkerDiedError

CallId = tuple[str, int]  # its round, and its place in that
Answer = tuple[Message, list[np.ndarray] | None]  # a pair of result and error, and the result's bulk


class ChildDiedError(WorkerDiedError):
    """The actor's child has ended, and its object with it."""


def restore_home() -> None:
    """A Ray that rlx started has a scratch folder as its HOME, and the model cache is in the real one."""
    if home := os.environ.get("RLX_HOME"):
        os.environ["HOME"] = home


class Actor:
    """An actor answers the calls of any number of clients.

    Ray starts an async actor's calls in any order, and an engine's rounding depends on what it batches. So a client
    sends the calls of one turn of its loop to `begin`, and then asks for each `result` by itself.

    A client repeats a call whose connection broke, as happens while the driver is suspended. So no method here acts
    twice, and an answer is kept until the client says that it has it.
    """

    def __init__(self, launch: Launch, keeps_child: bool) -> None:
        self._launch = launch
        self._keeps_child = keeps_child
        self._target: Any = None
        self._child: Worker | None = None
        self._groups: list[int] = []
        self._beginning: dict[str, asyncio.Task[None]] = {}
        self._calls: dict[CallId, asyncio.Task[Answer]] = {}
        self._methods: dict[asyncio.Task[Any] | None, str] = {}  # of the calls in progress
        self._answers = 0

    def __repr__(self) -> str:
        """Ray shows this in front of each line that the actor prints."""
        return self._launch.name

    async def prepare(self) -> list[int]:
        """Set the process up, before anything imports torch. Return its process group, and that of any child."""
        launch = self._launch
        if not self._groups:
            restore_home()
            raise_open_file_limit()
            if os.getpgrp() != os.getpid():
                os.setpgrp()
            self._groups.append(os.getpid())
            if self._keeps_child:
                child = await Child.spawn(launch)
                self._child = Worker(launch.name, child)
                self._groups.append(child.pid)
            else:
                _enter(launch)
        return self._groups

    async def begin(self, round_id: str, calls: list[Message], received: list[CallId]) -> None:
        """Start these calls together and in order. `received` are earlier calls whose answers the client has."""
        for call_id in received:
            self._calls.pop(call_id, None)
        if round_id not in self._beginning:
            self._beginning[round_id] = asyncio.create_task(self._begin(round_id, calls))
        await self._beginning[round_id]

    @ray.method(num_returns=2)  # type: ignore[untyped-decorator]
    async def result(self, round_id: str, place: int) -> Answer | tuple[None, None]:
        self._beginning.pop(round_id, None)  # the client has heard that it began
        if not (task := self._calls.get((round_id, place))):
            return None, None
        await asyncio.wait([task])
        return (None, None) if task.cancelled() else task.result()

    async def cancel(self, round_id: str, place: int) -> None:
        if task := self._calls.pop((round_id, place), None):
            task.cancel()

    async def vitals(self) -> Vitals:
        if self._child:
            return self._child.vitals()
        return Vitals(frozenset(self._methods.values()), (self._answers, progress.count()))

    async def ending(self) -> str:
        """Wait for the child's end, and describe it. Without a child, this call ends only with the actor."""
        return str(await (self._child.death() if self._child else asyncio.Future[WorkerDiedError]()))

    async def _begin(self, round_id: str, calls: list[Message]) -> None:
        unpacked = await asyncio.gather(*map(unpack_arguments, calls), return_exceptions=True)
        for place, call in enumerate(unpacked):
            self._calls[round_id, place] = asyncio.create_task(self._answer(call))

    async def _answer(self, call: tuple[str, tuple[Any, ...]] | BaseException) -> Answer:
        name = self._launch.name
        try:
            if isinstance(call, BaseException):
                raise call
            method, args = call
            self._methods[asyncio.current_task()] = method
            with answering_through_object_store():
                result = await self._invoke(method, args)
            bulk: list[np.ndarray] = []
            return pack((result, None), describe_result(method, name), bulk), bulk or None
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # torch's CheckpointException is no Exception, and needs an answer too
            if isinstance(error, WorkerDiedError) and not isinstance(error, ChildDiedError):
                return _packed_error(RunError(str(error)), name), None  # or it would pass for this actor's death
            # The child has made its own errors portable.
            return _packed_error(error if self._child else portable(error), name), None
        finally:
            self._answers += 1
            self._methods.pop(asyncio.current_task(), None)

    async def _invoke(self, method: str, args: tuple[Any, ...]) -> Any:
        if self._child:
            try:
                return await self._child.call(method, *args)
            except WorkerDiedError as death:
                raise (death if self._child.alive else ChildDiedError(str(death))) from None
        if method != CREATE:
            return await invoke(self._target, method, args)
        [factory] = args
        self._target = factory()
        return None


def _packed_error(error: BaseException, name: str) -> Message:
    description = describe_error(error, name)
    try:
        return pack((None, error), description)
    except SerializationError as failure:  # which holds only text
        return pack((None, failure), description)


def _enter(launch: Launch) -> None:
    """Give this process the variables, the folder and the search path with which a child would have started."""
    variables = launch.environment()
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
    folder = launch.folder or os.getcwd()  # noqa: PTH109
    try:
        os.chdir(folder)
    except FileNotFoundError:
        raise launch.missing(folder) from None
    # Ray puts the driver's folder first, where a user's file would hide a library.
    search_path = [*filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    search_path += [entry for entry in sys.path if entry not in (folder, "")]
    sys.path[:] = dict.fromkeys([*search_path, folder])
