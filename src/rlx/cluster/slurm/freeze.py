"""Copies the code that a job will run, so that a later edit never reaches it."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from rlx.artifacts import files
from rlx.artifacts.provenance import FROZEN_STATE, git_state
from rlx.cluster.slurm.job import Frozen
from rlx.errors import UserError

_CODE = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".jinja", ".j2", ".txt")
# What marks a virtualenv, a run, a sweep or a model.
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "run.json", "slurm/job.json", "multirun.yaml", "config.json")
_SECRETS = "env.yaml"  # where Gym's users keep their keys
_MAX_BYTES = 2**20
_MAX_ENTRIES = 100_000


def freeze(frozen: Frozen, coming: Iterable[str] = ()) -> None:
    """The copy of the working directory links to all that is not code, so relative paths mean what they did.

    `coming` are paths that another job has yet to write.
    """
    shutil.copytree(Path(__file__).parents[2], frozen.source / "rlx", ignore=shutil.ignore_patterns("__pycache__"))
    _mirror(Path.cwd(), frozen.work, frozen.folder.parents[1], iter(range(_MAX_ENTRIES)))
    for path in (Path(name) for name in coming if not Path(name).is_absolute()):
        new = next((part for part in [*reversed(path.parents), path] if not os.path.lexists(frozen.work / part)), None)
        if new and (frozen.work / new).parent.resolve().is_relative_to(frozen.work.resolve()):  # not behind a link
            (frozen.work / new).symlink_to(new.absolute())
    files.write_json(frozen.work / FROZEN_STATE, git_state())


def _mirror(source: Path, target: Path, run: Path, budget: Iterator[int]) -> bool:
    """Whether the folder holds code. If it holds none, nothing is made."""
    others = []
    for entry in source.iterdir():
        if next(budget, None) is None:
            raise UserError(
                f"{Path.cwd()} has over {_MAX_ENTRIES} files to look through. Submit from your project's folder."
            )
        if entry.is_file() and entry.suffix in _CODE and entry.name != _SECRETS and entry.stat().st_size <= _MAX_BYTES:
            target.mkdir(parents=True, exist_ok=True)
            shutil.copy(entry, target)
        elif entry.name != "__pycache__" and not (
            _may_hold_code(entry, run) and _mirror(entry, target / entry.name, run, budget)
        ):
            others.append(entry)
    if source == Path.cwd():
        target.mkdir(exist_ok=True)
    if target.exists():
        for entry in others:
            (target / entry.name).symlink_to(entry)
    return target.exists()


def _may_hold_code(entry: Path, run: Path) -> bool:
    if not entry.is_dir() or entry.is_symlink() or entry.name.startswith(".") or entry == run:
        return False
    return (entry / "__init__.py").exists() or not any((entry / mark).exists() for mark in _NOT_CODE)
