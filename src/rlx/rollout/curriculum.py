"""`algorithm.curriculum`: the nearer a task's recent pass rate is to 0 or to 1, the more rarely it is played."""

import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from rlx.algorithms.rewards import at_least
from rlx.config.algorithms import GrpoConfig
from rlx.records import Group, Metrics, Task
from rlx.seeds import derive_seed

log = logging.getLogger(__name__)

_SEEDS = 2**63
_FIRST_RATE = 0.5  # so that one unlucky group does not starve a hard task, which then might never be learnt
_SMALLEST_GROUP = 8  # a smaller one, such as PPO's of 1, would make every task look useless


class PassRateCurriculum:
    """The curriculum decides, each time that a task comes up in the order of the data, whether it is played.

    The order itself stays, so each task still ends once in each epoch, and a checkpoint still needs only a cursor.
    """

    def __init__(self, config: GrpoConfig, seed: int, fingerprint: str, saved: dict[str, Any] | None) -> None:
        """`fingerprint` is that of the training data. Rates that were `saved` for other data are of other tasks."""
        self._config = config
        self._seed = seed
        self._fingerprint = fingerprint
        # For each task that has been played, by its id.
        self._rates: dict[str, float] = dict(saved["rates"]) if saved and saved["content"] == fingerprint else {}
        self._has_seen_a_pass = bool(saved and saved["has_seen_a_pass"])

    def state(self) -> dict[str, Any]:
        return {"content": self._fingerprint, "rates": dict(self._rates), "has_seen_a_pass": self._has_seen_a_pass}

    def admits(self, epoch: int, task: Task) -> bool:
        return derive_seed(self._seed, "curriculum", epoch, task.id) / _SEEDS < self._probability(task)

    def update(self, groups: Sequence[Group]) -> Metrics:
        """Move the pass rates towards the results of a step's groups, and return the curriculum's metrics."""
        config, decay = self._config, self._config.curriculum_decay
        pass_rates = []
        for group in groups:
            if not group.trajectories:
                continue
            passed = fmean(
                at_least(each.reward.judged_value, config.curriculum_pass_reward) for each in group.trajectories
            )
            self._rates[group.task.id] = decay * self._rates.get(group.task.id, _FIRST_RATE) + (1 - decay) * passed
            pass_rates.append(passed)
        self._has_seen_a_pass |= any(pass_rates)
        if not self._has_seen_a_pass and groups[-1].epoch:
            log.warning(
                "In a whole epoch, no episode has reached algorithm.curriculum_pass_reward=%g, so the curriculum "
                "cannot tell tasks apart. Set that key to the reward of a right answer.",
                config.curriculum_pass_reward,
            )
        return {"curriculum/pass_rate": fmean(pass_rates), "curriculum/tasks_seen": len(self._rates)}

    def _probability(self, task: Task) -> float:
        """This is the chance that a group has both a pass and a miss, without which it teaches nothing."""
        if task.id not in self._rates:
            return 1.0
        rate, size = self._rates[task.id], max(self._config.group_size, _SMALLEST_GROUP)
        return max(1 - rate**size - (1 - rate) ** size, self._config.curriculum_min_probability)
