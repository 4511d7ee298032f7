"""Gym's servers as a whole, started here or found running: when they are ready, and when one is gone."""

import asyncio
import contextlib
import logging
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import yaml

from rlx.envs.gym import launch
from rlx.envs.gym.launch import Server
from rlx.errors import RunError, UserError, first_line
from rlx.process.service import Service

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_HEALTH_SECONDS = 3.0


class Fleet:
    def __init__(self) -> None:
        # Without cookies, which would mix up the episodes' sessions; without a time limit, as episodes have theirs.
        # No connection is kept, or the idle ones to each agent would add up beyond the limit on open files.
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
        )
        self.servers: list[Server] = []
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # says which, and how
        self.connection_limit = 0  # of Gym's servers among themselves; 0 is none
        self._services: list[Service] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._waiting_for = "its config"

    async def launch(
        self, python: str, configs: list[str], overrides: dict[str, Any], venvs: str | None, base_url: str, logs: Path
    ) -> None:
        logs.mkdir(exist_ok=True)
        config, self.servers = await launch.resolve(python, configs, overrides, base_url, logs)
        self.connection_limit = int(config[launch.CONNECTION_LIMIT])
        log.info("Starting %d Gym servers, with their logs in %s.", len(self.servers), logs)
        for server in self.servers:
            self._services.append(await launch.start_server(server, config, python, venvs, logs))
            self._watchers.append(asyncio.create_task(self._watch_process(self._services[-1])))
        for server in self.servers:
            await self._until_ready(server.name, f"{server.url}/health")

    async def attach(self, url: str, base_url: str) -> None:
        try:
            config = yaml.safe_load(await self._get_json(f"{url}/global_config_dict_yaml"))
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise UserError(f"env.url={url} is not the head server of a running Gym: {first_line(error)}") from None
        if (expected := config.get("policy_base_url")) and _port(expected) != _port(base_url):
            raise UserError(
                f"The Gym at {url} calls the model at {expected}, but rlx listens at {base_url}. "
                f"Set endpoint.port={_port(expected)}, and endpoint.host if Gym runs on another machine."
            )
        self.connection_limit = int(config.get(launch.CONNECTION_LIMIT, launch.DEFAULT_CONNECTION_LIMIT))
        await self._until_ready("the head server", f"{url}/readyz")
        instances = await self._get_json(f"{url}/server_instances")
        self.servers = [Server(found["config_path"], found["server_type"], found["url"]) for found in instances]
        self._watchers += [asyncio.create_task(self._watch_port(server)) for server in self.servers]

    def waiting_for(self) -> str:
        return self._waiting_for

    def check(self) -> None:
        if self.lost.done():
            raise RunError(f"The Gym server {self.lost.result()}")

    async def look_for_loss(self) -> None:
        """After a failed episode: a server's death shows there first, and must not pass for the episode's fault."""
        if self._services:
            await asyncio.wait([self.lost], timeout=2 * _POLL_SECONDS)
        else:
            await asyncio.gather(*map(self._probe, self.servers))

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await self.http.close()
        await asyncio.gather(*(service.stop() for service in self._services))

    async def _until_ready(self, name: str, url: str) -> None:
        """The caller sets the time limit."""
        self._waiting_for = name
        while True:
            self.check()
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # not up yet
                async with self.http.get(url, timeout=aiohttp.ClientTimeout(_HEALTH_SECONDS), raise_for_status=True):
                    return
            await asyncio.sleep(_POLL_SECONDS)

    async def _get_json(self, url: str) -> Any:
        async with self.http.get(url, timeout=aiohttp.ClientTimeout(30), raise_for_status=True) as response:
            return await response.json()

    async def _watch_process(self, service: Service) -> None:
        self._lose(await service.ended())

    async def _watch_port(self, server: Server) -> None:
        while True:
            await asyncio.sleep(_HEALTH_SECONDS)
            await self._probe(server)

    async def _probe(self, server: Server) -> None:
        # A server that is only busy is left alone; if it stays so, its episodes time out.
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            try:
                async with self.http.get(f"{server.url}/health", timeout=aiohttp.ClientTimeout(_HEALTH_SECONDS)):
                    return
            except aiohttp.ClientConnectorError:
                self._lose(f"{server.name} no longer answers at {server.url}. Start Gym again, and resume.")

    def _lose(self, how: str) -> None:
        if not self.lost.done():
            self.lost.set_result(how)


def _port(url: str | list[str]) -> int | None:
    return urlsplit(url if isinstance(url, str) else url[0]).port
