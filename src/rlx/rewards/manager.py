"""Has each entry of the rewards score the episodes, and adds the scores up."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime

from rlx.chat.tokenizer import ModelTokenizer
from rlx.config.build import call_target
from rlx.config.fields import Component
from rlx.config.given import is_given
from rlx.config.rewards import COMPONENTS, ENV_REWARD, FUNCTION_GRADER, RewardConfig, RewardEntry
from rlx.config.schema import Config
from rlx.config.services import with_services
from rlx.config.workers import WorkerPlace
from rlx.data.loading import UNNAMED
from rlx.envs.base import Env
from rlx.envs.function import FunctionEnv
from rlx.envs.tools import ToolsEnv
from rlx.process.concurrency import gather
from rlx.process.user_modules import Source
from rlx.records import Episode, Reward, Task
from rlx.rewards.base import Grader, GraderContext, StartModel
from rlx.rewards.functions import CompletionGrader
from rlx.rewards.processes import RewardProcesses
from rlx.rollout.causes import UnscoredError
from rlx.rollout.scores import NO_REWARD, NoReward, RewardResults

log = logging.getLogger(__name__)


class RewardManager:
    """The manager holds a grader for each entry of the rewards, and combines their results into an episode's reward.

    The entry named `env` is the environment's reward: the function that `env.reward` names, or what `play` returns.
    """

    def __init__(
        self,
        config: Config,
        envs: Mapping[str, Env],
        sources: Mapping[str, Source] | None = None,
        *,
        workers: int = 0,
        place: WorkerPlace | None = None,
    ) -> None:
        """`envs` has the environment of each source, with that of data.train and data.validation under UNNAMED.

        `sources` keep the user's code as it was when the run began. In a run with rollout `workers`, each of those has
        a manager too, which is given its `place`.
        """
        self._workers = place.count if place else workers
        self._place = place
        self._entries: dict[str, RewardEntry] = {}
        if config.needs_engines:
            self._entries = with_services(config.rewards, config)
        self._processes = RewardProcesses(sources or {})
        self._built: list[tuple[RewardEntry, Grader]] = []
        # In the driver of a run with rollout workers, each grader is in one of these.
        self._in_workers: set[Grader] = set()
        self._after_workers: set[Grader] = set()
        env_graders = {source: self._build(ENV_REWARD, _env_entry(env, config)) for source, env in envs.items()}
        named = {name: self._build(name, entry) for name, entry in self._entries.items()}
        # By source and then by name. Sources differ only in the entry `env`.
        self._graders: dict[str, dict[str, Grader]] = {
            source: {name: grader for name, grader in (named | {ENV_REWARD: env_grader}).items() if grader}
            for source, env_grader in env_graders.items()
        }

    def _build(self, name: str, entry: RewardEntry | None) -> Grader | None:
        """Returns None for an entry that is only a weight. Sources with the same `env.reward` share its limits."""
        if not (entry and (target := entry.grader_target)):
            return None
        if self._place:
            if not self._is_for_workers(entry):
                return None
            entry = replace(entry, max_concurrent=self._place.share(entry.max_concurrent))
        for built_from, grader in self._built:
            if (grader.name, built_from) == (name, entry):
                return grader
        grader = call_target(Component(target), name=name, config=entry, processes=self._processes)
        self._built.append((entry, grader))
        if self._workers and not self._place:
            (self._in_workers if self._is_for_workers(entry) else self._after_workers).add(grader)
        return grader

    def _is_for_workers(self, entry: RewardEntry) -> bool:
        """Reward models, judges and given functions belong to the run. So does a limit that is too low to share."""
        is_function = entry.grader_target == FUNCTION_GRADER and not is_given(str(entry.function))
        return is_function and entry.max_concurrent >= self._workers

    @property
    def sources(self) -> Mapping[str, Source]:
        """These are the user's modules, as the run has kept them."""
        return self._processes.sources

    def user_code(self, source: str) -> dict[str, Sequence[object]]:
        """Return, by entry, the user's functions and modules that may score the episodes of a source."""
        return {name: grader.user_code for name, grader in self._graders[source].items()}

    def weights(self, task: Task, parts: Iterable[str]) -> dict[str, float]:
        """Return the weights for a reward that has these parts, or nothing if the config has no `rewards`."""
        if not self._entries:
            return {}
        weights = {name: entry.weight for name, entry in self._entries.items() if self._applies(name, task)}
        if COMPONENTS in weights:
            # What a grader logs besides its reward is called NAME/..., and is no component of the environment's.
            components = [name for name in sorted(parts) if name != ENV_REWARD and "/" not in name]
            weights = dict.fromkeys(components, weights.pop(COMPONENTS)) | weights
        return {ENV_REWARD: 1.0} | weights

    def check_columns(self, columns: Sequence[str]) -> None:
        for _, grader in self._built:
            grader.check_columns(columns)

    async def start_processes(self) -> None:
        """Start the process that imports the user's reward modules."""
        if any(isinstance(grader, CompletionGrader) and grader not in self._in_workers for _, grader in self._built):
            await self._processes.start()

    async def start_graders(
        self,
        tokenizer: ModelTokenizer,
        config: Config,
        today: datetime,
        start_model: StartModel | None,
        columns: Sequence[str],
    ) -> None:
        """GraderContext describes the arguments."""
        for _, grader in self._built:
            await grader.start(GraderContext(tokenizer, config, today, start_model, columns))

    async def close(self) -> None:
        await gather(self._processes.close(), *(grader.close() for _, grader in self._built))

    async def grade_episode(self, task: Task, episode: Episode, env_reward: Reward | NoReward) -> RewardResults:
        [results] = await self._grade(task, [episode], lambda grader: not grader.scores_whole_group)
        return results if env_reward is NO_REWARD else {ENV_REWARD: env_reward, **results}

    async def grade_group(self, task: Task, episodes: Sequence[Episode]) -> list[RewardResults]:
        return await self._grade(task, episodes, lambda grader: grader.scores_whole_group)

    async def combine(
        self, task: Task, episodes: Sequence[Episode], results: Sequence[RewardResults]
    ) -> list[Reward | Exception]:
        remaining = await self._grade(task, episodes, lambda grader: grader in self._after_workers)
        return [self._combine(task, {**early, **late}) for early, late in zip(results, remaining, strict=True)]

    async def _grade(
        self, task: Task, episodes: Sequence[Episode], is_due: Callable[[Grader], bool]
    ) -> list[RewardResults]:
        graders = [
            grader
            for name, grader in self._graders_of(task).items()
            if is_due(grader) and (name == ENV_REWARD or self._applies(name, task))
        ]
        results = await gather(*(grader.grade(task, episodes) for grader in graders)) if graders else []
        return [
            {grader.name: of_grader[index] for grader, of_grader in zip(graders, results, strict=True)}
            for index in range(len(episodes))
        ]

    def _combine(self, task: Task, results: RewardResults) -> Reward | Exception:
        """Return the weighted sum with each result as a component, or the first error among the results."""
        graders = self._graders_of(task)
        # An environment that gives no reward, as under env=prompts, is logged as giving 0.
        components: dict[str, float] = {} if ENV_REWARD in results else {ENV_REWARD: 0.0}
        info: dict[str, object] = {}
        for name in dict.fromkeys([ENV_REWARD, *graders]):
            result = results.get(name)
            if isinstance(result, Exception):
                return result
            if result is not None:
                prefix = "" if name == ENV_REWARD else f"{name}/"
                components |= {prefix + part: value for part, value in result.components.items()}
                components[name] = result.value
                info |= {prefix + part: value for part, value in result.info.items()}
        for name in self._entries.keys() - graders.keys() - components.keys() - {ENV_REWARD, COMPONENTS}:
            if self._applies(name, task):
                log.warning("rewards.%s has no function, model or url, and %s gives no such component.", name, task.env)
        weights = self.weights(task, components) or {ENV_REWARD: 1.0}
        if ENV_REWARD not in results:
            del weights[ENV_REWARD]
        if error := self._unscored_error(task, weights, components):
            return error
        total = math.fsum(weight * components[name] for name, weight in weights.items() if name in components)
        if not self._entries:
            del components[ENV_REWARD]
        return Reward(total, components, info)

    def _unscored_error(self, task: Task, weights: Mapping[str, float], scored: Iterable[str]) -> UnscoredError | None:
        """An answer has no reward if entries that carry weight were asked for one, and none of them gave one."""
        asked = [name for name, weight in weights.items() if weight]
        if COMPONENTS in self._entries and self._entries[COMPONENTS].weight and self._applies(COMPONENTS, task):
            asked.append(COMPONENTS)
        if not asked or set(asked) & set(scored):
            return None
        keys = ", ".join("env.reward" if name == ENV_REWARD else f"rewards.{name}" for name in asked)
        return UnscoredError(
            f"{keys} gave the answer no score, so it is left out of its group. If it should count as wrong, return a "
            "number for it, or set rollout.failure_reward."
        )

    def _graders_of(self, task: Task) -> dict[str, Grader]:
        """A task of a source has that source's name as its `env`."""
        return self._graders[task.env if task.env in self._graders else UNNAMED]

    def _applies(self, name: str, task: Task) -> bool:
        envs = self._entries[name].envs
        return not envs or task.env in envs


def _env_entry(env: Env, config: Config) -> RewardConfig | None:
    """Return the entry that `env.reward` stands for, if that is set. Its retries and timeout are those of `rollout`."""
    if not (isinstance(env, FunctionEnv | ToolsEnv) and env.reward):
        return None
    rollout = config.rollout
    entry = RewardConfig(function=env.reward, args=env.reward_args, retries=rollout.retries, timeout=rollout.timeout)
    if isinstance(env, FunctionEnv):
        entry.max_concurrent = env.workers
    return entry
