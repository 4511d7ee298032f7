"""This module holds the launcher of sweeps under `cluster=slurm`. Hydra looks for launchers in this package alone."""

from collections.abc import Sequence

from hydra.core.utils import JobReturn, run_job
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class SubmittingLauncher(Launcher):
    """This launcher submits each member of a sweep as a Slurm job.

    Submitit's launcher makes one array of equal jobs, composes each again whenever it starts, and waits for all.

    Here each member is composed once, now, and its task submits the frozen config with an allocation of its own.
    """

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context = hydra_context
        self.task_function = task_function
        self.config = config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        submitted = []
        for number, overrides in enumerate(job_overrides, initial_job_idx):
            member = self.hydra_context.config_loader.load_sweep_config(self.config, list(overrides))
            member.hydra.job.id = member.hydra.job.num = number
            submitted.append(
                run_job(self.task_function, member, "hydra.sweep.dir", "hydra.sweep.subdir", self.hydra_context)
            )
        return submitted
