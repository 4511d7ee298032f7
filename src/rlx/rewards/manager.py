"""Puts episodes before their graders, and adds the verdicts up."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from rlx.chat.tokenizer import ModelTokenizer
from rlx.config.rewards import COMPONENTS, OWN, RewardConfig
from rlx.config.schema import Config
from rlx.config.services import with_services
from rlx.envs.base import Env
from rlx.envs.function import RewardFunction
from rlx.process.concurrency import gather
from rlx.records import Reward, Task, Trajectory
from rlx.rewards.base import Grader
from rlx.rewards.functions import BatchGrader, FunctionGrader, Hosts
from rlx.rewards.reward_model import RewardModel, StartModel
from rlx.rollout.causes import UnscoredError
from rlx.rollout.scores import Verdicts

log = logging.getLogger(__name__)


class RewardManager:
    """All parts of a run's reward: the entries of `rewards`, and the function that `env.reward` names."""

    def __init__(
        self, config: Config, env: Env, env_by_source: Mapping[str, Env], earlier: "RewardManager | None" = None
    ) -> None:
        """After a restart, the user's code stays that of the `earlier` panel."""
        self._config, self._env, self._env_by_source = config, env, env_by_source
        samples = config.algorithm.samples
        self._rewards: dict[str, RewardConfig] = with_services(config.rewards, config) if samples else {}
        self._functions = {
            name: RewardFunction(reward.function, f"rewards.{name}.function", reward.max_concurrent)
            for name, reward in self._rewards.items()
            if reward.function
        }
        of_envs = [each._reward_function for each in (env, *env_by_source.values()) if each._reward_function]
        self._hosts: Hosts = Hosts([*of_envs, *self._functions.values()], earlier._hosts.sources if earlier else {})
        self._graders = {name: grader for name in self._rewards if (grader := self._grader(name))}
        self._env_graders = {(function.path, function.workers): self._env_grader(function) for function in of_envs}

    def weights(self, task: Task, parts: Iterable[str]) -> dict[str, float]:
        """For a reward that has these parts. Empty if the environment's own reward is all there is."""
        named = {name: reward.weight for name, reward in self._rewards.items() if self._applies(name, task)}
        if (weight := named.pop(COMPONENTS, None)) is not None:  # a grader's own figures have its name and a slash
            named = {name: weight for name in sorted(parts) if name != OWN and "/" not in name} | named
        return {OWN: 1.0} | named if self._rewards else {}

    def source_code(self) -> list[str]:
        return [grader.source_code() for grader in self._graders.values()]

    def definitions(self) -> list[object]:
        return [definition for grader in self._graders.values() for definition in grader.definitions()]

    async def start(
        self,
        tokenizer: ModelTokenizer,
        config: Config,
        today: datetime,
        start_model: StartModel,
        columns: Sequence[str],
    ) -> None:
        """`config` names the folders of the models. `columns` are those that any row of the run has."""
        await self._hosts.start()
        for grader in self._all_graders():
            if isinstance(grader, BatchGrader):
                grader.start(tokenizer, self._config.run.steps, columns)
            if isinstance(grader, RewardModel):
                name = config.rewards[grader.key.removeprefix("rewards.")].model
                await grader.start(config.model.auxiliary(str(name)), today, start_model)

    async def close(self) -> None:
        await gather(self._hosts.shared.close(), *(grader.close() for grader in self._all_graders()))

    async def grade_episode(self, task: Task, trajectory: Trajectory) -> Verdicts:
        return (await self._grade(task, [trajectory], needs_group=False))[0]

    async def grade_group(
        self, task: Task, trajectories: Sequence[Trajectory], verdicts: Sequence[Verdicts]
    ) -> list[Reward | Exception]:
        of_group = await self._grade(task, trajectories, needs_group=True)
        return [
            self._combined(task, {OWN: trajectory.reward, **alone, **together})
            for trajectory, alone, together in zip(trajectories, verdicts, of_group, strict=True)
        ]

    async def _grade(self, task: Task, trajectories: Sequence[Trajectory], *, needs_group: bool) -> list[Verdicts]:
        graders = {name: grader for name, grader in self._graders.items() if self._applies(name, task)}
        if function := self._env_of(task)._reward_function:
            graders[OWN] = self._env_graders[function.path, function.workers]
        graders = {name: grader for name, grader in graders.items() if grader.needs_group == needs_group}
        columns = await gather(*(grader.grade(task, trajectories) for grader in graders.values())) if graders else []
        by_name = dict(zip(graders, columns, strict=True))
        return [{name: column[index] for name, column in by_name.items()} for index in range(len(trajectories))]

    def _combined(self, task: Task, verdicts: Verdicts) -> Reward | Exception:
        components: dict[str, float] = {}
        info: dict[str, object] = {}
        for name in dict.fromkeys([OWN, *self._graders]):
            if isinstance(verdict := verdicts.get(name), Exception):
                return verdict
            if verdict is not None:
                prefix = "" if name == OWN else f"{name}/"
                components |= {prefix + part: value for part, value in verdict.components.items()}
                components[name] = verdict.value
                info |= {prefix + part: value for part, value in verdict.info.items()}
        for name in self._rewards.keys() - self._graders.keys() - components.keys() - {OWN, COMPONENTS}:
            if self._applies(name, task):
                log.warning("rewards.%s has no function, model or url, and %s gives no such component.", name, task.env)
        weights = self.weights(task, components) or {OWN: 1.0}
        if unscored := self._unscored(task, weights, components):
            return unscored
        total = math.fsum(weight * components[name] for name, weight in weights.items() if name in components)
        if not self._rewards:
            del components[OWN]
        return Reward(total, components, info)

    def _unscored(self, task: Task, weights: Mapping[str, float], scored: Iterable[str]) -> UnscoredError | None:
        """An answer has no reward if parts that carry weight were asked for one, and none of them gave one."""
        asked = [name for name, weight in weights.items() if weight]
        if not self._env_of(task)._gives_reward and OWN in asked:
            asked.remove(OWN)
        if (components := self._rewards.get(COMPONENTS)) and components.weight and self._applies(COMPONENTS, task):
            asked.append(COMPONENTS)
        if not asked or set(asked) & set(scored):
            return None
        keys = ", ".join("env.reward" if name == OWN else f"rewards.{name}" for name in asked)
        return UnscoredError(
            f"{keys} gave the answer no score, so it is left out of its group. If it should count as wrong, return a "
            "number for it, or set rollout.failure_reward."
        )

    def _env_of(self, task: Task) -> Env:
        return self._env_by_source.get(task.env, self._env)

    def _applies(self, name: str, task: Task) -> bool:
        return task.env in (self._rewards[name].envs or [task.env])

    def _all_graders(self) -> list[Grader]:
        return [*self._graders.values(), *self._env_graders.values()]

    def _grader(self, name: str) -> Grader | None:
        config = self._rewards[name]
        if config.url:
            from rlx.rewards.judge import Judge  # OpenAI's client is slow to import

            return Judge(name, config)
        if config.function:
            return self._function_grader(name, config, self._functions[name], f"rewards.{name}.timeout")
        return RewardModel(name, config) if config.model else None

    def _env_grader(self, function: RewardFunction) -> Grader:
        rollout = self._config.rollout
        config = RewardConfig(max_concurrent=function.workers, retries=rollout.retries, timeout=rollout.timeout)
        return self._function_grader(OWN, config, function, "rollout.timeout")

    def _function_grader(self, name: str, config: RewardConfig, function: RewardFunction, limit: str) -> Grader:
        kind = BatchGrader if function.takes_batches else FunctionGrader
        return kind(name, config, function, self._hosts, limit)
