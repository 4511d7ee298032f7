"""Sends each step's metrics to all the places that show them."""

import logging
from collections import deque
from collections.abc import Sequence

from rlx.artifacts import health
from rlx.artifacts.console import Progress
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

    def record(self, metrics: Metrics) -> None:
        self._folder.metrics.append([metrics])
        for logger in self._loggers:
            logger.log(metrics)
        self._progress.show(metrics)
        if metrics["step"]:
            self._check_health(metrics)

    def close_progress_bar(self) -> None:
        self._progress.close()

    def _check_health(self, metrics: Metrics) -> None:
        self._first_step = self._first_step or metrics
        self._recent_steps.append(metrics)
        if len(self._recent_steps) != self._recent_steps.maxlen:
            return
        for symptom, message in health.symptoms(self._first_step, self._recent_steps):
            if symptom not in self._reported_symptoms:
                self._reported_symptoms.add(symptom)
                log.warning(message)
