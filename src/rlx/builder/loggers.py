"""Starts the loggers and the progress bar."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rlx.artifacts.checkpoints import RunState
from rlx.artifacts.console import Progress
from rlx.artifacts.loggers import LoggedRun, Logger
from rlx.artifacts.recorder import MetricsRecorder
from rlx.artifacts.run_folder import RunFolder
from rlx.config.build import build
from rlx.config.schema import Config, to_dict
from rlx.config.secrets import concealed
from rlx.errors import Interrupted, RunError


@contextmanager
def open_recorder(config: Config, folder: RunFolder, state: RunState) -> Iterator[MetricsRecorder]:
    """When the block ends, each logger is told whether the run failed. A run that was stopped has not."""
    first_step = state.step + 1 if state.recorded else state.step
    run = LoggedRun(folder.manifest["id"], str(config.run.name), folder.path, concealed(to_dict(config)), first_step)
    loggers: list[Logger] = []

    def close_loggers(exception_type: type[BaseException] | None, *_: object) -> None:
        for logger in loggers:
            logger.close(exception_type not in (None, Interrupted))

    with ExitStack() as cleanup:
        cleanup.push(close_loggers)
        for logger_config in config.logger.values():
            loggers.append(build(logger_config, run=run))
        progress = Progress(state.step, config.run.steps)
        cleanup.callback(progress.close)
        recorder = MetricsRecorder(folder, loggers, progress, config.run.steps)
        try:
            yield recorder
        except RunError as error:
            recorder.explain_failure(error)
            raise
