"""Plays the tasks of `algorithm=eval` a step at a time, and keeps their scores."""

import asyncio
from collections.abc import Sequence
from typing import Any, cast

from rlx.artifacts import checksums, files
from rlx.artifacts.checkpoints import RunState, write_versioned
from rlx.artifacts.rollout_writer import RolloutWriter
from rlx.artifacts.rollouts import describe
from rlx.artifacts.run_folder import RunFolder
from rlx.config.algorithms import EvalConfig
from rlx.config.rewards import ENV_REWARD
from rlx.config.schema import Config
from rlx.data.mixture import Tasks
from rlx.errors import UserError
from rlx.records import Group, Metrics, Sampling, StepResult, Task
from rlx.rollout.env_state import ENV_STATE, StatefulEnvs
from rlx.rollout.failures import FailureTracker
from rlx.rollout.groups import GroupPlayer
from rlx.rollout.metrics import problem_of, subsets_of
from rlx.rollout.scoreboard import Scoreboard, pass_at_k_values
from rlx.rollout.validation import play_groups, require_an_episode


class Evaluation:
    """An evaluation goes once through its tasks. On a resume, it reads its scores back from the saved rollouts."""

    def __init__(
        self,
        config: Config,
        tasks: Tasks,
        worker: GroupPlayer,
        sampling: Sampling,
        folder: RunFolder,
        writer: RolloutWriter,
        state: RunState,
        envs: StatefulEnvs,
    ) -> None:
        self._config = config
        self._algorithm = cast(EvalConfig, config.algorithm)
        self._tasks = tasks
        self._worker = worker
        self._sampling = sampling
        self._folder = folder
        self._writer = writer
        self._envs = envs
        env_has_weight = ENV_REWARD not in config.rewards or config.rewards[ENV_REWARD].weight != 0
        ks = pass_at_k_values(config, tasks)
        self._scoreboard = Scoreboard(config.group_size, ks, self._algorithm.confidence, env_has_weight)
        self._failures = FailureTracker(config.group_size, config.rollout)
        self._too_long_prompts = int(state.metrics.get("val/too_long_prompts", 0))
        self._failed_episodes = int(state.metrics.get("val/failed_episodes", 0))
        self._skipped_prompts = int(state.metrics.get("val/skipped_prompts", 0))
        # Each step's file of rollouts has a checksum. Checkpoints of the first release have none.
        self._checksums: list[str] = list(state.data.get("rollouts", []))
        self._read_scores(state.step)

    async def state(self) -> dict[str, Any]:
        return {"rollouts": list(self._checksums), ENV_STATE: await self._envs.current_state()}

    async def play(self, step: int) -> list[Group]:
        """Run the episodes of the next batch of tasks. `step` counts the batches that are done."""
        config = self._config
        groups = await play_groups(config, self._tasks_of(step), self._worker, self._sampling, self._failures)
        self._failures = self._failures.after(groups)
        is_last_step = step + 1 == config.run.steps
        if is_last_step and self._metrics()["val/prompts"] == 0:  # this is the last chance of any result
            require_an_episode(groups)
        return groups

    async def add(self, groups: Sequence[Group], step: int) -> StepResult:
        """Save the rollouts that `play` gave for this step, and return the metrics over all steps so far."""
        await self._writer.write_validation(step + 1, groups)
        path = self._folder.rollouts.path(step + 1, validation=True)
        self._checksums.append(await asyncio.to_thread(checksums.of_file, path))
        lines = [describe(group, each, with_tokens=False) for group in groups for each in group.trajectories]
        self._scoreboard.add([group.task for group in groups if group.outcome != "too_long"], lines)
        self._too_long_prompts += sum(group.outcome == "too_long" for group in groups)
        self._skipped_prompts += sum(group.outcome == "skipped" for group in groups)
        self._failed_episodes += sum(len(group.failures) for group in groups)
        tokens = sum(line["generated_tokens"] for line in lines) + sum(group.discarded_tokens for group in groups)
        return StepResult(self._metrics() | {"tokens/generated": tokens})

    async def write_results(self) -> None:
        self._folder.check_lock()
        tasks = (self._tasks[index] for index in self._config.validation.indices(len(self._tasks)))
        index = ({"task_id": task.id, "problem": problem_of(task).hex(), "subsets": subsets_of(task)} for task in tasks)
        files.write_text(self._folder.prompt_index, map(files.json_line, index))
        write_versioned(self._folder.results, {"confidence": self._algorithm.confidence, "metrics": self._metrics()})

    def _read_scores(self, steps_done: int) -> None:
        too_long = {entry["task_id"] for entry in self._folder.ledger if entry["outcome"] == "too_long"}
        for step in range(steps_done):
            self._check_rollouts(step)
            played = [task for task in self._tasks_of(step) if task.id not in too_long]
            self._scoreboard.add(played, self._folder.rollouts.read(step + 1, validation=True))

    def _check_rollouts(self, step: int) -> None:
        path = self._folder.rollouts.path(step + 1, validation=True)
        if path.exists() and step >= len(self._checksums):
            self._checksums.append(checksums.of_file(path))
        if not path.exists() or checksums.of_file(path) != self._checksums[step]:
            raise UserError(
                f"{path} is missing or damaged, and the evaluation needs its scores. Restore it from a copy, or "
                "evaluate in a new run.dir."
            )

    def _tasks_of(self, step: int) -> list[Task]:
        size = self._algorithm.prompts_per_step
        all_indices = self._config.validation.indices(len(self._tasks))
        return [self._tasks[index] for index in all_indices[step * size : (step + 1) * size]]

    def _metrics(self) -> Metrics:
        counts = {"val/too_long_prompts": self._too_long_prompts, "val/failed_episodes": self._failed_episodes}
        if self._skipped_prompts:
            counts["val/skipped_prompts"] = self._skipped_prompts
        return self._scoreboard.metrics() | counts
