"""Runs a checked config. It instantiates what the config names, and knows no backend itself."""

import asyncio
import errno
import gc
import logging
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rlx.artifacts.bases import settings_of
from rlx.artifacts.checkpoints import RunState
from rlx.artifacts.model_records import RunModels
from rlx.artifacts.report.page import refresh_report
from rlx.artifacts.run_folder import RunFolder
from rlx.artifacts.stopping import Handler, Stopper
from rlx.builder.experiment import Experiment
from rlx.builder.loggers import open_recorder
from rlx.builder.temporary_model import refuse_if_pruned, remove_temporary_models, temporary_model
from rlx.config.build import call_target, check_user_target, locate
from rlx.config.checkpoint_patterns import is_pattern
from rlx.config.identity import MODELS, differences
from rlx.config.named_models import with_folders
from rlx.config.paths import has_progress, is_exported_first
from rlx.config.schema import GROUPS, Config
from rlx.each_checkpoint import CheckpointEvaluations
from rlx.errors import Interrupted, RankLostError, RetryFromCheckpoint, RunError, UserError, first_line, is_disk_full
from rlx.export import ExportOptions, export
from rlx.process.limits import raise_open_file_limit

log = logging.getLogger(__name__)

_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


@dataclass(frozen=True)
class Caller:
    """This is what differs between the command line, whose process ends with the run, and a Python call."""

    second_interrupt: Handler = signal.SIG_DFL
    new_loop: Callable[[], asyncio.AbstractEventLoop] | None = None


_COMMAND_LINE = Caller()


def prepare(config: Config) -> Experiment:
    """Make all the checks that need no model: the environment is built and the data read. Nothing is written."""
    for group in GROUPS:
        check_user_target(getattr(config, group), group)
    experiment = Experiment.of(config)
    config = experiment.config
    if experiment.data.train:
        folder, identity = RunFolder(Path(str(config.run.dir))), experiment.identity()
        if has_progress(folder.path):  # a new run reads its models' files only once it starts
            identity[MODELS] = _models(config, folder).records()
        folder.check_resume(identity, config.run)
    return experiment


def try_out(config: Config) -> None:
    """Check all that can be checked before a sweep starts any member."""
    if is_pattern(config.model.name):
        config = CheckpointEvaluations(config).checked_newest()
    config = prepare(config).config
    if config.cluster.submit:
        locate(config.cluster.submit, "cluster")(config, "", trial=True)


def launch(config: Config, command: str, caller: Caller = _COMMAND_LINE) -> Config:
    """Run here, or hand the run to the cluster's scheduler. `command` is what resumes it.

    Return the config with the number of steps that follows from the data.
    """
    if is_pattern(config.model.name):
        CheckpointEvaluations(config).launch(partial(launch, command=command, caller=caller))
        return config
    if not config.cluster.submit:
        return run(config, command, config.cluster.seconds, caller)
    experiment = prepare(config)
    print(experiment.plan(), flush=True)
    locate(config.cluster.submit, "cluster")(experiment.config, command)
    return experiment.config


def run(config: Config, command: str, seconds: float | None, caller: Caller = _COMMAND_LINE) -> Config:
    stopper = partial(Stopper, time.monotonic(), seconds, caller.second_interrupt)
    experiment = prepare(config)
    print(experiment.plan(), flush=True)
    if config.dry_run:
        return experiment.config
    raise_open_file_limit()
    folder = RunFolder(Path(str(config.run.dir)))
    with _plain_write_errors(folder, command), folder.lock():
        remove_temporary_models(folder)
        if folder.earlier_manifest(config.run) and folder.is_finished(experiment.config.run.steps):
            if folder.is_report_stale:  # a kill came between the last step and the report
                refresh_report(folder)
            log.info(folder.finished_note)
        else:
            with _noting_failure(folder):
                _train_through_faults(experiment, folder, command, stopper, caller)
    return experiment.config


@contextmanager
def _plain_write_errors(folder: RunFolder, command: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_in_folder = Path(error.filename or "/").absolute().is_relative_to(folder.path.absolute())
        if not is_disk_full(error) and not (error.errno in _NOT_WRITABLE and is_in_folder):
            raise
        remedy = "Make room" if is_disk_full(error) else "Make it writable"
        raise RunError(
            f"Cannot write to {folder.path}: {error.strerror}. Earlier checkpoints are intact. "
            f"{remedy}, then resume with:\n  {command}"
        ) from None


@contextmanager
def _noting_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        raise
    except Exception as error:
        folder.check_lock()  # if the folder is lost, any other error follows from that
        try:
            if folder.manifest:
                folder.fail(first_line(error))
                refresh_report(folder)
        except (OSError, UserError) as failure:
            log.warning("The failure is not recorded in run.json: %s", first_line(failure))
        raise


def _train_through_faults(
    experiment: Experiment, folder: RunFolder, command: str, stopper: Callable[[], Stopper], caller: Caller
) -> None:
    """When a rank dies, the run resumes from its last checkpoint, as it does after any other stop."""
    config, identity = experiment.config, experiment.identity()
    limit = config.cluster.max_restarts
    restart = 0
    is_restart = False
    while True:
        models = _models(config, folder)
        identity[MODELS] = models.records()
        if is_restart:
            _check_same_models(folder, identity)
        folder.begin(config, identity, command)
        loadable = _with_fetched_models(experiment, folder, models)
        try:
            with temporary_model(loadable, folder) as loadable, asyncio.Runner(loop_factory=caller.new_loop) as runner:
                runner.run(_train(config, replace(experiment, config=loadable), folder, stopper()))
            return
        except SystemExit as error:  # from a task that a user's code started, which no episode could catch
            raise UserError(
                f"Your code called sys.exit({error.code!r}) during the run. Have it raise an exception instead, which "
                f"fails only its episode. To resume:\n  {command}"
            ) from None
        except RetryFromCheckpoint as error:  # no fault, and it can recur only while there is something to shrink
            log.warning("%s\nAll ranks go back to step %d for that.", error, folder.checkpoints.newest().step)
        except RankLostError as error:
            restart += 1
            if restart > limit:
                raise RunError(
                    f"{error}\nThe cluster.max_restarts={limit} restarts are used up. To resume:\n  {command}"
                ) from None
            step = folder.checkpoints.newest().step
            log.warning("%s\nThe run goes back to step %d (restart %d of %d).", error, step, restart, limit)
        experiment = experiment.restarted()
        is_restart = True


def _models(config: Config, folder: RunFolder) -> RunModels:
    return RunModels(config, folder.path, folder.earlier_manifest(config.run))


def _check_same_models(folder: RunFolder, identity: dict[str, Any]) -> None:
    """This holds under run.accept_changes too, which covers only what had changed when the user gave it."""
    if changes := list(differences(folder.manifest["identity"], identity)):
        raise UserError("The run cannot restart:\n  " + "\n  ".join(changes) + "\nRestore that model, and resume.")


def _with_fetched_models(experiment: Experiment, folder: RunFolder, models: RunModels) -> Config:
    """Return the config with a folder in Hugging Face's format for each model, which is all that backends load."""
    refuse_if_pruned(experiment.config, folder)
    config, fetched = experiment.config, models.fetch()
    if "{" in (experiment.chat_template or ""):  # the text in place of its file, which may be edited later
        config = replace(config, model=replace(config.model, chat_template=experiment.chat_template))
    if config.algorithm.trains and not folder.has_start_model and is_exported_first(fetched["model.name"]):
        with folder.new_start_model() as start_model:
            options = ExportOptions(dtype="float32", trust_remote_code=config.model.trust_remote_code)
            export([Path(fetched["model.name"])], start_model, options)
    folder.record_models(models.records(), settings_of(config.model), models.known_checksums)
    return with_folders(config, fetched | ({"model.name": str(folder.start_model)} if folder.has_start_model else {}))


async def _train(config: Config, experiment: Experiment, folder: RunFolder, stopper: Stopper) -> None:
    """Go on from the last checkpoint. `config` is as the user wrote it, which is what the loggers get."""
    from rlx.builder.build import build_loop  # it imports torch, which checks and dry runs do without

    manifest = folder.manifest
    state = replace(
        folder.checkpoints.newest(), models=manifest["identity"][MODELS], model_settings=manifest["model_settings"]
    )
    with stopper.listening(), open_recorder(config, folder, state) as recorder, _handling_stops(folder, state, stopper):
        async with build_loop(experiment, folder, state, stopper, recorder) as loop:
            with _startup_objects_frozen():
                await call_target(config.algorithm, run=loop.run, **loop.parts)
                await loop.run.finish()


@contextmanager
def _handling_stops(folder: RunFolder, state: RunState, stopper: Stopper) -> Iterator[None]:
    try:
        yield
    except Interrupted as interruption:
        cause = "by a signal" if interruption.signal else "ahead of cluster.time"
        log.info("Stopped %s after step %d. To resume:\n  %s", cause, state.step, folder.manifest["command"])
        raise
    except RankLostError as error:
        if isinstance(error, RetryFromCheckpoint):
            folder.checkpoints.keep_micro_batches(state.micro_batches)
        if not stopper.signal:
            raise
        log.warning("%s", error)  # and no restart, since the run was told to stop
    if stopper.signal:  # too late to stop this run, but a sweep must not go on to the next
        raise Interrupted(stopper.signal)


@contextmanager
def _startup_objects_frozen() -> Iterator[None]:
    """A large step sets off several full garbage collections, and each would walk all of torch and transformers."""
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
