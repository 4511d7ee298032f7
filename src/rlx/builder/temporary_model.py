"""Engines cannot load a checkpoint or an adapter, so an evaluation exports it, for only as long as it runs."""

import logging
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rlx.artifacts import files
from rlx.artifacts.run_folder import RunFolder
from rlx.config.paths import is_exported_first
from rlx.config.schema import Config
from rlx.errors import UserError
from rlx.export import ExportOptions, export
from rlx.process.subprocesses import removed_afterwards

log = logging.getLogger(__name__)


class ExportError(UserError):
    """The checkpoint or the adapter that was to be evaluated cannot be made into a model."""


@contextmanager
def temporary_model(config: Config, folder: RunFolder) -> Iterator[Config]:
    """Yield a config whose model the engines can load.

    The copy lies in the run's folder, which all nodes see. Each start of an evaluation writes it again.
    """
    source = config.model.name
    if not is_exported_first(source):
        yield config
        return
    # The random part keeps this copy from a remover that is still at work on that of a killed start.
    with removed_afterwards(_copy_in(folder, secrets.token_hex(4)).absolute()) as scratch:
        model = scratch / "model"
        model.mkdir(parents=True)
        log.info("Writing %s as a model for the engines, which is removed when they stop.", source)
        options = ExportOptions(dtype="float32", trust_remote_code=config.model.trust_remote_code)
        try:
            export([Path(source)], model, options)
        except UserError as error:
            raise ExportError(str(error)) from None
        yield replace(config, model=replace(config.model, name=str(model)))


def remove_temporary_models(folder: RunFolder) -> None:
    """Remove a copy whose remover was killed with its evaluation, as in a Slurm job. None may be running here."""
    for path in folder.path.glob(_copy_in(folder, "*").name):
        shutil.rmtree(path, ignore_errors=True)


def refuse_if_pruned(config: Config, folder: RunFolder) -> None:
    """A checkpoint may go while the job that evaluates it waits in the queue, and would then pass for a hub id."""
    path = Path(config.model.name)
    if config.algorithm.trains or folder.has_start_model or path.exists():
        return
    if path.parent.name == "checkpoints" and path.parent.is_dir():
        raise ExportError(f"{path} is gone, as when its run prunes it. checkpoint.keep_top_k=null keeps all.")


def _copy_in(folder: RunFolder, name: str) -> Path:
    return files.unfinished(folder.path / f"weights.{name}")
