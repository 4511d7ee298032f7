"""The side services of a job. Each instance is a step of its own, which is checked and restarted."""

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
_SICK_SECONDS = 60.0  # a busy server may miss some checks


class Services:
    def __init__(self, cluster: ClusterConfig, hosts: dict[str, str], logs: Path) -> None:
        """`hosts` has the address of each node by its name, the run's nodes first."""
        own, spare = list(hosts)[: cluster.nodes], iter(list(hosts)[cluster.nodes :])
        self._instances = [
            _Instance(name, config, node, hosts[node], logs / f"{name}-{node}.log", cluster.max_restarts)
            for name, config in cluster.service_configs.items()
            for node in ([next(spare)] if config.where == "own" else own if config.where == "each" else own[:1])
        ]
        self._keepers: list[asyncio.Task[RunError]] = []

    async def start(self) -> dict[str, str]:
        """Returns once all are well, with the variables that tell where they are."""
        await gather(*(instance.start() for instance in self._instances))
        self._keepers = [asyncio.create_task(instance.keep()) for instance in self._instances]
        urls = {one.name: [other.url for other in self._instances if other.name == one.name] for one in self._instances}
        return {service_variable(name): ",".join(each) for name, each in urls.items()}

    async def failure(self) -> RunError:
        """Waits until one is beyond repair, if ever."""
        never = asyncio.get_running_loop().create_future()
        return (await asyncio.wait([never, *self._keepers], return_when=asyncio.FIRST_COMPLETED))[0].pop().result()

    async def stop(self) -> None:
        await cancel(self._keepers)
        await gather(*(instance.stop() for instance in self._instances))


class _Instance:
    def __init__(self, name: str, config: ServiceConfig, node: str, host: str, log: Path, max_restarts: int) -> None:
        self.name, self.url, self._title = name, f"http://{host}:{config.port}", f"The service {name} on {node}"
        self._config, self._node, self._host, self._log, self._max_restarts = config, node, host, log, max_restarts
        self._service: Service | None = None

    async def start(self) -> None:
        config, variables = self._config, {name: str(value) for name, value in self._config.variables.items()}
        command = [
            *("srun", "--overlap", "--unbuffered", "--mpi=none", "--nodes=1", "--ntasks=1", f"--nodelist={self._node}"),
            *in_container(config.image, config.mounts, list(variables), writable=True),
            *("sh", "-c", f"trap '' USR2\n{config.command}"),  # that signal is the run's warning
        ]
        self._service = await Service.start(self._title, command, Path.cwd(), os.environ | variables, self._log)
        if problem := await self._watch(config.start_timeout, until_well=True):
            raise RunError(f"{problem}\nCheck cluster.services.{self.name}.")

    async def keep(self) -> RunError:
        for restart in range(1, self._max_restarts + 1):
            log.warning(
                "%s\nIt is restarted (%d of %d).", await self._watch(_SICK_SECONDS), restart, self._max_restarts
            )
            await self.stop()
            try:
                await self.start()
            except RunError as error:
                return error
        return RunError(
            f"{await self._watch(_SICK_SECONDS)}\nIts cluster.max_restarts={self._max_restarts} are used up."
        )

    async def stop(self) -> None:
        if service := self._service:
            await service.stop()

    async def _watch(self, patience: float, *, until_well: bool = False) -> str | None:
        """What went wrong: it ended, or was not well for so long."""
        assert self._service is not None
        ended, well = asyncio.create_task(self._service.ended()), time.monotonic()
        try:
            while not (await asyncio.wait([ended], timeout=_CHECK_SECONDS / (4 if until_well else 1)))[0]:
                if await self._is_well():
                    well = time.monotonic()
                    if until_well:
                        return None
                elif time.monotonic() - well > patience:
                    return f"{self._title} did not answer at {self.url} for {patience:g} s. {self._service.log_tail()}"
            return ended.result()
        finally:
            await cancel([ended])

    async def _is_well(self) -> bool:
        try:
            async with asyncio.timeout(5 * _CHECK_SECONDS):
                if self._config.health is None:
                    (await asyncio.open_connection(self._host, self._config.port))[1].close()
                    return True
                async with aiohttp.request("GET", f"{self.url}/{self._config.health.lstrip('/')}") as response:
                    return response.ok
        except (OSError, aiohttp.ClientError):
            return False
