"""`algorithm=eval`: a step plays some of the prompts, and its metrics cover all that have been played so far."""

from collections import Counter
from contextlib import AsyncExitStack

from rlx.artifacts import checksums
from rlx.artifacts.checkpoints import write_versioned
from rlx.artifacts.run import Run
from rlx.config.algorithms import EvalConfig
from rlx.config.rewards import ENV_REWARD
from rlx.errors import UserError
from rlx.records import Group, Metrics, Task
from rlx.rollout import validation
from rlx.rollout.failures import FailureWatch
from rlx.rollout.scoreboard import Scoreboard, ks_of
from rlx.trainers.playing import PlayingTrainer

_COUNTS = ("val/too_long_prompts", "val/failed_episodes")


class Evaluator(PlayingTrainer[EvalConfig]):
    async def _start(self, session: Run, started: AsyncExitStack) -> None:
        await super()._start(session, started)
        config, tasks = self._config, self._experiment.data.train
        assert tasks is not None
        env_has_weight = ENV_REWARD not in config.rewards or config.rewards[ENV_REWARD].weight != 0
        ks, confidence = ks_of(config, tasks), self._algorithm.confidence
        self._scoreboard = Scoreboard(config.group_size, ks, confidence, env_has_weight)
        self._failures = FailureWatch(config.group_size, config.rollout)
        self._counts = Counter({name: int(session.state.metrics.get(name, 0)) for name in _COUNTS})
        too_long = {entry["task_id"] for entry in self._folder.ledger if entry["outcome"] == "too_long"}
        self._checksums: list[str] = session.state.data.get("rollouts", [])  # the first release stored none
        for step in range(session.step):
            self._check_rollouts(step)
            played = [task for task in self._tasks_of(step) if task.id not in too_long]
            self._scoreboard.add(played, self._folder.rollouts.read(step + 1, validation=True))

    def _check_rollouts(self, step: int) -> None:
        """The scores so far are read back from the rollouts, which makes those a part of the checkpoint."""
        path = self._folder.rollouts.path(step + 1, validation=True)
        if path.exists() and step >= len(self._checksums):
            self._checksums.append(checksums.of_file(path))
        if not path.exists() or checksums.of_file(path) != self._checksums[step]:
            raise UserError(
                f"{path} is missing or damaged, and the evaluation needs its scores. Restore it from a copy, or "
                "evaluate in a new run.dir."
            )

    async def _start_policies(self, session: Run) -> None:
        await session.restore({})

    async def _step(self, session: Run) -> None:
        with session.timing("rollout"):
            groups = await session.interruptible(self._watch(self._play, session.step))
        self._folder.rollouts.write(
            session.step + 1, lines := validation.lines_of(self._config, groups), validation=True
        )
        self._enter_in_ledger(groups, session.step + 1, success="evaluated")
        self._scoreboard.add([group.task for group in groups if group.outcome != "too_long"], lines)
        self._counts["val/too_long_prompts"] += sum(group.outcome == "too_long" for group in groups)
        self._counts["val/failed_episodes"] += sum(len(group.failures) for group in groups)
        self._checksums = [*self._checksums, checksums.of_file(self._folder.rollouts.path(session.step + 1, True))]
        generated = sum(line["generated_tokens"] for line in lines)
        session.advance(self._metrics() | {"tokens/generated": generated}, {"rollouts": self._checksums})

    async def _play(self, step: int) -> list[Group]:
        config = self._config
        groups = await validation.play(config, self._tasks_of(step), self._episodes, self._sampling, self._failures)
        self._failures = self._failures.after(groups)
        if step + 1 == config.run.steps and not self._metrics()["val/prompts"]:
            validation.require_any(groups)
        return groups

    def _tasks_of(self, step: int) -> list[Task]:
        tasks, size = self._experiment.data.train, self._algorithm.prompts_per_step
        assert tasks is not None
        return [tasks[place] for place in self._config.validation.places(len(tasks))[step * size :][:size]]

    def _metrics(self) -> Metrics:
        return self._scoreboard.metrics() | dict(self._counts)

    async def _deliver(self) -> None:
        self._folder.check_held()
        write_versioned(self._folder.results, {"confidence": self._algorithm.confidence, "metrics": self._metrics()})
