"""Sends each step's metrics to all the places that show them."""

import logging
from collections import deque
from collections.abc import Sequence

from rlx.artifacts import health
from rlx.artifacts.collapse import CollapseDetector
from rlx.artifacts.console import Progress
from rlx.artifacts.diagnosis import collapse_behind, diagnosis
from rlx.artifacts.loggers import Logger
from rlx.artifacts.run_folder import RunFolder
from rlx.records import Metrics

log = logging.getLogger(__name__)


class MetricsRecorder:
    """This writes metrics to metrics.jsonl, the loggers and the console, and warns if they show a failing run."""

    def __init__(self, folder: RunFolder, loggers: Sequence[Logger], progress: Progress, total_steps: int) -> None:
        self._folder = folder
        self._loggers = loggers
        self._progress = progress
        self._first_step = next((metrics for metrics in folder.metrics if metrics["step"]), None)
        self._recent_steps: deque[Metrics] = deque(maxlen=min(health.WINDOW, total_steps))
        self._reported_symptoms: set[str] = set()
        self._detector = CollapseDetector(folder.rollouts, folder.metrics)
        self._has_reported_collapse = False  # by this process, so that a resume says it again

    def record(self, metrics: Metrics) -> None:
        self._folder.metrics.append([metrics])
        for logger in self._loggers:
            logger.log(metrics)
        self._progress.show(metrics)
        self._check_collapse(metrics)
        if metrics["step"]:
            self._check_health(metrics)

    def close_progress_bar(self) -> None:
        self._progress.close()

    def explain_failure(self, error: BaseException) -> None:
        """Say so if the run has collapsed, which may be why it stops with this error."""
        if not self._has_reported_collapse and (collapse := collapse_behind(str(error), self._detector)):
            log.warning("%s", diagnosis(collapse, self._folder))

    def _check_collapse(self, metrics: Metrics) -> None:
        self._detector.add(metrics)
        collapse = self._detector.collapse
        if collapse and not self._has_reported_collapse:
            log.warning("%s", diagnosis(collapse, self._folder))
        elif self._has_reported_collapse and not collapse:
            log.info("The run has recovered by step %d.", metrics["step"])
        self._has_reported_collapse = bool(collapse)

    def _check_health(self, metrics: Metrics) -> None:
        self._first_step = self._first_step or metrics
        self._recent_steps.append(metrics)
        if len(self._recent_steps) != self._recent_steps.maxlen:
            return
        may_have_collapsed = self._detector.collapse or self._detector.is_in_doubt
        for symptom, message in health.symptoms(self._first_step, self._recent_steps):
            if may_have_collapsed and symptom not in health.APART_FROM_A_COLLAPSE:
                continue
            if symptom not in self._reported_symptoms:
                self._reported_symptoms.add(symptom)
                log.warning(message)
