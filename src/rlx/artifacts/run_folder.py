"""The folder of a run: whether it may be resumed, and what lies where."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rlx.artifacts import checksums, files
from rlx.artifacts.checkpoints import Checkpoints, NewerFormatError, read_versioned, write_versioned
from rlx.artifacts.collapse import checkpoint_to_keep
from rlx.artifacts.folder_lock import FolderLock
from rlx.artifacts.provenance import provenance
from rlx.artifacts.retention import protected_steps, retention_of
from rlx.artifacts.rollouts import Rollouts
from rlx.config.identity import ADAPTER_BASE, MODELS, differences, is_other_model
from rlx.config.named_models import named_models
from rlx.config.paths import START_MODEL, has_progress, kept_start_model
from rlx.config.schema import Config, flatten
from rlx.config.secrets import concealed
from rlx.config.sections import RunConfig
from rlx.config.stored_config import stored_config_text
from rlx.config.upgrades import config_version, read_config
from rlx.config.variables import plain_values, with_plain_values
from rlx.errors import UserError
from rlx.models import folders

log = logging.getLogger(__name__)

_RUN_FILES = (
    *("config.yaml", "metrics.jsonl", "ledger.jsonl", "results.json", "report.html"),
    *("rollouts", "checkpoints", "model", START_MODEL),
)


def new_run_dir(name: str) -> Path:
    """Return a path for a new run. Its random part keeps apart runs that start in the same second."""
    stem = re.sub(r"[^\w.-]+", "_", name)
    return Path("runs", f"{stem}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def find_runs(root: Path, is_run: Callable[[Path], bool], depth: int = 2) -> list[Path]:
    """Return the folder itself, or the runs in it and in its sweeps."""
    if is_run(root):
        return [root]
    if not depth:
        return []
    return [run for folder in sorted(root.glob("*/")) for run in find_runs(folder, is_run, depth - 1)]


class RunFolder:
    """A run folder is the directory `run.dir`. It knows the paths in it, and keeps the manifest, run.json."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.config = self.path / "config.yaml"
        self.model = self.path / "model"
        self.start_model = self.path / START_MODEL  # where model.name is a checkpoint
        self.results = self.path / "results.json"  # what an evaluation leaves in place of a model
        self.prompt_index = self.path / "prompt_index.jsonl"  # the problem and the subsets of each of its tasks
        self.report = self.path / "report.html"
        self._lock = FolderLock(self.path)
        self.metrics = files.Journal(self.path / "metrics.jsonl", self.check_lock)
        self.ledger = files.Journal(self.path / "ledger.jsonl", self.check_lock)
        self.rollouts = Rollouts(self.path / "rollouts", self.check_lock)
        self.checkpoints = Checkpoints(self.path / "checkpoints", self.check_lock)
        self._manifest_path = self.path / "run.json"

    @property
    def manifest(self) -> dict[str, Any]:
        if not self._manifest_path.exists():
            return {}
        if not isinstance((manifest := read_versioned(self._manifest_path)).get("identity"), dict):
            raise UserError(f"{self._manifest_path} is damaged: it does not describe a run. Restore it from a copy.")
        return manifest

    def readable_manifest(self) -> dict[str, Any]:
        """Return the manifest, for a reader that can do without it. It is empty if the file is damaged."""
        with suppress(UserError):
            return self.manifest
        return {}

    def earlier_manifest(self, run: RunConfig) -> dict[str, Any]:
        """Return the manifest of the previous start. A run that has lost it can go on, but nothing can be compared."""
        is_from_rlx = (self.path / "launches.jsonl").exists() and (self.path / ".lock").exists()
        is_from_rlx |= any(self.checkpoints.folder.glob("step_*/state.json"))
        try:
            if manifest := self.manifest:
                return manifest
            if not is_from_rlx and (self.path.is_file() or any((self.path / name).exists() for name in _RUN_FILES)):
                raise UserError(f"run.dir={self.path} holds files that rlx did not write. Name another folder.")
            problem = f"{self._manifest_path} is missing. Restore it from a copy."
        except UserError as error:
            if isinstance(error, NewerFormatError) or not is_from_rlx:
                raise
            problem = str(error)
        if has_progress(self.path) and not run.accept_changes:
            raise UserError(
                f"{problem}\nOr add run.accept_changes=true: the run keeps its checkpoints and goes on from the "
                "newest, without a comparison of its settings."
            )
        return {}

    @property
    def has_started(self) -> bool:
        return self._manifest_path.exists() and self.config.exists()

    @property
    def saved_config(self) -> dict[str, Any]:
        """Return the config of the latest start, by dotted key."""
        return flatten(with_plain_values(read_config(self.config), self.manifest.get("from_variables", {})))

    @property
    def finished_step(self) -> int | None:
        return self.manifest.get("finished_step")

    @property
    def early_finish(self) -> dict[str, Any]:
        """If the run finished before its last step, this has the `cause`, and the `steps` that it was to take."""
        return self.manifest.get("early_finish") or {}

    def is_finished(self, steps: int) -> bool:
        """Return whether a run with this `run.steps` has nothing left to do."""
        is_at_end = steps in (self.finished_step, self.early_finish.get("steps"))
        return is_at_end and (self.model.exists() or self.results.exists())

    @property
    def is_report_stale(self) -> bool:
        return not self.report.exists() or self.report.stat().st_mtime < self._manifest_path.stat().st_mtime

    @property
    def finished_note(self) -> str:
        if self.results.exists():
            return f"This evaluation has finished; its results are in {self.results}."
        how = f" at step {self.finished_step}, since {self.early_finish['cause']}" if self.early_finish else ""
        length = "run.epochs" if self.config.exists() and self.saved_config.get("run.epochs") else "run.steps"
        return f"This run has finished{how}; its model is in {self.model}. Raise {length} to go on."

    def is_in_use(self) -> bool:
        return self._lock.is_taken()

    def lock(self) -> AbstractContextManager[None]:
        return self._lock.held()

    def check_lock(self) -> None:
        self._lock.check_lock()

    def check_resume(self, identity: dict[str, Any], run: RunConfig) -> None:
        """Raise unless a run with this identity may write here."""
        manifest = self.earlier_manifest(run)
        if not has_progress(self.path):
            return
        saved = self.checkpoints.newest().step
        finished = manifest.get("finished_step") or 0
        changes = list(differences(manifest["identity"], identity)) if manifest else []
        if changes and not run.accept_changes:
            accept = "go on with them" if saved or finished else "drop its metrics and rollouts and start again"
            remedy = f"Undo these changes, name a new run.dir, or add run.accept_changes=true to {accept}."
            if identity.get("algorithm") == "eval":  # whose results cannot mix settings
                remedy = "Undo these changes, or name a new run.dir."
            raise UserError("\n  ".join([f"{self.path} was trained with other settings:", *changes]) + f"\n{remedy}")
        if run.steps < max(saved, finished):
            raise UserError(f"run.steps={run.steps}, but {self.path} is at step {max(saved, finished)}. Raise it.")
        if run.steps > finished > saved and not self.is_finished(run.steps):
            never_saved = self.config.exists() and not self.saved_config["checkpoint.every"]
            if never_saved or not saved:
                cause = "without a checkpoint (checkpoint.every=0)" if never_saved else "and has no checkpoint left"
                raise UserError(
                    f"{self.path} finished at step {finished} {cause}, so it cannot go on. "
                    f"Start a new run from model.name={self.model}."
                )

    def begin(self, config: Config, identity: dict[str, Any], command: str) -> None:
        """Record this start, and drop whatever was written after the last checkpoint. Call it under the lock."""
        self.check_lock()
        self.check_resume(identity, config.run)
        state = self.checkpoints.newest()
        earlier = self.earlier_manifest(config.run)
        if earlier and not state.step:
            log.info("%s has no checkpoint, so the run starts from its beginning.", self.path)
        elif earlier.get("finished_step", 0) > state.step:
            log.info(
                "The checkpoint of step %d is gone, so the run goes on from an earlier one.", earlier["finished_step"]
            )
        if earlier and not self._keeps_start_model(config, earlier["identity"], identity):
            self._remove_start_model()
        is_same_run = earlier and (state.step or not any(differences(earlier["identity"], identity)))
        keeps_defaults = has_progress(self.path)
        manifest = {
            "id": earlier["id"] if is_same_run else secrets.token_hex(8),
            "created": earlier.get("created") or time.strftime("%Y-%m-%dT%H:%M:%S"),
            "config_version": earlier.get("config_version", 0) if keeps_defaults else config_version(),
            "command": command,
            "identity": identity,
            "known_checksums": earlier.get("known_checksums", {}),
            "saved_model": earlier.get("saved_model"),
            "retention": retention_of(config.checkpoint),
            "protected_steps": self._protected_steps(config, command, earlier),
            "from_variables": plain_values(),
        }
        write_versioned(self._manifest_path, manifest)
        files.write_text(self.config, stored_config_text(config))
        files.Journal(self.path / "launches.jsonl").append([{"step": state.step, **provenance(command)}])
        for folder in (self.path, self.checkpoints.folder, self.checkpoints.path(state.step), self.rollouts.folder):
            files.sweep_unfinished(folder)
        self.metrics.cut(state.step if state.recorded else state.step - 1)
        self.ledger.cut(state.step)
        self.rollouts.cut(state.step)

    def _protected_steps(self, config: Config, command: str, earlier: dict[str, Any]) -> list[int]:
        if not (steps := self.checkpoints.steps()):
            return []
        if not earlier:  # nothing tells what was to be kept
            return steps
        saved = read_config(self.config)["checkpoint"] if self.config.exists() else {}
        return protected_steps(steps, {"retention": saved} | earlier, config.checkpoint, command)

    def record_models(self, records: dict[str, Any], settings: dict[str, Any], known_checksums: dict[str, str]) -> None:
        """Add what is known of the models once they are fetched."""
        identity = self.manifest["identity"] | {MODELS: records}
        self._update_manifest(identity=identity, model_settings=settings, known_checksums=known_checksums)

    def prune(self, config: Config) -> None:
        self.check_lock()
        last_good = checkpoint_to_keep(self.metrics, self.rollouts, self.checkpoints.steps())
        self.checkpoints.prune(config.checkpoint, [*self.manifest["protected_steps"], *last_good])

    @contextmanager
    def new_model(self) -> Iterator[Path]:
        """Yield a folder to fill, which replaces model/. What the user has put into the earlier one stays."""
        self.check_lock()
        manifest = self.manifest
        earlier = (manifest["saved_model"] or {}).get("files")
        with files.new_folder(self.model.resolve(), partial(_users_files, written=earlier)) as folder:
            yield folder
            written = checksums.files_in(folder)
            self.check_lock()
        records, settings = manifest["identity"][MODELS], manifest["model_settings"]
        self._update_manifest(saved_model={"files": written, "records": records, "settings": settings})

    def _keeps_start_model(self, config: Config, earlier: dict[str, Any], identity: dict[str, Any]) -> bool:
        """Return whether the exported start model is still the right one, or is the only copy.

        If not, it is removed.
        """
        named = [Path(name).resolve() for name in named_models(config).values()]
        if self.start_model.resolve() in named or kept_start_model(config.model.name, str(self.path)):
            return True
        has_changed = any(is_other_model(key, earlier, identity) for key in ("model.name", ADAPTER_BASE, START_MODEL))
        return has_progress(self.path) and not has_changed

    def _remove_start_model(self) -> None:
        if self.start_model.exists():
            with self.new_start_model():
                pass
            if not any(self.start_model.iterdir()):
                self.start_model.rmdir()

    @property
    def has_start_model(self) -> bool:
        return (self.start_model / "config.json").exists()

    @contextmanager
    def new_start_model(self) -> Iterator[Path]:
        with files.new_folder(self.start_model, _users_files) as folder:
            yield folder

    def finish(self, step: int, early_finish: dict[str, Any] | None = None) -> None:
        self._update_manifest(finished_step=step, early_finish=early_finish)

    def fail(self, error: str) -> None:
        """Records the error in the manifest, where it stays until the next start."""
        self._update_manifest(error=concealed(error))

    def _update_manifest(self, **content: Any) -> None:
        self.check_lock()
        write_versioned(self._manifest_path, self.manifest | content)


def _users_files(model: Path, written: Collection[str] | None = None) -> list[str]:
    """Return the files in an exported model's folder that rlx has not `written`.

    Without that list, their names decide.
    """
    if written is None:
        written = {*folders.model_files(model), *folders.matching(model, *folders.LICENCE_FILES)}
        written |= {f"adapter/{name}" for name in folders.model_files(model / "adapter")}
    return [name for name in checksums.files_in(model) if name not in written]
