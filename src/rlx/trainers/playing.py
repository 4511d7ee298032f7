"""What the algorithms that play episodes share: the environment, its graders and the engines."""

import abc
import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import TypeVar

from rlx.artifacts.run import Run
from rlx.chat.format import ChatFormat
from rlx.config.project import data_paths
from rlx.envs.base import RunContext
from rlx.errors import RunError, users_code
from rlx.models.download import hub_id
from rlx.policy.client import PolicyClient
from rlx.process import progress
from rlx.process.concurrency import gather
from rlx.records import Group, Sampling
from rlx.rollout.endpoint import Endpoint
from rlx.rollout.worker import RolloutWorker
from rlx.trainers.base import A, Trainer

T = TypeVar("T")


class PlayingTrainer(Trainer[A]):
    async def _start(self, session: Run, started: AsyncExitStack) -> None:
        """The cheapest first, so that a mistake shows early."""
        config, cluster, env, reward_manager = (
            self._config,
            self._cluster,
            self._experiment.env,
            self._experiment.reward_manager,
        )
        endpoint = Endpoint(config.endpoint, hub_id(config.model.name))
        group_sizes = [config.group_size]
        if self._experiment.data.validation:
            group_sizes.append(config.validation.samples_per_prompt)
        for part in (endpoint, env, reward_manager):
            started.push_async_callback(part.close)
        data = data_paths(config.data)
        with users_code("The environment"):
            await env.start(RunContext(self._folder.path, endpoint.base_url, cluster.helpers(), group_sizes, data))
        self._experiment.check_names()
        self._chat_format = ChatFormat(config.model, self._today)
        self._check_chat_format()

        async def start_models() -> PolicyClient | None:
            start_reward_model = partial(cluster.start_policy, frozen=True, scalar=True)
            await reward_manager.start(
                self._tokenizer, config, self._today, start_reward_model, self._experiment.columns()
            )
            return await self._start_policies(session)

        starting = asyncio.create_task(start_models())
        _, self._engines = await gather(starting, cluster.start_engine(starting))
        self._episodes = RolloutWorker(
            env.play, self._engines, self._chat_format, endpoint, config.rollout, reward_manager
        )
        generation, stop_ids = config.generation, self._chat_format.endings.token_ids
        self._sampling = Sampling(
            generation.max_new_tokens, generation.temperature, stop=tuple(generation.stop), stop_token_ids=stop_ids
        )

    def _check_chat_format(self) -> None:
        """Refuses a template that fails the round trip of what this run is known to need."""
        chat_format, env, data = self._chat_format, self._experiment.env, self._experiment.data
        tasks = (each[place] for each in (data.train, data.validation) if each for place in range(len(each)))
        if chat_format.tool_problem and (env._offers_tools or any(task.tools for task in tasks)):
            chat_format.require_tools()
        if env._reads_final_answer:
            chat_format.require_reasoning()

    @abc.abstractmethod
    async def _start_policies(self, session: Run) -> PolicyClient | None:
        """Returns the one that the engines follow."""

    async def _watch(self, rollouts: Callable[[int], Awaitable[T]], step: int) -> T:
        """Episodes and other processes have limits of their own. This one ends the waits that those do not cover."""
        seconds = self._config.cluster.stall_timeout + self._config.rollout.timeout

        def report() -> RunError:
            return RunError(
                f"The run stalled: the trainer waited for rollouts, and nothing moved for {seconds:g} s "
                f"(cluster.stall_timeout + rollout.timeout). {self._episodes.waits()}"
            )

        return await progress.unless_stalled(rollouts(step), seconds, report)

    def _enter_in_ledger(self, groups: Sequence[Group], step: int, success: str = "trained") -> None:
        self._folder.ledger.append(
            {"step": step, "epoch": group.epoch, "task_id": group.task.id}
            | {"outcome": success if group.outcome == "trained" else group.outcome}
            | ({"origin": group.task.origin, "failures": group.failures} if group.failures else {})
            for group in groups
        )
