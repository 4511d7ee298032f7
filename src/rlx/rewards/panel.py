"""Puts a group before its graders, and adds their verdicts up."""

import logging
from collections.abc import Iterable, Mapping
from datetime import datetime

from rlx.config.rewards import COMPONENTS, OWN, RewardConfig
from rlx.config.schema import Config
from rlx.config.sections import ModelConfig
from rlx.config.services import with_services
from rlx.envs.base import Env
from rlx.process.together import gather
from rlx.records import Reward, Task, Trajectory
from rlx.rewards.base import Grader, Verdict
from rlx.rewards.functions import FunctionGrader
from rlx.rewards.reward_model import RewardModel, StartModel

log = logging.getLogger(__name__)


class Panel:
    def __init__(self, config: Config, env: Env) -> None:
        self._config, self._env = config, env
        self._rewards: dict[str, RewardConfig] = (
            with_services(config.rewards, config) if config.algorithm.samples else {}
        )
        self._graders = {name: grader for name in self._rewards if (grader := self._grader(name))}
        self._batch_rewards: dict[tuple[str, int], Grader] = {}  # those that environments name

    def weights(self, task: Task, parts: Iterable[str]) -> dict[str, float]:
        """For a reward that has these parts. Empty if the environment's own reward is all there is."""
        named = {name: own.weight for name, own in self._rewards.items() if self._applies(name, task)}
        if (weight := named.pop(COMPONENTS, None)) is not None:  # a grader's own figures have its name and a slash
            named = {name: weight for name in sorted(parts) if name != OWN and "/" not in name} | named
        return {OWN: 1.0} | named if self._rewards else {}

    def source_code(self) -> list[str]:
        return [grader.source_code() for grader in self._graders.values()]

    async def start(self, policy: ModelConfig, today: datetime, start_model: StartModel) -> None:
        for grader in self._graders.values():
            if isinstance(grader, RewardModel):
                await grader.start(policy, today, start_model)

    async def close(self) -> None:
        await gather(*(grader.close() for grader in [*self._graders.values(), *self._batch_rewards.values()]))

    async def grade(self, task: Task, trajectories: list[Trajectory]) -> list[Reward | Exception]:
        graders = {name: grader for name, grader in self._graders.items() if self._applies(name, task)}
        if named := self._env._batch_reward(task):
            graders[OWN] = self._batch_reward(*named)
        if not graders and not self._rewards:
            return [trajectory.reward for trajectory in trajectories]
        verdicts = await gather(*(grader.grade(task, trajectories) for grader in graders.values()))
        return [
            self._combined(task, trajectory.reward, {name: row[n] for name, row in zip(graders, verdicts, strict=True)})
            for n, trajectory in enumerate(trajectories)
        ]

    def _combined(self, task: Task, own: Reward, verdicts: Mapping[str, Verdict]) -> Reward | Exception:
        components: dict[str, float] = {}
        info: dict[str, object] = {}
        for name, verdict in {OWN: own, **verdicts}.items():
            if isinstance(verdict, Exception):
                return verdict
            if verdict is not None:
                prefix = "" if name == OWN else f"{name}/"
                components |= {prefix + part: value for part, value in verdict.components.items()}
                components[name] = verdict.value
                info |= {prefix + part: value for part, value in verdict.info.items()}
        if not self._rewards:
            return Reward(components.pop(OWN, 0.0), components, info)
        for name in self._rewards.keys() - self._graders.keys() - components.keys() - {OWN, COMPONENTS}:
            if self._applies(name, task):
                log.warning("rewards.%s has no function, model or url, and %s gives no such component.", name, task.env)
        weights = self.weights(task, components)
        return Reward(sum(weight * components.get(name, 0.0) for name, weight in weights.items()), components, info)

    def _applies(self, name: str, task: Task) -> bool:
        return task.env in (self._rewards[name].envs or [task.env])

    def _grader(self, name: str) -> Grader | None:
        config = self._rewards[name]
        if config.url:
            from rlx.rewards.judge import Judge  # aiohttp is slow to import

            return Judge(name, config)
        if config.function:
            return FunctionGrader(name, config, self._config.run.steps)
        return RewardModel(name, config) if config.model else None

    def _batch_reward(self, path: str, workers: int) -> Grader:
        if (path, workers) not in self._batch_rewards:
            rollout = self._config.rollout
            config = RewardConfig(
                function=path, max_concurrent=workers, retries=rollout.retries, timeout=rollout.timeout
            )
            self._batch_rewards[path, workers] = FunctionGrader(OWN, config, self._config.run.steps)
        return self._batch_rewards[path, workers]
