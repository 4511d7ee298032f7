"""Submits one run, and returns at once."""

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
from rlx.cluster.slurm.script import job_script
from rlx.cluster.slurm.supervisor import supervise
from rlx.config.clusters import ClusterConfig
from rlx.config.schema import Config, to_dict
from rlx.config.secrets import map_texts
from rlx.errors import RunError, UserError
from rlx.terminal import say

log = logging.getLogger(__name__)

_ADVICE = "Check the keys of cluster; dry_run=true prints the script."


class _Executor(submitit.SlurmExecutor):
    """submitit's own script has no place for a supervisor, and its warning signal may come a minute early."""

    script: str

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return self.script


def submit(config: Config, command: str, *, trial: bool = False) -> None:
    """With `trial`, only ask whether Slurm would take the job."""
    folder = RunFolder(Path(str(config.run.dir)).expanduser().absolute())
    config, record = replace(config, run=replace(config.run, dir=str(folder.path))), JobRecord(folder.path)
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
            with _outside_any_job():
                slurm("sbatch", "--test-only", text=script)
        except RunError as error:
            raise UserError(f"Slurm refuses {config.run.name}: {error}\n{_ADVICE}") from None
        return
    with record.locked():
        if (job := record.read().get("id")) and is_active(state := job_field(job, "%T")):
            log.info("Job %s is %s for this run, so it is not submitted again.", job, state.lower())
            return
        if folder.is_in_use():
            raise UserError(f"{folder.path} is in use by another process. Stop that, or name another run.dir.")
        record.write(config=to_dict(config))
        record.update(id=(job := _send(config, command, frozen, script)))
    log.info(
        "Submitted job %s.\n  Run folder: %s\n  Log:        %s\n  To repeat:  %s",
        job,
        folder.path,
        record.folder / f"{job}.log",
        command,
    )


def _print_script(cluster: ClusterConfig, script_for: Callable[[list[NodeKind]], str]) -> None:
    """A dry run needs no Slurm, and says what it could not ask."""
    try:
        kinds, note = node_kinds(cluster, tries=1) if cluster.gpus_per_node else [], ""
    except (RunError, UserError):
        kinds, note = [], "# sinfo does not answer here. A submission fits the cores and the memory to the nodes.\n"
    say(f"\n{script_for(kinds)}{note}".removesuffix("\n"))


def _send(config: Config, command: str, frozen: Frozen, script: str) -> str:
    executor = _Executor(frozen.folder)
    executor.script = script
    try:
        freeze(frozen, [config.model.name] if config.cluster.after else [])
        # The copy of the working directory has other folders above it.
        frozen.save(map_texts(config, lambda text: os.path.abspath(text) if text.startswith("../") else text), command)  # noqa: PTH100
        with _outside_any_job():
            return executor.submit(supervise, frozen).job_id
    except BaseException as error:
        shutil.rmtree(frozen.folder, ignore_errors=True)
        if isinstance(error, FailedJobError):
            raise UserError(f"Slurm refused the job: {error}\n{_ADVICE}") from None
        raise


@contextmanager
def _outside_any_job() -> Iterator[None]:
    """From inside another job, its variables would bind this one's CPUs. Slurm's own address must stay."""
    address = {name: os.environ[name] for name in ("SLURM_CONF", "SLURM_CONF_SERVER") if name in os.environ}
    with submitit.helpers.clean_env():
        os.environ.update(address)
        yield


def _awaited(config: Config) -> str | None:
    """The id of the job that must finish first, if there is one left to wait for."""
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
