"""The rules that finish a run before `run.steps`: a target, a lack of improvement, and the end of its epochs."""

from collections.abc import Iterable
from typing import Any

from rlx.artifacts.ranking import StepScore, rank_of
from rlx.config.schema import Config
from rlx.records import Metrics


class EarlyFinish:
    """This follows `checkpoint.metric`. It has no state to save, since the recorded metrics tell all that it knows."""

    def __init__(self, config: Config, recorded: Iterable[Metrics]) -> None:
        self._run = config.run
        self._metric, self._mode = str(config.checkpoint.metric), str(config.checkpoint.mode)
        self._best: StepScore | None = None
        self._since_best = 0  # measurements
        for metrics in recorded:
            self.note(metrics)

    def note(self, metrics: Metrics) -> None:
        """Count a step that has been recorded."""
        if self._metric not in metrics:
            return
        if self._improves(metrics):
            self._best, self._since_best = self._score(metrics), 0
        else:
            self._since_best += 1

    def cause(self, metrics: Metrics, data_state: dict[str, Any]) -> str | None:
        """Return why the run finishes with this step, which is not yet noted, or None if it goes on."""
        run, name = self._run, self._metric
        position = data_state["train"]
        # Groups that were filtered or skipped use up the epochs in fewer steps than were planned.
        if run.epochs and position["cursor"] >= run.prompts_in_epochs(position["tasks"]):
            return f"the run has gone through run.epochs={run.epochs:g}"
        if name not in metrics:
            return None
        # The score counts a validation's failed episodes as wrong, so that they cannot carry a run to its target.
        if run.stop_at is not None and self._score(metrics).value >= self._score({name: run.stop_at}).value:
            return f"{name} has reached run.stop_at={run.stop_at:g}"
        if run.patience and not self._improves(metrics) and self._since_best + 1 >= run.patience:
            return f"{name} has not improved in run.patience={run.patience} measurements"
        return None

    def _score(self, metrics: Metrics) -> StepScore:
        return rank_of(metrics, self._metric, self._mode)

    def _improves(self, metrics: Metrics) -> bool:
        return self._best is None or self._score(metrics).value > self._best.value
