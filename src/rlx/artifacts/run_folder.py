"""The folder of a run: who may write to it, whether it may be resumed, and what lies where."""

import errno
import fcntl
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import yaml

from rlx.artifacts import files
from rlx.artifacts.checkpoints import Checkpoints, read_versioned, write_versioned
from rlx.artifacts.provenance import provenance
from rlx.artifacts.rollouts import Rollouts
from rlx.config.identity import differences
from rlx.config.paths import START_MODEL
from rlx.config.schema import Config, flatten, to_dict
from rlx.config.secrets import concealed
from rlx.config.sections import RunConfig
from rlx.config.upgrades import config_version, read_config
from rlx.errors import UserError
from rlx.process import forks

log = logging.getLogger(__name__)

_OWN_NAMES = (
    *("config.yaml", "metrics.jsonl", "ledger.jsonl", "results.json", "report.html"),
    *("rollouts", "checkpoints", "model", START_MODEL),
)


def flock(file: IO[str], operation: int) -> bool:
    """Lock the file. Returns False where the file system has no locks, as Lustre without its `flock` option."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        return False
    return True


def new_run_dir(name: str) -> Path:
    """The random part keeps apart runs that start in the same second."""
    stem = re.sub(r"[^\w.-]+", "_", name)
    return Path("runs", f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def find_runs(root: Path, is_run: Callable[[Path], bool], depth: int = 2) -> list[Path]:
    """The folder itself, or the runs in it and in its sweeps."""
    if is_run(root):
        return [root]
    return [run for folder in sorted(root.glob("*/")) for run in find_runs(folder, is_run, depth - 1)] if depth else []


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.config = self.path / "config.yaml"
        self.model = self.path / "model"
        self.start_model = self.path / START_MODEL  # where model.name is a checkpoint
        self.results = self.path / "results.json"  # what an evaluation leaves in place of a model
        self.report = self.path / "report.html"
        self.metrics = files.Journal(self.path / "metrics.jsonl")
        self.ledger = files.Journal(self.path / "ledger.jsonl")
        self.rollouts = Rollouts(self.path / "rollouts")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._manifest_path = self.path / "run.json"

    @property
    def manifest(self) -> dict[str, Any]:
        return read_versioned(self._manifest_path) if self._manifest_path.exists() else {}

    @property
    def has_started(self) -> bool:
        return self._manifest_path.exists() and self.config.exists()

    @property
    def saved_config(self) -> dict[str, Any]:
        """Of the latest start, by dotted key."""
        return flatten(read_config(self.config))

    @property
    def finished_step(self) -> int | None:
        return self.manifest.get("finished_step")

    def is_finished(self, steps: int) -> bool:
        return self.finished_step == steps and (self.model.exists() or self.results.exists())

    @property
    def finished_note(self) -> str:
        if self.results.exists():
            return f"This evaluation has finished; its results are in {self.results}."
        return f"This run has finished; its model is in {self.model}. Raise run.steps to go on."

    def is_in_use(self) -> bool:
        try:
            with (self.path / ".lock").open() as file:
                flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError) as error:
            return isinstance(error, BlockingIOError)
        return False

    def check_resume(self, identity: dict[str, Any], run: RunConfig) -> None:
        """Raise unless a run with this identity may write here."""
        if not (manifest := self.manifest):
            if self.path.is_file() or any((self.path / name).exists() for name in _OWN_NAMES):
                raise UserError(f"run.dir={self.path} holds files that rlx did not write. Name another folder.")
            return
        saved, finished = self.checkpoints.newest().step, self.finished_step or 0
        if not saved and not finished:
            return
        if (changes := list(differences(manifest["identity"], identity))) and not run.accept_changes:
            raise UserError(
                f"{self.path} was trained with other settings:\n  " + "\n  ".join(changes) + "\n"
                "Undo these changes, name a new run.dir, or add run.accept_changes=true to go on with them."
            )
        if run.steps < max(saved, finished):
            raise UserError(f"run.steps={run.steps}, but {self.path} is at step {max(saved, finished)}. Raise it.")
        if run.steps > finished > saved:
            raise UserError(
                f"{self.path} finished at step {finished} without a checkpoint (checkpoint.every=0), so it cannot go "
                f"on. Start a new run from model.name={self.model}."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """The system frees the lock when the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a+")
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be written: {error.strerror}. Name another folder.") from None
        with file, forks.not_inherited(file.fileno()):
            try:
                is_locked = flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.seek(0)
                raise UserError(
                    f"{self.path} is in use by another process ({file.read()}). Stop that, or name another run.dir."
                ) from None
            except OSError as error:
                raise UserError(f"run.dir={self.path} cannot be locked: {error.strerror}. Name another.") from None
            if not is_locked:
                self._rely_on_slurm()
            file.truncate(0)
            print(f"pid {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
            yield

    def _rely_on_slurm(self) -> None:
        """A run is not submitted while its job is active, so the job that it recorded last is alone in the folder."""
        record, job = self.path / "slurm/job.json", os.environ.get("SLURM_JOB_ID")
        if not (job and record.exists() and read_versioned(record).get("id") == job):
            raise UserError(
                f"run.dir={self.path} is on a file system without flock, where only the run's latest Slurm job may "
                "write. Submit it with cluster=slurm, or name a folder on another file system."
            )
        log.warning("The file system of %s has no flock, so only the id of job %s guards the run.", self.path, job)

    def begin(self, config: Config, identity: dict[str, Any], command: str) -> None:
        """Record this start, and drop whatever was written after the last checkpoint. Call it under the lock."""
        self.check_resume(identity, config.run)
        state, earlier = self.checkpoints.newest(), self.manifest
        if earlier and not state.step:
            log.info("%s has no checkpoint, so the run starts from its beginning.", self.path)
        if earlier.get("identity", {}).get("model.name") != identity["model.name"]:
            files.remove_folder(self.start_model)
        is_same_run = earlier and (state.step or not any(differences(earlier["identity"], identity)))
        manifest = {
            "id": earlier["id"] if is_same_run else secrets.token_hex(8),
            "created": earlier.get("created") or time.strftime("%Y-%m-%dT%H:%M:%S"),
            "config_version": earlier.get("config_version", 0) if state.step else config_version(),
            "command": command,
            "identity": identity,
        }
        write_versioned(self._manifest_path, manifest)
        files.write_text(self.config, yaml.safe_dump(concealed(to_dict(config)), sort_keys=False, allow_unicode=True))
        files.Journal(self.path / "launches.jsonl").append([{"step": state.step, **provenance(command)}])
        for folder in (self.path, self.checkpoints.folder, self.checkpoints.path(state.step), self.rollouts.folder):
            files.sweep_unfinished(folder)
        self.metrics.cut(state.step if state.recorded else state.step - 1)
        self.ledger.cut(state.step)
        self.rollouts.cut(state.step)

    def finish(self, step: int) -> None:
        write_versioned(self._manifest_path, self.manifest | {"finished_step": step})

    def fail(self, error: str) -> None:
        """Until the next start."""
        write_versioned(self._manifest_path, self.manifest | {"error": concealed(error)})
