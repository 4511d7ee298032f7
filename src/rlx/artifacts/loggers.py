"""Loggers copy the metrics to outside tools. metrics.jsonl is the record, whichever of these is on."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from rlx.config.arguments import redacted_arguments
from rlx.config.loggers import TensorBoardConfig, WandbConfig
from rlx.errors import UserError, first_line
from rlx.records import Metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoggedRun:
    """This is what a logger is told about its run."""

    id: str  # the same after every resume
    name: str
    folder: Path
    config: dict[str, Any]
    first_step: int  # the first that this process will log


class Logger(Protocol):
    """A logger gets each row of metrics. It is built as `target(config.logger.NAME, run=, **kwargs)`."""

    def log(self, metrics: Metrics) -> None: ...

    def close(self, failed: bool) -> None: ...


class ErrorSuppressor:
    """This turns a logging tool's errors into warnings, one for each kind, so that they cannot stop the run."""

    def __init__(self, tool: str) -> None:
        self._tool = tool
        self._reported: set[type] = set()

    @contextmanager
    def as_warnings(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error) not in self._reported:
                self._reported.add(type(error))
                cause = f"{type(error).__name__}: {first_line(error)}"
                log.warning("%s failed, and may lack some steps; metrics.jsonl has them all. %s", self._tool, cause)


class WandbLogger:
    """This logger sends the metrics to Weights & Biases, where a resumed run stays the same run."""

    def __init__(self, config: WandbConfig, *, run: LoggedRun) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        offline = config.offline or os.environ.get("WANDB_MODE") == "offline"
        arguments = sys.argv[1:]
        sys.argv[1:] = redacted_arguments(arguments)  # W&B uploads sys.argv, which may hold secrets
        try:
            self._run = wandb.init(
                id=run.id,
                resume="allow",  # offline too, or `wandb sync` of a resume would replace the earlier steps
                name=run.name,
                project=config.project or os.environ.get("WANDB_PROJECT") or "rlx",
                entity=config.entity,
                group=config.group,
                tags=config.tags or None,
                dir=run.folder,
                config=run.config,
                mode="offline" if offline else None,
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.errors.Error as error:
            raise UserError(
                f"W&B did not start: {first_line(error)}\nRun `wandb login`, or set logger.wandb.offline=true."
            ) from None
        finally:
            sys.argv[1:] = arguments
        self._errors = ErrorSuppressor("W&B")
        self._first_new_step = 0
        with self._errors.as_warnings():  # read once, since that is a round trip to W&B's process
            self._first_new_step = self._run.step

    def log(self, metrics: Metrics) -> None:
        if metrics["step"] >= self._first_new_step:  # W&B has any steps that are run again after a kill
            with self._errors.as_warnings():
                self._run.log(dict(metrics), step=int(metrics["step"]), commit=True)

    def close(self, failed: bool) -> None:
        with self._errors.as_warnings():
            self._run.finish(exit_code=int(failed))


class TensorBoardLogger:
    """This logger writes the metrics to tensorboard/ in the run's folder."""

    def __init__(self, config: TensorBoardConfig, *, run: LoggedRun) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.first_step)
        self._errors = ErrorSuppressor("TensorBoard")

    def log(self, metrics: Metrics) -> None:
        with self._errors.as_warnings():
            for name, value in metrics.items():
                if name != "step":
                    self._writer.add_scalar(name, value, int(metrics["step"]))
            self._writer.flush()

    def close(self, failed: bool) -> None:
        with self._errors.as_warnings():
            self._writer.close()
