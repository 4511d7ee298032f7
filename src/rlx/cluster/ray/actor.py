"""The Ray actor that holds one of a run's objects, in its own process or in a child."""

import asyncio
import itertools
import os
import sys
from typing import Any

import numpy as np
import ray

from rlx.bulk import answering_through_object_store
from rlx.cluster.ray.serialization import Message, pack, unpack_arguments
from rlx.process import progress
from rlx.process.limits import raise_open_file_limit
from rlx.process.link import Child, Launch
from rlx.process.messages import CREATE, SerializationError, describe_error, describe_result, portable
from rlx.process.serve import invoke
from rlx.process.stall_watch import Vitals
from rlx.process.worker import Worker, WorkerDiedError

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
    """

    def __init__(self, launch: Launch, keeps_child: bool) -> None:
        self._launch = launch
        self._keeps_child = keeps_child
        self._target: Any = None
        self._child: Worker | None = None
        self._numbers = itertools.count()
        self._calls: dict[tuple[int, int], asyncio.Task[Answer]] = {}  # by their round, and their place in it
        self._methods: dict[asyncio.Task[Any] | None, str] = {}  # of the calls in progress
        self._answers = 0

    def __repr__(self) -> str:
        """Ray shows this in front of each line that the actor prints."""
        return self._launch.name

    async def prepare(self) -> int:
        """Set the process up, before anything imports torch, and return its pid."""
        launch = self._launch
        restore_home()
        raise_open_file_limit()
        if self._keeps_child:
            self._child = Worker(launch.name, await Child.spawn(launch))
        else:
            _enter(launch)
        return os.getpid()

    async def begin(self, calls: list[Message]) -> int:
        """Start these calls together and in order, and return the number of their round."""
        unpacked = await asyncio.gather(*map(unpack_arguments, calls), return_exceptions=True)
        number = next(self._numbers)
        for place, call in enumerate(unpacked):
            self._calls[number, place] = asyncio.create_task(self._answer(call))
        return number

    @ray.method(num_returns=2)  # type: ignore[untyped-decorator]
    async def result(self, number: int, place: int) -> Answer | tuple[None, None]:
        task = self._calls[number, place]
        await asyncio.wait([task])
        del self._calls[number, place]
        return (None, None) if task.cancelled() else task.result()

    async def cancel(self, number: int, place: int) -> None:
        if task := self._calls.get((number, place)):
            task.cancel()

    async def vitals(self) -> Vitals:
        if self._child:
            return self._child.vitals()
        return Vitals(frozenset(self._methods.values()), (self._answers, progress.count()))

    async def ending(self) -> str:
        """Wait for the child's end, and describe it. Without a child, this call ends only with the actor."""
        return str(await (self._child.death() if self._child else asyncio.Future[WorkerDiedError]()))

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
