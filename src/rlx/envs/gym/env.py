"""Checks Gym's config and rows, starts its servers, and hands each episode to its agent."""

import asyncio
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rlx.envs.base import Env, RunContext
from rlx.envs.gym import launch, unsupported
from rlx.envs.gym.layout import PARAMETERS, Layout, Route, Server
from rlx.envs.gym.packages import Packages
from rlx.errors import UserError
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat
from rlx.rollout.slots import Slots

if TYPE_CHECKING:  # these import aiohttp, which a dry run does not need
    from rlx.envs.gym.agent import Agent
    from rlx.envs.gym.servers import GymServers


class GymEnv(Env):
    """In this environment, an agent of NeMo Gym plays each episode and gives its reward."""

    reads_prompts = False
    _directed_by_driver = True
    _takes_notes_in_check = False  # which a worker would need

    def __init__(
        self,
        configs: Sequence[str] = (),
        overrides: Mapping[str, Any] | None = None,
        agent: str | None = None,
        url: str | None = None,
        python: str | None = None,
        venvs: str | None = None,
        start_timeout: float = 600.0,
    ) -> None:
        if not configs and not url:
            raise UserError("env=gym needs env.configs, the Gym configs to start, or env.url, a Gym that is running.")
        self._configs = list(configs)
        self._overrides = dict(overrides or {})
        self._default_agent = agent
        self._url = url
        self._python = python
        self._venvs = venvs
        self._start_timeout = start_timeout
        self._origins: dict[Route, str] = {}  # what rows say of their agents, and the first row that says it
        self._agent_names: dict[Route, str] = {}
        self._gym: GymServers | None = None
        self._layout: Layout | None = None  # until the start, None where the config cannot be read
        self._why_unread = ""
        self._agents: dict[str, Agent] = {}  # from the start on
        if not url:
            try:
                self._layout = self._resolve(launch.PLACEHOLDER_URL, None)
            except launch.GymUnavailableError as error:  # a login node need not have Gym; the start reports this
                self._why_unread = error.reason

    def _resolve(self, base_url: str, run: RunContext | None) -> Layout:
        python = launch.find_python(self._python)
        logs = run.folder / "gym" if run else None
        return launch.resolve(python, self._configs, self._overrides, base_url, logs, self._start_timeout)

    def check(self, task: Task) -> None:
        if not isinstance(task.row.get(PARAMETERS), dict):
            raise ValueError(f"no '{PARAMETERS}', which a NeMo Gym agent needs. Name a Gym data set with flat rows.")
        unsupported.check_request(task.row[PARAMETERS])
        route = Route.of(task.row)
        if route not in self._origins:
            self._origins[route] = task.origin
            self._check_route(route)

    def _check_route(self, route: Route) -> None:
        layout = self._layout
        if not layout:
            return
        try:
            self._agent_names[route] = agent = layout.agent_for(route, self._default_agent)
        except ValueError as error:
            raise UserError(f"{self._origins[route]}: {error}") from None
        servers = layout.used_by(agent)
        attached = bool(self._url)
        problems = [
            text for server in servers for text in unsupported.server_problems(layout, server, attached=attached)
        ]
        if problems:
            raise UserError("\n       ".join([f"{self._origins[route]} is for {agent}.", *problems]))

    def name(self, task: Task) -> str:
        route = Route.of(task.row)
        return self._agent_names.get(route) or route.agent_ref or route.task_source or self._default_agent or "gym"

    def _task_names(self, loaded: set[str]) -> set[str] | None:
        if not self._layout:
            return loaded if all(route.agent_ref for route in self._origins) else None
        return set(self._agent_names.values())

    def _servers_in_use(self, layout: Layout) -> list[Server]:
        by_name = {server.name: server for agent in self._agent_names.values() for server in layout.used_by(agent)}
        return list(by_name.values())

    def _packages(self, layout: Layout) -> Packages:
        return Packages(launch.servers_to_start(layout), launch.find_python(self._python), self._venvs)

    def _unchecked(self) -> Iterator[str]:
        if self._url:
            yield f"that a Gym answers at {self._url}, and has the rows' agents"
        elif not self._layout:
            yield f"env.configs, since {self._why_unread} here"
        else:
            yield "that Gym's servers start, and reach their judges and sandboxes"
            names = [server.name for server in self._servers_in_use(self._layout)]
            for remedy in self._packages(self._layout).remedies(names):
                yield f"Gym's packages where the run starts. Here, it would be refused: {remedy}"

    async def start(self, run: RunContext) -> None:
        from rlx.envs.gym.servers import GymServers

        self._gym = gym = GymServers(run._patience)
        try:
            async with asyncio.timeout(self._start_timeout):
                await self._start(run, gym)
        except TimeoutError:
            raise UserError(
                f"Gym was not ready within env.start_timeout={self._start_timeout:g} seconds, waiting for "
                f"{gym.waiting_for()}. Read the logs in {run.folder / 'gym'}, check that address, or allow more time."
            ) from None

    async def _start(self, run: RunContext, gym: "GymServers") -> None:
        """The cheapest checks come first."""
        from rlx.envs.gym.agent import Agent

        url = self._url and self._url.rstrip("/")
        base_url = await run.base_url()
        if url:
            self._layout = layout = await gym.read_config(url, base_url)
        else:
            (run.folder / "gym").mkdir(exist_ok=True)
            self._layout = layout = await asyncio.to_thread(self._resolve, base_url, run)
        for route in self._origins:
            self._check_route(route)
        self._agents = {name: Agent(name, layout, gym) for name in self._agent_names.values()}
        for agent in self._agents.values():
            agent.check_group_sizes(run._group_sizes)
        if url:
            await gym.attach(url, layout)
        else:
            await self._launch(layout, run, gym)
        limit = int(layout.config.get(launch.CONNECTION_LIMIT, launch.DEFAULT_CONNECTION_LIMIT))
        self._slots = Slots(
            limit or sys.maxsize,
            f"Gym lets {limit} model calls through at a time, so further episodes wait their turn. "
            f"To play more at once, set {launch.CONNECTION_LIMIT} to 0 in Gym's config.",
        )

    async def _launch(self, layout: Layout, run: RunContext, gym: "GymServers") -> None:
        servers = self._servers_in_use(layout)
        packages = await asyncio.to_thread(self._packages, layout)
        remedies = [*packages.remedies(server.name for server in servers), *unsupported.missing_downloads(servers)]
        if remedies:
            raise UserError("\n       ".join(remedies))
        # Gym would wait for a judge for ever, and would show the model a missing sandbox as a tool's result.
        for name, url in unsupported.external_models(layout, servers).items():
            await gym.wait_for_external(f"the model of {name}", url)
        for server in servers:
            if sandbox := unsupported.sandbox_url(server):
                await gym.wait_for_external(f"the sandbox of {server.name}", sandbox)
        await gym.launch(layout, packages, run.folder / "gym")

    async def play(self, task: Task, chat: Chat) -> Reward:
        return await self._agents[self._agent_names[Route.of(task.row)]].play(task, chat, self._slots)

    async def close(self) -> None:
        if self._gym:
            await self._gym.close()
