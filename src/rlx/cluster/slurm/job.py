"""This module keeps what a run folder holds of its Slurm jobs, under slurm/."""

import json
import logging
import os
import pickle
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import Any

from rlx.artifacts import files
from rlx.artifacts.checkpoints import read_versioned, write_versioned
from rlx.artifacts.folder_lock import lock_file
from rlx.cluster.slurm.commands import is_active, job_field
from rlx.config import given
from rlx.config.schema import Config
from rlx.config.secrets import Interpolated, KeyPath, Secrets, dotted, exempt_from_concealing, map_values
from rlx.errors import RunError, UserError, first_line

log = logging.getLogger(__name__)

# The variables by which the supervisor tells the nodes' tasks the address of Ray, and the time to be done by.
HEAD, DEADLINE = "RLX_RAY_HEAD", "RLX_DEADLINE"
# The variable by which the job script tells the supervisor the options of srun for the container.
CONTAINER = "RLX_CONTAINER"
# The variable that brings the job those values of its config that are not saved. Slurm keeps it for each requeue.
_UNSAVED = "RLX_UNSAVED_VALUES"
_OBJECTS = "objects.pickle"
_MAX_VARIABLE_BYTES = 120_000  # Linux takes no variable over 128 KiB


class JobRecord:
    """This is the file slurm/job.json, which describes a run's latest submission.

    It holds the job's `id`, its `config`, the step at each of its `starts`, and any `error`.

    `from_variables` has the numbers that the config leaves unresolved.
    """

    def __init__(self, run: Path) -> None:
        self.folder = run / "slurm"
        self._path = self.folder / "job.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the record. A submission holds the lock for seconds, and its job waits for that.

        Where the file system has no locks, two submissions at one moment may both queue a job. Only the job that is
        recorded last may then use the run's folder.
        """
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                lock_file(stack.enter_context((self.folder / ".lock").open("w")), wait=True)
            except OSError as error:
                raise UserError(
                    f"run.dir={self.folder.parent} cannot be written and locked: {error.strerror}. Name another."
                ) from None
            yield

    def read(self) -> dict[str, Any]:
        return read_versioned(self._path) if self._path.exists() else {}

    def write(self, **content: Any) -> None:
        write_versioned(self._path, content)

    def update(self, **content: Any) -> None:
        self.write(**self.read() | content)

    def refuse_if_active(self) -> None:
        """Refuse a start outside Slurm while the run's job is active.

        Some file systems lock only within a node, so the lock cannot tell.
        """
        if job := self.active_job():
            raise UserError(f"{self.folder.parent} is in use by job {job}. Cancel that, or name another run.dir.")

    def active_job(self) -> str | None:
        """Return the id of the run's job, if Slurm says that it is queued or running."""
        if not (job := self.read().get("id")) or not shutil.which("squeue"):
            return None
        try:
            state = job_field(job, "%T", tries=1)
        except RunError as error:  # the folder may have been copied off its cluster
            log.warning("Slurm cannot tell whether job %s still uses this run: %s", job, first_line(error))
            return None
        return job if is_active(state) else None


@dataclass(frozen=True)
class Frozen:
    """This is one submission's copy of rlx, of the working directory and of the config."""

    folder: Path

    @property
    def source(self) -> Path:
        return self.folder / "src"

    @property
    def work(self) -> Path:
        return self.folder / "work"

    def save(self, config: Config, command: str) -> dict[str, str]:
        """Save the config, and return the variables that `load` needs.

        The format may change, since the copy of rlx beside it reads it.
        """
        secrets = Secrets.active()
        unsaved = {}  # the real values, which travel in a variable
        written = {}  # the unresolved text of each key that reads a variable

        def take_out(key_path: KeyPath, value: Any) -> Any:
            key = dotted(key_path)
            source = None if is_dataclass(value) else secrets.interpolated.get(key)
            if not (source or isinstance(value, str | int)):
                return value
            safe = secrets.concealed({key: value})[key]
            if source:  # whose value the submission may have changed, as by making a path absolute
                if safe == value:
                    safe = secrets.concealed({key: source.value})[key]
                written[key] = safe
            if safe == value:
                return value
            unsaved[repr(key_path)] = value
            return safe

        saved = map_values(config, take_out)
        with files.new_file(self.folder / "config.pickle") as path:
            path.write_bytes(pickle.dumps((saved, written, command)))
        self._save_given_objects()
        if len(text := json.dumps(unsaved)) > _MAX_VARIABLE_BYTES:
            raise UserError(
                f"The keys that read variables or hold secrets have over {_MAX_VARIABLE_BYTES:,} characters, which is "
                "the limit for a job. Keep long text in a file."
            )
        return {_UNSAVED: text}

    def _save_given_objects(self) -> None:
        if not (objects := given.provided()):
            return
        content = given.pickled(objects, "A function or an environment of this call", "a Slurm job")
        code = {path: each for path, each in objects.items() if each.settings}  # rows may quote anything
        text = given.pickled(code, "", "").decode(errors="replace")
        if any(secret in text for secret in Secrets.active().with_those_in(text).credentials()):
            raise UserError(
                "A function or an environment of this call holds a credential, which the job would have to store. "
                "Have it read os.environ when it is called."
            )
        with files.new_file(self.folder / _OBJECTS) as path:
            path.touch(0o600)
            path.write_bytes(content)

    def given_objects(self) -> dict[str, given.GivenObject]:
        """Return what `rlx.train` was given, if that submitted the job. This imports all that the objects need."""
        path = self.folder / _OBJECTS
        return pickle.loads(path.read_bytes()) if path.exists() else {}

    def load(self) -> tuple[Config, str]:
        """Return the config with its real values. From here on, `concealed` knows which of them came from variables."""
        saved, written, command = pickle.loads((self.folder / "config.pickle").read_bytes())
        if _UNSAVED not in os.environ:
            raise UserError(
                "The job lacks the variables of its submission, as when the site or cluster.setup removes them. "
                f"rlx needs {_UNSAVED} to reach the job."
            )
        unsaved = json.loads(os.environ[_UNSAVED])
        interpolated = {}

        def put_back(key_path: KeyPath, value: Any) -> Any:
            value = unsaved.get(repr(key_path), value)
            if (key := dotted(key_path)) in written:
                interpolated[key] = Interpolated(value, written[key])
            return value

        config = map_values(saved, put_back)
        replace(Secrets.active(), interpolated=interpolated).activate()
        exempt_from_concealing(command)
        return config, command
