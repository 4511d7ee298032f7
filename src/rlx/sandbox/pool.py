"""Hands out sandboxes, no more at a time than the config allows."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

from rlx.config.envs import SandboxConfig
from rlx.errors import UserError
from rlx.sandbox.base import Sandbox, SandboxLostError
from rlx.sandbox.commands import NO_SANDBOX
from rlx.sandbox.local import LocalSandbox

log = logging.getLogger(__name__)

Waiting = Callable[[], AbstractContextManager[None]]


class Sandboxes:
    def __init__(self, config: SandboxConfig) -> None:
        if (config.backend == "remote") != bool(config.url):
            raise UserError("env.sandbox.backend=remote and env.sandbox.url go together. Set both or neither.")
        self._config = config
        self._slots = asyncio.Semaphore(config.max_concurrent)  # each holder's episode has a watchdog

    async def check(self, code: str = "1", image: str | None = None, remedy: str = "") -> None:
        """Run some Python in one, so that a sandbox that cannot work is known before a model loads."""
        backend = self._config.backend
        try:
            async with self.open(image=image) as sandbox:
                output = await sandbox.python(code)
        except (RuntimeError, OSError, SandboxLostError) as error:
            advice = {"remote": "Check env.sandbox.url.", "none": "Check env.sandbox.python."}.get(backend)
            advice = advice or f"It needs Linux namespaces, which some containers forbid. {NO_SANDBOX}"
            raise UserError(f"The sandbox is unavailable: {error}\n{'Check the image.' if image else advice}") from None
        if output.status != 0:
            raise UserError(f"The sandbox cannot run `{code}`:\n{output}\n{remedy or 'Check env.sandbox.'}")
        if backend == "none" and not image:
            log.warning("env.sandbox.backend=none: the model's code runs with your rights, files and network.")

    @asynccontextmanager
    async def open(self, waiting: Waiting = nullcontext, image: str | None = None) -> AsyncIterator[Sandbox]:
        """`waiting` surrounds the time in the queue."""
        with waiting():
            await self._slots.acquire()
        try:
            sandbox = await self._start(image)
            try:
                yield sandbox
            finally:
                await sandbox.close()
        finally:
            self._slots.release()

    async def _start(self, image: str | None) -> Sandbox:
        if self._config.backend != "remote":
            return await LocalSandbox.start(self._config, image)
        from rlx.sandbox.remote import RemoteSandbox

        return RemoteSandbox(self._config)
