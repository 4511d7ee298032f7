"""What a run folder holds of its Slurm jobs, under slurm/."""

import fcntl
import logging
import pickle
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.artifacts import files
from rlx.artifacts.checkpoints import read_versioned, write_versioned
from rlx.artifacts.folder_lock import flock
from rlx.cluster.slurm.commands import is_active, job_field
from rlx.config.schema import Config
from rlx.config.secrets import concealed, revealed
from rlx.errors import RunError, UserError, first_line

log = logging.getLogger(__name__)

# The variables by which the supervisor tells the nodes' tasks the address of Ray, and the time to be done by.
HEAD, DEADLINE = "RLX_RAY_HEAD", "RLX_DEADLINE"
# The variable by which the job script tells the supervisor the options of srun for the container.
CONTAINER = "RLX_CONTAINER"


class JobRecord:
    """Of the latest submission: its `id`, its `config`, the step at each of its `starts`, and any `error`."""

    def __init__(self, run: Path) -> None:
        self.folder = run / "slurm"
        self._path = self.folder / "job.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A submission holds this for seconds, and its job waits for that.

        Where the file system has no locks, two submissions at one moment may both queue a job. Only the job that is
        recorded last may then use the run's folder.
        """
        with ExitStack() as stack:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                flock(stack.enter_context((self.folder / ".lock").open("w")), fcntl.LOCK_EX)
            except OSError as error:
                raise UserError(
                    f"run.dir={self.folder.parent} cannot be written and locked: {error.strerror}. Name another."
                ) from None
            yield

    def read(self) -> dict[str, Any]:
        return read_versioned(self._path) if self._path.exists() else {}

    def write(self, **content: Any) -> None:
        write_versioned(self._path, concealed(content))

    def update(self, **content: Any) -> None:
        self.write(**self.read() | content)

    def refuse_if_active(self) -> None:
        """For a run that starts outside Slurm. Some file systems lock only within a node, so the lock cannot tell."""
        if not (job := self.read().get("id")) or not shutil.which("squeue"):
            return
        try:
            state = job_field(job, "%T", tries=1)
        except RunError as error:  # the folder may have been copied off its cluster
            log.warning("Slurm cannot tell whether job %s still uses this run: %s", job, first_line(error))
            return
        if is_active(state):
            raise UserError(f"{self.folder.parent} is in use by job {job}. Cancel that, or name another run.dir.")


@dataclass(frozen=True)
class Frozen:
    """One submission's copy of rlx, of the working directory and of the config."""

    folder: Path

    @property
    def source(self) -> Path:
        return self.folder / "src"

    @property
    def work(self) -> Path:
        return self.folder / "work"

    def save(self, config: Config, command: str) -> None:
        """Only the copy of rlx beside it reads this, so it needs no stable format."""
        with files.new_file(self.folder / "config.pickle") as path:
            path.write_bytes(pickle.dumps((concealed(config), command)))

    def load(self) -> tuple[Config, str]:
        config, command = pickle.loads((self.folder / "config.pickle").read_bytes())
        return revealed(config), command
