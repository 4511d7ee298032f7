"""This module submits one run, and returns at once."""

import logging
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from rlx.artifacts.run_folder import RunFolder
from rlx.cluster.slurm.commands import is_active, job_field, slurm
from rlx.cluster.slurm.freeze import freeze
from rlx.cluster.slurm.job import Frozen, JobRecord
from rlx.cluster.slurm.resources import NodeKind, node_kinds
from rlx.cluster.slurm.script import JobScript, job_script
from rlx.cluster.slurm.supervisor import supervise
from rlx.config.clusters import ClusterConfig
from rlx.config.schema import Config, flatten, to_dict
from rlx.config.secrets import concealed, map_texts
from rlx.config.variables import plain_values
from rlx.errors import RunError, UserError
from rlx.terminal import say

log = logging.getLogger(__name__)

_ADVICE = "Check the keys of cluster; dry_run=true prints the script."


class _Executor(submitit.SlurmExecutor):
    """This is submitit's executor with rlx's batch script.

    submitit's script has no place for a supervisor, and its warning signal may come a minute early.
    """

    def __init__(self, folder: Path, script: JobScript) -> None:
        super().__init__(folder)
        self.script = script

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self.script.text

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        return ["sbatch", *self.script.options, str(submission_file_path)]


def submit(config: Config, command: str, *, trial: bool = False) -> None:
    """Submit the run as a job. With `trial`, only ask whether Slurm would take the job."""
    folder = RunFolder(Path(str(config.run.dir)).expanduser().absolute())
    config = replace(config, run=replace(config.run, dir=str(folder.path)))
    record = JobRecord(folder.path)
    frozen = Frozen(record.folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")
    script_for = partial(job_script, config, frozen, record.folder, _awaited(config))
    if config.dry_run:
        _print_script(config.cluster, script_for)
        return
    if folder.is_finished(config.run.steps):
        log.info(folder.finished_note)
        return
    if not shutil.which("sbatch"):
        raise UserError("There is no sbatch here. Work on a login node of the cluster; dry_run=true needs none.")
    script = script_for(node_kinds(config.cluster) if config.cluster.gpus_per_node else [])
    if trial:
        try:
            with _submitting({}):
                slurm("sbatch", "--test-only", *script.options, text=script.text)
        except RunError as error:
            raise UserError(f"Slurm refuses {config.run.name}: {error}\n{_ADVICE}") from None
        return
    with record.locked():
        job = record.read().get("id")
        state = job_field(job, "%T") if job else ""
        if is_active(state):
            log.info("Job %s is %s for this run, so it is not submitted again.", job, state.lower())
            return
        if folder.is_in_use():
            raise UserError(f"{folder.path} is in use by another process. Stop that, or name another run.dir.")
        record.write(config=concealed(to_dict(config)), from_variables=plain_values())
        job = _send(config, command, frozen, script)
        record.update(id=job)
    log.info(
        "Submitted job %s.\n  Run folder: %s\n  Log:        %s\n  To repeat:  %s",
        job,
        folder.path,
        record.folder / f"{job}.log",
        command,
    )


def _print_script(cluster: ClusterConfig, script_for: Callable[[list[NodeKind]], JobScript]) -> None:
    """Print the batch script. A dry run needs no Slurm, and says what it could not ask."""
    try:
        kinds = node_kinds(cluster, tries=1) if cluster.gpus_per_node else []
        note = ""
    except (RunError, UserError):
        kinds = []
        note = "# sinfo does not answer here. A submission fits the cores and the memory to the nodes.\n"
    say(f"\n{script_for(kinds).text}{note}".removesuffix("\n"))


def _send(config: Config, command: str, frozen: Frozen, script: JobScript) -> str:
    executor = _Executor(frozen.folder, script)
    try:
        freeze(frozen, [config.model.name] if config.cluster.after else [], flatten(to_dict(config)))
        # The copy of the working directory has other folders above it.
        config = map_texts(config, lambda text: os.path.abspath(text) if text.startswith("../") else text)  # noqa: PTH100
        with _submitting(script.variables | frozen.save(config, command)):
            return executor.submit(supervise, frozen).job_id
    except BaseException as error:
        shutil.rmtree(frozen.folder, ignore_errors=True)
        if isinstance(error, FailedJobError):
            raise UserError(f"Slurm refused the job: {error}\n{_ADVICE}") from None
        raise


@contextmanager
def _submitting(variables: dict[str, str]) -> Iterator[None]:
    """Set up the environment of sbatch, with these variables for the job.

    From inside another job, its variables would bind this one's CPUs, and SBATCH_ variables would win over the script.
    Slurm's own address must stay.
    """
    address = {name: os.environ[name] for name in ("SLURM_CONF", "SLURM_CONF_SERVER") if name in os.environ}
    with submitit.helpers.clean_env():
        os.environ.update(address | variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]


def _awaited(config: Config) -> str | None:
    """Return the id of the job that must finish first, if there is one left to wait for."""
    if not (after := config.cluster.after) or after.isdigit():
        return after
    if RunFolder(Path(after)).finished_step and not config.dry_run:
        job = JobRecord(Path(after)).read().get("id")
        return job if job and is_active(job_field(job, "%T")) else None
    if job := JobRecord(Path(after)).read().get("id"):
        return job
    problem = f"cluster.after={after} is neither a job id nor the folder of a submitted run. Submit that first."
    if not config.dry_run:
        raise UserError(problem)
    log.warning(problem)
    return "ID"
