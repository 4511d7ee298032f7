"""`algorithm=eval`: a step plays some of the prompts, and its metrics cover all that have been played so far."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack
from statistics import fmean
from typing import Any

from rlx.algorithms.estimates import cons_at_k, interval, pass_at_k
from rlx.artifacts.checkpoints import write_versioned
from rlx.config.algorithms import EvalConfig
from rlx.records import Group, Metrics
from rlx.rollout.failures import FailureStreaks
from rlx.trainers import validation
from rlx.trainers.playing import PlayingTrainer
from rlx.trainers.session import Session
from rlx.trainers.statistics import figures_of, means

Line = dict[str, Any]  # a saved rollout

_COUNTS = ("val/too_long_prompts", "val/failed_episodes")


class Evaluator(PlayingTrainer[EvalConfig]):
    async def _start(self, session: Session, started: AsyncExitStack) -> None:
        await super()._start(session, started)
        self._figures: dict[str, list[float]] = defaultdict(list)  # by metric, for each prompt
        self._failures = FailureStreaks(self._config.group_size, self._config.rollout.max_failed_groups)
        self._counts = Counter({name: int(session.state.metrics.get(name, 0)) for name in _COUNTS})
        for step in range(1, session.step + 1):
            self._add(self._folder.rollouts.read(step, validation=True))

    async def _start_policies(self, session: Session) -> None:
        await session.restore({})

    async def _step(self, session: Session) -> None:
        with session.timing("rollout"):
            groups = await session.interruptible(self._watch(self._play, session.step))
        self._folder.rollouts.write(
            session.step + 1, lines := validation.lines_of(self._config, groups), validation=True
        )
        self._enter_in_ledger(groups, session.step + 1, success="evaluated")
        self._add(lines)
        self._counts["val/too_long_prompts"] += sum(group.outcome == "too_long" for group in groups)
        self._counts["val/failed_episodes"] += sum(len(group.failures) for group in groups)
        session.advance(self._metrics() | {"tokens/generated": sum(line["generated_tokens"] for line in lines)}, {})

    async def _play(self, step: int) -> list[Group]:
        config, tasks, size = self._config, self._experiment.data.train, self._algorithm.prompts_per_step
        assert tasks is not None
        places = config.validation.places(len(tasks))[step * size :][:size]
        chosen = (tasks[place] for place in places)
        groups = await validation.play(config, chosen, self._episodes, self._sampling, self._failures)
        self._failures = self._failures.after(groups)
        if not self._figures and step + 1 == config.run.steps:
            validation.require_any(groups)
        return groups

    def _add(self, lines: Iterable[Line]) -> None:
        groups = defaultdict(list)
        for line in lines:
            groups[line["group_id"]].append(line)
        for group in groups.values():
            scores = _scores(group, self._algorithm.k or sorted({1, self._config.validation.samples_per_prompt}))
            by_env = {f"env/{group[0]['env']}/{name}": value for name, value in scores.items()}
            for name, value in (scores | by_env | means(map(_figures, group))).items():
                self._figures[f"val/{name}"].append(value)

    def _metrics(self) -> Metrics:
        metrics = {"val/prompts": float(len(self._figures.get("val/reward", ())))}
        for name, values in self._figures.items():
            metrics[name] = fmean(values)
            if name.endswith("/reward") or "@" in name:
                metrics[f"{name}_low"], metrics[f"{name}_high"] = interval(values, self._algorithm.confidence)
        return metrics | dict(self._counts)

    async def _deliver(self) -> None:
        write_versioned(self._folder.results, {"confidence": self._algorithm.confidence, "metrics": self._metrics()})


def _scores(group: list[Line], ks: list[int]) -> Metrics:
    """Where episodes failed and fewer than k are left, those are the one subset."""
    right = [line["reward"] >= 1 for line in group]
    answers = [str(line["grader"].get("extracted", line["messages"][-1]["content"].strip())) for line in group]
    return (
        {"reward": fmean(line["reward"] for line in group)}
        | {f"pass@{k}": pass_at_k(right, min(k, len(group))) for k in ks}
        | {f"cons@{k}": cons_at_k(answers, right, min(k, len(group))) for k in ks if k > 1}
    )


def _figures(line: Line) -> Metrics:
    truncated = line["finish_reason"] == "length"
    return figures_of(line["reward_components"], line["generated_tokens"], line["turns"], truncated)
