"""Runs sandboxes on the nodes of a cluster.

One process on each node starts their servers, and passes calls on to them.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlx.config.envs import SandboxConfig
from rlx.process.worker import Handle, StartWorker, WorkerDiedError
from rlx.sandbox.base import SandboxLostError
from rlx.sandbox.local import LocalServer
from rlx.sandbox.workspace import Server


class SandboxNode:
    """This is the driver's side of one node.

    If the process there dies, its episodes fail, and the next gets a new one.
    """

    def __init__(self, config: SandboxConfig, private: Sequence[Path], start: StartWorker) -> None:
        self._start = partial(start, "sandbox host", partial(_Servers, config, private))
        self._worker: Handle | None = None
        self._starting = asyncio.Lock()  # each holder's episode has a watchdog
        self._numbers = itertools.count()

    async def start_server(self, image: str | None) -> Server:
        async with self._starting:
            if not (self._worker and self._worker.alive):
                self._worker = await self._start()
        server = _HostedServer(self._worker, next(self._numbers))
        try:
            await server.ask("start", image)
        except BaseException:
            await server.close()
            raise
        return server


class _HostedServer:
    """This is the driver's handle on one sandbox server on another node."""

    def __init__(self, worker: Handle, number: int) -> None:
        self._worker = worker
        self._number = number

    async def call(self, method: str, arguments: list[Any], seconds: float) -> Any:
        return await self.ask("call", method, arguments, seconds)

    async def close(self) -> None:
        with contextlib.suppress(WorkerDiedError):  # which has ended the server too
            await self._worker.call("close", self._number)

    async def ask(self, method: str, *args: Any) -> Any:
        try:
            answer = await self._worker.call(method, self._number, *args)
        except WorkerDiedError as death:  # not the model's doing, and not the end of the run
            raise RuntimeError(str(death)) from None
        if isinstance(answer, Exception):
            raise answer
        return answer


class _Servers:
    """These are the sandbox servers of one node, as its process holds them.

    A sandbox's own errors go back as answers, so that they keep their kind.
    """

    def __init__(self, config: SandboxConfig, private: Sequence[Path]) -> None:
        self._config = config
        self._private = private
        self._servers: dict[int, LocalServer] = {}

    async def start(self, number: int, image: str | None) -> Exception | None:
        try:
            self._servers[number] = await LocalServer.start(self._config, self._private, image)
        except (RuntimeError, OSError) as error:
            return error
        return None

    async def call(self, number: int, method: str, arguments: list[Any], seconds: float) -> Any:
        try:
            return await self._servers[number].call(method, arguments, seconds)
        except SandboxLostError as error:
            return error

    async def close(self, number: int) -> None:
        if server := self._servers.pop(number, None):
            await server.close()
