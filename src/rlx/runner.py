"""Runs a checked config. It instantiates what the config names, and knows no backend itself."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from rlx.artifacts.report.page import refresh_report
from rlx.artifacts.run_folder import RunFolder
from rlx.config.build import build, check_own_class, locate
from rlx.config.paths import is_checkpoint
from rlx.config.schema import GROUPS, Config
from rlx.errors import Interrupted, RankLostError, RetryFromCheckpoint, RunError, UserError, first_line, is_disk_full
from rlx.export import export
from rlx.process.limits import raise_open_file_limit
from rlx.trainers.experiment import Experiment
from rlx.trainers.session import Session
from rlx.trainers.stopping import Stopper

log = logging.getLogger(__name__)


def prepare(config: Config) -> Experiment:
    """All the checks that need no model: the environment is built and the data read. Nothing is written."""
    for group in GROUPS:
        check_own_class(getattr(config, group), group)
    experiment = Experiment.of(config)
    if experiment.data.train:
        RunFolder(Path(str(config.run.dir))).check_resume(experiment.identity(), config.run)
    return experiment


def try_out(config: Config) -> None:
    """All that can be checked before a sweep starts any member."""
    prepare(config)
    if config.cluster.submit:
        locate(config.cluster.submit, "cluster")(config, "", trial=True)


def launch(config: Config, command: str) -> None:
    """Run here, or hand the run to the cluster's scheduler. `command` is what resumes it."""
    if not config.cluster.submit:
        run(config, command, config.cluster.seconds)
        return
    print(prepare(config).plan(), flush=True)
    locate(config.cluster.submit, "cluster")(config, command)


def run(config: Config, command: str, seconds: float | None) -> None:
    stopper = partial(Stopper, time.monotonic(), seconds)
    experiment = prepare(config)
    print(experiment.plan(), flush=True)
    if config.dry_run:
        return
    raise_open_file_limit()
    folder = RunFolder(Path(str(config.run.dir)))
    try:
        with folder.lock():
            if folder.is_finished(config.run.steps):
                log.info(folder.finished_note)
                return
            with _noting_failure(folder):
                _train_through_faults(experiment, folder, command, stopper)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise RunError(
            f"Cannot write to {folder.path}: {error.strerror}. Earlier checkpoints are intact. "
            f"Make room, then resume with:\n  {command}"
        ) from None


@contextmanager
def _noting_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if folder.manifest and not isinstance(error, Interrupted):
            folder.fail(first_line(error))
            refresh_report(folder)
        raise


def _train_through_faults(
    experiment: Experiment, folder: RunFolder, command: str, stopper: Callable[[], Stopper]
) -> None:
    """A lost rank is met by a resume, which is the one way back that every other stop takes too."""
    limit, restart = experiment.config.cluster.max_restarts, 0
    while True:
        folder.begin(experiment.config, experiment.identity(), command)
        try:
            asyncio.run(_train(_with_model(experiment, folder), folder, stopper()))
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
        experiment = prepare(experiment.config)  # an environment is started only once


def _with_model(experiment: Experiment, folder: RunFolder) -> Experiment:
    """Engines and policies load only Hugging Face's format, so a checkpoint is exported first."""
    config = experiment.config
    if is_checkpoint(config.model.name) and not (folder.start_model.exists() and folder.checkpoints.steps()):
        export([Path(config.model.name)], folder.start_model)
    if not folder.start_model.exists():
        return experiment
    return replace(experiment, config=replace(config, model=replace(config.model, name=str(folder.start_model))))


async def _train(experiment: Experiment, folder: RunFolder, stopper: Stopper) -> None:
    config = experiment.config
    with Session(config, folder, stopper).open() as session:
        trainer = build(config.algorithm, experiment=experiment, folder=folder, cluster=build(config.cluster))
        await trainer.train(session)
