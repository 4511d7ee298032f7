"""Starts and watches the process that gives the endpoints of all rollout workers one address."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, Self

from rlx.config.schema import Config
from rlx.errors import RunError
from rlx.process.link import Launch
from rlx.process.stall_watch import beat_seconds
from rlx.process.worker import Handle, Worker, WorkerDiedError


class RouterProcess:
    """This is the driver's handle on the `EndpointRouter`, which runs in a child."""

    def __init__(self, process: Handle, origin: str, config: Config) -> None:
        self._process = process
        self._origin = origin
        self._stall_timeout = config.server_patience
        is_on_loopback = config.endpoint.host in ("localhost", "::1") or config.endpoint.host.startswith("127.")
        self.public_origin = None if is_on_loopback else origin

    @classmethod
    async def start(cls, config: Config, cleanup: AsyncExitStack) -> Self:
        from rlx.rollout.endpoint_router import EndpointRouter  # it imports aiohttp

        factory = partial(EndpointRouter, config.endpoint)
        process = await Worker.start(Launch("endpoint router"), factory, stall_timeout=config.server_patience)
        cleanup.push_async_callback(process.close)
        return cls(process, await process.call("start"), config)

    async def base_url(self) -> str:
        return f"{self._origin}/v1"

    async def call(self, method: str, *args: Any) -> None:
        try:
            await self._process.call(method, *args)
        except WorkerDiedError as death:  # which is not that of a worker
            raise RunError(str(death)) from None

    async def watch(self) -> None:
        """Raise once the process has died or frozen, since every agent's request would then fail."""
        dying = asyncio.ensure_future(self._process.death())
        try:
            while True:
                await self.call("ping")
                await asyncio.wait([dying], timeout=beat_seconds(self._stall_timeout))
        finally:
            dying.cancel()
