"""This module runs the side services of a job. Each instance is a step of its own, which is checked and restarted."""

import asyncio
import logging
import os
import time
from pathlib import Path

import aiohttp

from rlx.cluster.slurm.commands import in_container
from rlx.config.clusters import ClusterConfig, ServiceConfig
from rlx.config.services import service_variable
from rlx.errors import RunError
from rlx.process.concurrency import cancel, gather
from rlx.process.service import Service

log = logging.getLogger(__name__)

_CHECK_SECONDS = 2.0
_UNHEALTHY_SECONDS = 60.0  # a busy server may miss some checks


class Services:
    """These are all the instances of a job's services, which start and stop together."""

    def __init__(self, cluster: ClusterConfig, hosts: dict[str, str], logs: Path) -> None:
        """`hosts` has the address of each node by its name, the run's nodes first."""
        run_nodes = list(hosts)[: cluster.nodes]
        spare_nodes = list(hosts)[cluster.nodes :]
        self._instances = []
        for name, config in cluster.service_configs.items():
            if config.where == "own":
                nodes = [spare_nodes.pop(0)]
            else:
                nodes = run_nodes if config.where == "each" else run_nodes[:1]
            self._instances += [
                _Instance(name, config, node, hosts[node], logs / f"{name}-{node}.log", cluster.max_restarts)
                for node in nodes
            ]
        self._watchers: list[asyncio.Task[RunError]] = []

    async def start(self) -> dict[str, str]:
        """Start all services. Once they are healthy, return the variables that tell where they are."""
        await gather(*(instance.start() for instance in self._instances))
        self._watchers = [asyncio.create_task(instance.keep_alive()) for instance in self._instances]
        urls: dict[str, list[str]] = {}
        for instance in self._instances:
            urls.setdefault(instance.name, []).append(instance.url)
        return {service_variable(name): ",".join(addresses) for name, addresses in urls.items()}

    async def failure(self) -> RunError:
        """Wait until a service cannot be restarted, if ever, and return its error."""
        never = asyncio.get_running_loop().create_future()
        done, _ = await asyncio.wait([never, *self._watchers], return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result()

    async def stop(self) -> None:
        await cancel(self._watchers)
        await gather(*(instance.stop() for instance in self._instances))


class _Instance:
    """This is one service on one node, with its health check and its restarts."""

    def __init__(self, name: str, config: ServiceConfig, node: str, host: str, log: Path, max_restarts: int) -> None:
        self.name = name
        self.url = f"http://{host}:{config.port}"
        self._title = f"The service {name} on {node}"
        self._config = config
        self._node = node
        self._host = host
        self._log = log
        self._max_restarts = max_restarts
        self._service: Service | None = None

    async def start(self) -> None:
        config = self._config
        variables = {name: str(value) for name, value in config.variables.items()}
        command = [
            *("srun", "--overlap", "--unbuffered", "--mpi=none", "--nodes=1", "--ntasks=1", f"--nodelist={self._node}"),
            *in_container(config.image, config.mounts, list(variables), writable=True),
            *("sh", "-c", f"trap '' USR2\n{config.command}"),  # that signal is the run's warning
        ]
        self._service = await Service.start(self._title, command, Path.cwd(), os.environ | variables, self._log)
        if problem := await self._watch(config.start_timeout, until_healthy=True):
            raise RunError(f"{problem}\nCheck cluster.services.{self.name}.")

    async def keep_alive(self) -> RunError:
        for restart in range(1, self._max_restarts + 1):
            log.warning(
                "%s\nIt is restarted (%d of %d).", await self._watch(_UNHEALTHY_SECONDS), restart, self._max_restarts
            )
            await self.stop()
            try:
                await self.start()
            except RunError as error:
                return error
        return RunError(
            f"{await self._watch(_UNHEALTHY_SECONDS)}\nIts cluster.max_restarts={self._max_restarts} are used up."
        )

    async def stop(self) -> None:
        if service := self._service:
            await service.stop()

    async def _watch(self, patience: float, *, until_healthy: bool = False) -> str | None:
        """Return what went wrong: the service ended, or was unhealthy for `patience` seconds."""
        assert self._service is not None
        ended = asyncio.create_task(self._service.ended())
        last_healthy = time.monotonic()
        interval = _CHECK_SECONDS / 4 if until_healthy else _CHECK_SECONDS
        try:
            while True:
                await asyncio.wait([ended], timeout=interval)
                if ended.done():
                    return ended.result()
                if await self._is_healthy():
                    last_healthy = time.monotonic()
                    if until_healthy:
                        return None
                elif time.monotonic() - last_healthy > patience:
                    return f"{self._title} did not answer at {self.url} for {patience:g} s. {self._service.log_tail()}"
        finally:
            await cancel([ended])

    async def _is_healthy(self) -> bool:
        try:
            async with asyncio.timeout(5 * _CHECK_SECONDS):
                if self._config.health is None:
                    _, writer = await asyncio.open_connection(self._host, self._config.port)
                    writer.close()
                    return True
                async with aiohttp.request("GET", f"{self.url}/{self._config.health.lstrip('/')}") as response:
                    return response.ok
        except (OSError, aiohttp.ClientError):
            return False
