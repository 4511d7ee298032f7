"""An episode is one POST of its row to a Gym agent, which answers with the reward."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rlx.envs.base import Env, RunContext
from rlx.envs.gym import launch
from rlx.envs.gym.dry_run import check_configs
from rlx.errors import UserError, suggest
from rlx.records import Reward, Task
from rlx.rollout.chat import Chat
from rlx.rollout.slots import Slots

if TYPE_CHECKING:  # it imports aiohttp, which a dry run does not need
    from rlx.envs.gym.fleet import Fleet

_PARAMETERS = "responses_create_params"


class GymEnv(Env):
    reads_prompts = False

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
        if not url:
            check_configs(python, configs)
        self._configs, self._overrides, self._agent = list(configs), dict(overrides or {}), agent
        self._url, self._python, self._venvs, self._start_timeout = url, python, venvs, start_timeout
        self._named: dict[str | None, str] = {}  # the agents that rows ask for, and a file that does
        self._fleet: Fleet | None = None

    def check(self, task: Task) -> None:
        if not isinstance(task.row.get(_PARAMETERS), dict):
            raise ValueError(f"no '{_PARAMETERS}', which every NeMo Gym row has. Name a Gym data set.")
        if not isinstance(task.row.get("agent_ref") or {}, dict):
            raise ValueError('agent_ref must be {"type": "responses_api_agents", "name": ...}.')
        self._named.setdefault(self._agent_of(task), task.origin)

    def name(self, task: Task) -> str:
        return self._agent_of(task) or "gym"

    def _agent_of(self, task: Task) -> str | None:
        return (task.row.get("agent_ref") or {}).get("name") or self._agent

    async def start(self, run: RunContext) -> None:
        from rlx.envs.gym.fleet import Fleet

        self._fleet = fleet = Fleet()
        try:
            async with asyncio.timeout(self._start_timeout):
                if self._url:
                    await fleet.attach(self._url.rstrip("/"), await run.base_url())
                else:
                    python, logs = launch.find_python(self._python), run.folder / "gym"
                    await fleet.launch(python, self._configs, self._overrides, self._venvs, await run.base_url(), logs)
        except TimeoutError:
            raise UserError(
                f"Gym was not ready within env.start_timeout={self._start_timeout:g} seconds, waiting for "
                f"{fleet.waiting_for()}. Read its log, or allow more time."
            ) from None
        self._agents = {server.name: server.url for server in fleet.servers if server.kind == launch.AGENT}
        self._slots = Slots(
            fleet.connection_limit or sys.maxsize,
            f"Gym lets {fleet.connection_limit} model calls through at a time, so further episodes wait their turn. "
            f"To play more at once, set {launch.CONNECTION_LIMIT} to 0 in Gym's config.",
        )
        if len(self._agents) == 1:
            self._agent = self._agent or next(iter(self._agents))
        for name, origin in self._named.items():
            if (name or self._agent) not in self._agents:
                wanted = f"is for the agent {name}, which this Gym lacks" if name else "has no agent_ref. Set env.agent"
                raise UserError(f"{origin} {wanted}. {suggest(name or '', self._agents)}")

    async def play(self, task: Task, chat: Chat) -> Reward:
        await self._slots.acquire(chat.waiting)  # in a queue inside Gym, the episode would time out
        try:
            return await self._play(task, chat)
        finally:
            self._slots.release()

    async def _play(self, task: Task, chat: Chat) -> Reward:
        fleet, parameters = self._fleet, task.row[_PARAMETERS]
        assert fleet is not None
        metadata = (parameters.get("metadata") or {}) | dict((await chat.address()).metadata)
        row = task.row | {_PARAMETERS: parameters | {"metadata": metadata}}
        running: asyncio.Future[Any] = asyncio.create_task(
            self._run(fleet, self._agents[self._agent_of(task) or ""], row)
        )
        try:  # Gym waits for a dead server for ever, so the run must notice by itself
            await asyncio.wait([running, fleet.lost], return_when=asyncio.FIRST_COMPLETED)
            if running.done() and running.exception():
                await fleet.look_for_loss()
            fleet.check()
            return running.result()
        finally:
            running.cancel()

    async def _run(self, fleet: "Fleet", agent_url: str, row: dict[str, Any]) -> Reward:
        async with fleet.http.post(f"{agent_url}/run", json=row) as response:
            if not response.ok:
                raise RuntimeError(f"Gym's agent answered {response.status}: {await response.text():.600}")
            result = await response.json()
        if result.get("mask_sample"):
            raise RuntimeError(f"Gym marked the reward as not valid: {result.get('failure_reason')}")
        verdict = {name: value for name, value in result.items() if name not in {*row, "response", "reward"}}
        info = {name: value for name, value in verdict.items() if value is not None and name != "mask_sample"}
        return Reward(result.get("reward"), info.pop("reward_components", {}), info)

    async def close(self) -> None:
        if self._fleet:
            await self._fleet.close()
