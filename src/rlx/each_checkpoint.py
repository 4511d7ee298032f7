"""Evaluates each checkpoint that a pattern in `model.name` matches, as an ordinary run in `run.dir`/step_N."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlx.artifacts.checkpoints import DamagedError
from rlx.artifacts.model_records import RunModels
from rlx.artifacts.results_by_step import results_table, retention_note
from rlx.artifacts.run_folder import RunFolder
from rlx.builder.experiment import Experiment
from rlx.builder.temporary_model import ExportError, remove_temporary_models
from rlx.cluster.slurm.job import JobRecord
from rlx.config.checkpoint_patterns import matching_checkpoints, step_folders
from rlx.config.identity import MODELS, differences
from rlx.config.paths import has_progress
from rlx.config.schema import Config
from rlx.errors import Interrupted, RunError, UserError, first_line
from rlx.terminal import say

log = logging.getLogger(__name__)

_PRUNED = "pruned by its run before it was evaluated"


class CheckpointEvaluations:
    """These are the evaluations of the checkpoints that a pattern matches when the command starts."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._root = Path(str(config.run.dir)).expanduser()
        self._checkpoints = matching_checkpoints(config.model.name)
        self._notes: dict[int, str] = {}  # for the table, on what became of a step in this command
        if not self._checkpoints:
            raise UserError(f"model.name={config.model.name} no longer matches any checkpoint.")

    def checked_newest(self) -> Config:
        """Raise unless what is in run.dir was evaluated with these settings. Return the newest checkpoint's config."""
        if RunFolder(self._root).has_started:
            raise UserError(f"run.dir={self._root} is a run, and cannot hold others. Name another folder.")
        newest = self._config_of(max(self._checkpoints))
        earlier = {step: path for step, path in step_folders(self._root).items() if has_progress(path)}
        if earlier and (experiment := Experiment.of(newest)).data.train:
            identity = experiment.identity()
            for step, path in earlier.items():
                self._check_earlier(step, RunFolder(path), identity)
        return newest

    def launch(self, launch_run: Callable[[Config], object]) -> None:
        """Run or submit the evaluations that are not done, in the order of their steps, and print the results."""
        newest = self.checked_newest()
        folders = {step: RunFolder(self._folder_of(step)) for step in {*self._checkpoints, *step_folders(self._root)}}
        self._notes = {step: holder for step, folder in folders.items() if (holder := _holder_of(folder))}
        pending = [step for step in self._checkpoints if step not in self._notes and not _is_done(folders[step])]
        steps = ", ".join(map(str, pending)) or "none"
        log.info("Of %d checkpoints, these steps are left to evaluate: %s.", len(self._checkpoints), steps)
        if self._config.dry_run:
            launch_run(self._config_of(pending[-1]) if pending else newest)
            self._warn_of_retention()
            return
        for step in folders.keys() - self._notes.keys():
            remove_temporary_models(folders[step])
        try:
            failed = self._evaluate(pending, launch_run)
        finally:
            self._print_results()
        if failed:
            raise UserError(
                f"These checkpoints could not be evaluated, for the causes above: {', '.join(failed)}. Mend or move "
                "them, and repeat the command."
            )

    def _evaluate(self, steps: list[int], launch_run: Callable[[Config], object]) -> list[str]:
        """Return the checkpoints that cannot be read. Any other failure would recur with the next, so it ends all."""
        failed = []
        started = time.monotonic()
        for step in steps:
            checkpoint = self._checkpoints[step]
            if not checkpoint.exists():
                self._notes[step] = _PRUNED
                continue
            say(f"\nEvaluating {checkpoint}")
            try:
                launch_run(_with_time_left(self._config_of(step), time.monotonic() - started))
            except (RunError, OSError) as error:
                if not checkpoint.exists():
                    log.warning("%s was pruned meanwhile, and its evaluation ended: %s", checkpoint, first_line(error))
                    self._notes[step] = _PRUNED
                elif isinstance(error, ExportError | DamagedError):
                    log.error("%s", error)
                    self._notes[step] = f"failed: {first_line(error)}"
                    failed.append(str(checkpoint))
                else:
                    raise
            else:
                if self._config.cluster.submit:
                    self._notes[step] = f"submitted as job {JobRecord(self._folder_of(step)).read().get('id')}"
        return failed

    def _check_earlier(self, step: int, folder: RunFolder, identity: dict[str, Any]) -> None:
        """One table must not mix settings, so this also covers the steps whose checkpoints are gone."""
        manifest = folder.earlier_manifest(self._config.run)
        stored = manifest["identity"]
        same_model = {key: stored[key] for key in ("model.name", "model.revision") if key in stored}
        models = {}
        if step in self._checkpoints:
            same_model["model.name"] = str(self._checkpoints[step])
            try:
                models = RunModels(self._config_of(step), folder.path, manifest).records()
            except DamagedError:  # or pruned just now. Its results stand, and without any its launch reports this.
                same_model["model.name"] = stored["model.name"]
        if changes := list(differences(stored, identity | same_model | {MODELS: models})):
            heading = f"{folder.path} was evaluated with other settings:"
            raise UserError("\n  ".join([heading, *changes]) + "\nUndo these changes, or name a new run.dir.")

    def _folder_of(self, step: int) -> Path:
        return self._root / f"step_{step}"

    def _config_of(self, step: int) -> Config:
        config = self._config
        model = replace(config.model, name=str(self._checkpoints[step]))
        run = replace(config.run, dir=str(self._folder_of(step)), name=f"{config.run.name}/step_{step}")
        return replace(config, model=model, run=run)

    def _print_results(self) -> None:
        evaluations = step_folders(self._root)
        steps = {*evaluations, *self._checkpoints, *matching_checkpoints(self._config.model.name)}
        notes = {step: self._notes.get(step) or self._note_on(step) for step in steps}
        say(f"\n{results_table(evaluations, notes)}\n\nEvaluations: {self._root}")
        is_all_done = all(_is_done(RunFolder(self._folder_of(step))) for step in self._checkpoints)
        if self._config.cluster.submit and not is_all_done:
            say("Repeat the command to see the results of the jobs.")
        self._warn_of_retention()

    def _note_on(self, step: int) -> str:
        folder = RunFolder(self._folder_of(step))
        manifest = folder.readable_manifest()
        checkpoint = Path(self._config.model.name).with_name(f"step_{step}")
        model = manifest.get("identity", {}).get("model.name")
        if model and step not in self._checkpoints and Path(model).resolve() != checkpoint.resolve():
            return f"of {model}" + ("" if _is_done(folder) else ", not finished")
        if _is_done(folder):
            return ""
        if not checkpoint.exists():
            return _PRUNED
        return f"failed: {manifest['error']}" if manifest.get("error") else "not evaluated yet"

    def _warn_of_retention(self) -> None:
        if note := retention_note(RunFolder(Path(self._config.model.name).parent.parent)):
            log.warning("%s", note)


def _is_done(folder: RunFolder) -> bool:
    return bool(folder.readable_manifest().get("finished_step")) and folder.results.exists()


def _holder_of(folder: RunFolder) -> str | None:
    """Return a note if a job or another process is at work on this evaluation."""
    record = JobRecord(folder.path)
    if _is_done(folder) and not folder.is_in_use():
        return None  # which spares Slurm a question for each step
    if job := record.active_job():
        return f"queued or running as job {job}"
    return "running in another process" if folder.is_in_use() else None


def _with_time_left(config: Config, elapsed: float) -> Config:
    """Evaluations that run here share one cluster.time, whereas each submitted job has its own."""
    cluster = config.cluster
    if cluster.submit or not cluster.seconds:
        return config
    if (left := int(cluster.seconds - elapsed)) < 1:
        log.info("Stopped ahead of cluster.time. Repeat the command to go on.")
        raise Interrupted(None)
    return replace(config, cluster=replace(cluster, time=f"{left // 3600}:{left // 60 % 60:02}:{left % 60:02}"))
