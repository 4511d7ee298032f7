"""Starts Gym's servers or attaches to running ones, waits until they are ready, and notices when one is gone."""

import asyncio
import contextlib
import logging
import operator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import tenacity
import yaml

from rlx.envs.gym import launch
from rlx.envs.gym.judge_calls import JudgeCalls
from rlx.envs.gym.layout import Layout, Server
from rlx.envs.gym.packages import Packages
from rlx.errors import RunError, UserError, first_line
from rlx.process.service import Service
from rlx.process.stall_watch import beat_seconds
from rlx.process.timeouts import fair_timeout

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_HEALTH_SECONDS = 3.0
_CONNECT_SECONDS = 30.0


class GymServers:
    """These are all the servers of one Gym, with the HTTP session that reaches them."""

    def __init__(self, patience: float) -> None:
        """A server that answers nothing for `patience` seconds counts as dead."""
        self._patience = patience
        # Without cookies, which would mix up the episodes' sessions; without a time limit, as episodes have theirs.
        # No connection is kept, or the idle ones to each agent would add up beyond the limit on open files.
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
        )
        self._servers: list[Server] = []
        self.judge_calls: JudgeCalls | None = None  # this and the next only in a Gym that rlx has started
        self._packages: Packages | None = None
        self.death: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # says which, and how
        self._services: list[Service] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._waiting_for = "its config"

    async def launch(self, layout: Layout, packages: Packages, logs: Path) -> None:
        self._packages = packages
        self._servers = launch.servers_to_start(layout)
        self.judge_calls = judge_calls = JudgeCalls(layout)
        log.info("Starting %d Gym servers, with their logs in %s.", len(self._servers), logs)
        for server in self._servers:
            settings = judge_calls.settings_for(server.name)
            python = packages.interpreters[server.name]
            self._services.append(await launch.start_server(server, layout, settings, python, logs))
            self._watchers.append(asyncio.create_task(self._watch_process(self._services[-1])))
        try:
            for server in self._servers:
                await self._until_ready(server.name, f"{server.url}/health")
        except RunError as error:  # so early, the cause lies in its config or its installation
            raise UserError(str(error)) from None
        self._watchers += [asyncio.create_task(self._watch_for_silence(server)) for server in self._servers]

    async def read_config(self, url: str, base_url: str) -> Layout:
        """Read the config of a running Gym from its head server at `url`."""
        try:
            config = yaml.safe_load(await self._get_json(f"{url}/global_config_dict_yaml"))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise UserError(f"env.url={url} is not the head server of a running Gym: {first_line(error)}") from None
        if (expected := config.get("policy_base_url")) and _port(expected) != _port(base_url):
            raise UserError(
                f"The Gym at {url} calls the model at {expected}, but rlx listens at {base_url}. "
                f"Set endpoint.port={_port(expected)}, and endpoint.host if Gym runs on another machine."
            )
        return Layout(config)

    async def attach(self, url: str, layout: Layout) -> None:
        await self._until_ready("the head server", f"{url}/readyz")
        self._servers = list(layout.servers.values())
        self._watchers += [asyncio.create_task(self._watch_port(server)) for server in self._servers]
        self._watchers += [asyncio.create_task(self._watch_for_silence(server)) for server in self._servers]

    async def wait_for_external(self, what: str, url: str) -> None:
        """Wait for a judge's model or a sandbox, which may be starting too. The caller sets the time limit."""
        self._waiting_for = f"{what} at {urlsplit(url).hostname}:{_port(url)}"
        if not await is_listening(url):
            log.warning("Waiting for %s, where nothing answers yet.", self._waiting_for)
            polling = tenacity.AsyncRetrying(
                retry=tenacity.retry_if_result(operator.not_), wait=tenacity.wait_fixed(_HEALTH_SECONDS)
            )
            await polling(is_listening, url)

    def waiting_for(self) -> str:
        return self._waiting_for

    def check(self) -> None:
        if self.death.done():
            raise RunError(f"The Gym server {self.death.result()}")

    async def look_for_dead_server(self) -> None:
        """Look for a dead server after an episode has failed.

        A death shows there first, and must not pass for the episode's fault.
        """
        if self._services:
            await asyncio.wait([self.death], timeout=2 * _POLL_SECONDS)
        else:
            await asyncio.gather(*map(self._probe, self._servers))

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await self.http.close()
        await asyncio.gather(*(service.stop() for service in self._services))
        if self.judge_calls:
            self.judge_calls.close()

    async def _until_ready(self, name: str, url: str) -> None:
        """Poll a server until it answers. The caller sets the time limit."""
        self._waiting_for = name
        async for attempt in tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type((aiohttp.ClientError, TimeoutError)),  # it is not up yet
            wait=tenacity.wait_fixed(_POLL_SECONDS),
        ):
            with attempt:
                self.check()
                async with self.http.get(url, timeout=aiohttp.ClientTimeout(_HEALTH_SECONDS), raise_for_status=True):
                    pass

    async def _get_json(self, url: str) -> Any:
        async with self.http.get(url, timeout=aiohttp.ClientTimeout(30), raise_for_status=True) as response:
            return await response.json()

    async def _watch_process(self, service: Service) -> None:
        assert self._packages is not None
        how = await service.ended()
        self._report_death(f"{how}\n{self._packages.remedy_for(service.name, how)}".rstrip())

    async def _watch_port(self, server: Server) -> None:
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            await self._probe(server)

    async def _watch_for_silence(self, server: Server) -> None:
        """A frozen server would otherwise fail one episode after another, and cost their tasks."""
        try:
            while True:
                await asyncio.sleep(beat_seconds(self._patience))
                async with fair_timeout(self._patience):
                    with contextlib.suppress(aiohttp.ClientError):  # the other watchers report a death
                        async with self.http.get(f"{server.url}/health"):
                            pass
        except TimeoutError:
            self._report_death(
                f"{server.name} has answered nothing at {server.url} for {self._patience:g} s "
                "(rollout.timeout, or cluster.stall_timeout). Look at its log, and resume."
            )

    async def _probe(self, server: Server) -> None:
        # A server that is only busy is left alone here.
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            try:
                async with self.http.get(f"{server.url}/health", timeout=aiohttp.ClientTimeout(_HEALTH_SECONDS)):
                    return
            except aiohttp.ClientConnectorError:
                self._report_death(f"{server.name} no longer answers at {server.url}. Start Gym again, and resume.")

    def _report_death(self, how: str) -> None:
        if not self.death.done():
            self.death.set_result(how)


async def is_listening(url: str) -> bool:
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(urlsplit(url).hostname, _port(url))
    except OSError:  # a time limit too
        return False
    writer.close()
    return True


def _port(url: str | list[str]) -> int:
    parts = urlsplit(url if isinstance(url, str) else url[0])
    return parts.port or (443 if parts.scheme == "https" else 80)
