"""Hands out sandboxes, no more at a time on each node than the config allows."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlx.config.envs import SandboxConfig
from rlx.config.workers import WorkerLimit, WorkerPlace
from rlx.errors import UserError
from rlx.process.concurrency import gather
from rlx.process.worker import StartWorker
from rlx.sandbox.base import Sandbox, SandboxLostError
from rlx.sandbox.commands import NO_SANDBOX
from rlx.sandbox.hosts import SandboxNode
from rlx.sandbox.local import LocalServer
from rlx.sandbox.mounts import private_paths
from rlx.sandbox.workspace import Server, Workspace

log = logging.getLogger(__name__)

_RESTART_SECONDS = 120.0
_ALONE = WorkerPlace()

Waiting = Callable[[], AbstractContextManager[None]]


class Sandboxes:
    """This pool opens each sandbox on the node that has the fewest, and makes callers wait when all nodes are full."""

    def __init__(self, config: SandboxConfig) -> None:
        if (config.backend == "remote") != bool(config.url):
            raise UserError("env.sandbox.backend=remote and env.sandbox.url go together. Set both or neither.")
        self._config = config
        self._patience = 0.0
        self.run_on((), ())

    def run_on(self, nodes: Sequence[StartWorker], run_paths: Iterable[Path], place: WorkerPlace = _ALONE) -> None:
        """Run sandboxes on these nodes, or on this machine if there are none.

        They see neither the project nor the given paths. A rollout worker has only its share of the limit.
        """
        config = self._config
        private = private_paths(run_paths)
        self._limit = (place.share if config.url else place.share_of_node)(config.max_concurrent)
        if config.url:
            self._use([partial(self._start_remote, url) for url in config.url.split(",")])
        elif nodes:
            self._use(
                [partial(self._start_workspace, SandboxNode(config, private, start).start_server) for start in nodes]
            )
        else:
            self._use([partial(self._start_workspace, partial(LocalServer.start, config, private))])

    def worker_limit(self, nodes: int) -> WorkerLimit:
        """The limit is for each remote server, which all workers share, or else for each node."""
        limit = self._config.max_concurrent
        return WorkerLimit(f"env.sandbox.max_concurrent={limit}", limit if self._config.url else limit * nodes)

    def _use(self, starters: list[Callable[[str | None], Awaitable[Sandbox]]]) -> None:
        self._starters = starters
        self._open_counts = [0] * len(starters)
        self._slots = asyncio.Semaphore(self._limit * len(starters))  # each holder has a watchdog

    async def check(self, code: str = "1", image: str | None = None, remedy: str = "") -> None:
        """Run some Python in one on each node, so that a sandbox that cannot work is known before a model loads."""
        await gather(*(self._check(code, image, remedy) for _ in self._starters))
        self._patience = _RESTART_SECONDS  # they have worked, so one that stops may come back

    async def _check(self, code: str, image: str | None, remedy: str) -> None:
        backend = self._config.backend
        try:
            async with self.open(image=image) as sandbox:
                output = await sandbox.python(code)
        except (RuntimeError, OSError, SandboxLostError) as error:
            if image:
                advice = f"Check the image {image}."
            elif backend == "remote":
                advice = "Check env.sandbox.url."
            elif backend == "none":
                advice = "Check env.sandbox.python."
            else:
                advice = f"It needs Linux namespaces, which some containers forbid. {NO_SANDBOX}"
            raise UserError(f"The sandbox is unavailable: {error}\n{advice}") from None
        if output.status != 0:
            raise UserError(f"The sandbox cannot run `{code}`:\n{output}\n{remedy or 'Check env.sandbox.'}")
        if backend == "none" and not image:
            log.warning("env.sandbox.backend=none: the model's code runs with your rights, files and network.")

    @asynccontextmanager
    async def open(self, waiting: Waiting = nullcontext, image: str | None = None) -> AsyncIterator[Sandbox]:
        """`waiting` surrounds the time in the queue."""
        with waiting():
            await self._slots.acquire()
        node = self._open_counts.index(min(self._open_counts))
        self._open_counts[node] += 1
        try:
            sandbox = await self._starters[node](image)
            try:
                yield sandbox
            finally:
                await sandbox.close()
        finally:
            self._open_counts[node] -= 1
            self._slots.release()

    async def _start_workspace(self, start: Callable[[str | None], Awaitable[Server]], image: str | None) -> Sandbox:
        return Workspace(self._config, await start(image))

    async def _start_remote(self, url: str, image: str | None) -> Sandbox:
        from rlx.sandbox.remote import RemoteSandbox

        return RemoteSandbox(replace(self._config, url=url), self._patience)
