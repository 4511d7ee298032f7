"""Computes the metrics of an evaluation, from its saved rollouts.

Copies of a problem are more answers to one problem.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from xxhash import xxh3_128_digest

from rlx.algorithms.estimates import cons_at_k, interval, pass_at_k
from rlx.algorithms.rewards import at_least
from rlx.chat.reasoning import final_answer
from rlx.config.algorithms import EvalConfig
from rlx.config.rewards import ENV_REWARD
from rlx.config.schema import Config
from rlx.data.mixture import Tasks
from rlx.errors import UserError
from rlx.records import Metrics, Reward, Task
from rlx.rollout.metrics import figures_of, floor_of, means, problem_of, subsets_of, thinking_figures

SavedRollout = dict[str, Any]  # a line of a file in rollouts/


def pass_at_k_values(config: Config, tasks: Tasks) -> list[int]:
    """Return the k of pass@k and cons@k. Raises if a problem has too few answers for one that the user asked for."""
    algorithm = config.algorithm
    assert isinstance(algorithm, EvalConfig)
    copies = Counter(problem_of(tasks[index]) for index in config.validation.indices(len(tasks)))
    samples = config.validation.samples_per_prompt
    answers = samples * min(copies.values())
    for k in algorithm.k:
        if k > answers:
            raise UserError(
                f"algorithm.k holds {k}, and a problem gets only {answers} answers. Lower it, or raise "
                f"validation.samples_per_prompt={samples}."
            )
    return algorithm.k or sorted({1, samples, answers})


@dataclass
class _Problem:
    """These are the answers to one problem so far, with the metrics that follow from them."""

    subsets: list[str]
    played: int = 0  # episodes, the failed ones too
    rewards: list[float] = field(default_factory=list)
    right: list[bool] = field(default_factory=list)
    votes: list[bytes] = field(default_factory=list)
    episode_metrics: list[Metrics] = field(default_factory=list)
    scores: Metrics = field(default_factory=dict)
    mean_metrics: Metrics = field(default_factory=dict)


class Scoreboard:
    """The scoreboard gathers an evaluation's rollouts by problem, and computes pass@k, cons@k and their intervals."""

    def __init__(self, samples: int, ks: Sequence[int], confidence: float, env_has_weight: bool) -> None:
        self._samples = samples
        self._ks = ks
        self._confidence = confidence
        self._env_has_weight = env_has_weight
        self._problems: dict[bytes, _Problem] = {}

    def add(self, tasks: Iterable[Task], rollouts: Iterable[SavedRollout]) -> None:
        """Add the tasks that were played, and the rollouts of those of their episodes that have a reward."""
        by_id = {task.id: self._problems.setdefault(problem_of(task), _Problem(subsets_of(task))) for task in tasks}
        for rollout in rollouts:
            problem = by_id[rollout["task_id"]]
            truncated = rollout["finish_reason"] == "length"
            problem.rewards.append(rollout["reward"])
            problem.right.append(self._is_right(rollout))
            problem.votes.append(_vote(rollout))
            problem.episode_metrics.append(
                figures_of(rollout["reward_components"], rollout["generated_tokens"], rollout["turns"], truncated)
                | thinking_figures(rollout.get("thinking_budget_hit"))
            )
        for problem in by_id.values():
            problem.played += self._samples
            problem.scores = self._scores(problem)
            problem.mean_metrics = means(problem.episode_metrics)

    def metrics(self) -> Metrics:
        problems = list(self._problems.values())
        by_subset = defaultdict(list)
        for problem in problems:
            for subset in problem.subsets:
                by_subset[subset].append(problem)
        metrics = {"prompts": float(sum(bool(problem.rewards) for problem in problems))} | self._aggregate(problems)
        for subset, members in by_subset.items():
            metrics |= {f"{subset}/{name}": value for name, value in self._aggregate(members).items()}
        metrics |= means(problem.mean_metrics for problem in problems)
        return {f"val/{name}": value for name, value in metrics.items()}

    def _is_right(self, rollout: SavedRollout) -> bool:
        """Where the environment has checked an answer, a bonus for format or a penalty does not change that."""
        reward = Reward(rollout["reward"], rollout["reward_components"], rollout["grader"])
        if self._env_has_weight and "extracted" in reward.info:
            return at_least(reward.components.get(ENV_REWARD, reward.judged_value), 1)
        return at_least(reward.judged_value, 1)

    def _scores(self, problem: _Problem) -> Metrics:
        """A problem that failures left with fewer than k answers says nothing about k of them."""
        if not problem.rewards:
            return {}
        right = problem.right
        ks = [k for k in self._ks if k <= len(right)]
        return (
            {"reward": fmean(problem.rewards)}
            | {f"pass@{k}": pass_at_k(right, k) for k in ks}
            | {f"cons@{k}": cons_at_k(problem.votes, right, k) for k in ks if k > 1}
        )

    def _aggregate(self, problems: Sequence[_Problem]) -> Metrics:
        metrics: Metrics = {}
        for name in dict.fromkeys(name for problem in problems for name in problem.scores):
            values = [problem.scores[name] for problem in problems if name in problem.scores]
            metrics[name] = fmean(values)
            metrics[f"{name}_low"], metrics[f"{name}_high"] = interval(values, self._confidence)
            if len(values) < len(problems):
                metrics[f"{name}_missing_prompts"] = len(problems) - len(values)
        left_out = [problem.played - len(problem.rewards) for problem in problems]
        if any(left_out):
            metrics["reward_floor"] = floor_of([problem.rewards for problem in problems], left_out)
        return metrics


def _vote(rollout: SavedRollout) -> bytes:
    """Return a hash that is equal for answers that count as one in a majority vote.

    It is of the answer that the grader extracted, or else of the text after any reasoning.
    """
    grader = rollout["grader"]
    if "extracted" in grader:
        answer = grader.get("value", grader["extracted"])
    else:
        last = rollout["messages"][-1]
        answer = final_answer(last["content"]), [call["function"] for call in last.get("tool_calls", ())]
    return xxh3_128_digest(repr(answer).encode(errors="replace"))
