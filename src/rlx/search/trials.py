"""Runs a search's trials to their end, here or as Slurm jobs, and tells the sweeper how each went."""

import logging
import math
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import optuna
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from optuna.trial import FrozenTrial, TrialState

from rlx.cluster.slurm.commands import NoAnswerError
from rlx.cluster.slurm.waiting import wait_for_job
from rlx.config.secrets import concealed
from rlx.errors import Interrupted, RunError, first_line
from rlx.search.objective import has_finished, objective
from rlx.search.plan import SearchPlan

log = logging.getLogger(__name__)


class TrialFailed(RunError):
    """A trial has ended without a value."""


class TrialLauncher:
    """This stands between the sweeper and Hydra's launcher. It adds the fixed overrides, and waits for Slurm's jobs."""

    def __init__(self, launcher: Launcher, study: optuna.Study, plan: SearchPlan) -> None:
        self._launcher = launcher
        self._study = study
        self._plan = plan

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        """The sweeper has just asked the study for these trials, so they are those that it lists as running."""
        trials = self._study.get_trials(states=[TrialState.RUNNING])
        if len(trials) != len(job_overrides):
            raise RunError("Another search uses this study. Give each its own hydra.sweeper.study_name.")
        if not self._plan.example.cluster.submit:
            return [self._reported(trial, self._start(trial)) for trial in trials]
        errors = [self._start(trial) for trial in trials]
        return [self._reported(trial, error or self._wait(trial)) for trial, error in zip(trials, errors, strict=True)]

    def _folder(self, trial: FrozenTrial) -> Path:
        return (self._plan.root / self._plan.space.folder(trial.params)).expanduser()

    def _start(self, trial: FrozenTrial) -> str:
        """Run the trial, or submit it. Return the cause if that fails."""
        log.info("\nTrial %d: %s", trial.number, shown(trial.params))
        [job] = self._launcher.launch([self._plan.space.arguments(trial.params)], trial.number)
        if job.status == JobStatus.COMPLETED:
            if not self._plan.example.cluster.submit and not has_finished(self._folder(trial)):
                raise Interrupted(None)  # ahead of cluster.time
            return ""
        error = job._return_value
        if isinstance(error, NoAnswerError):  # which is no fault of this trial's, and would use up all the others
            raise error
        if isinstance(error, RunError):
            return str(error)
        log.error("".join(traceback.format_exception(error)))
        return concealed(first_line(error))

    def _wait(self, trial: FrozenTrial) -> str:
        folder = self._folder(trial)
        return wait_for_job(folder, lambda: has_finished(folder))

    def _reported(self, trial: FrozenTrial, error: str) -> JobReturn:
        checkpoint = self._plan.example.checkpoint
        value = objective(self._folder(trial), checkpoint)
        job = JobReturn(overrides=[shown(trial.params)], status=JobStatus.COMPLETED)
        if value is None or (error and math.isfinite(value)):  # the folder may hold a run with other settings
            error = error or f"Its metrics have no {checkpoint.metric}. Check checkpoint.metric."
            log.warning("Trial %d failed: %s", trial.number, error)
            job.status, job.return_value = JobStatus.FAILED, TrialFailed(f"Trial {trial.number} failed.")
            return job
        if math.isfinite(value):
            log.info("Trial %d has %s %.4g.", trial.number, checkpoint.metric, value)
        else:
            log.warning("Trial %d collapsed, so it counts as the worst.", trial.number)
        job.return_value = value
        return job


def shown(params: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in params.items())
