"""This module copies the code that a job will run, so that a later edit never reaches it."""

import logging
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from rlx.artifacts import files
from rlx.artifacts.provenance import FROZEN_STATE, git_files, git_state, is_tracked
from rlx.cluster.slurm.credential_files import holds_credentials, is_named_for_credentials
from rlx.cluster.slurm.job import Frozen
from rlx.config.project import PROJECT
from rlx.config.secrets import Secrets
from rlx.errors import UserError

log = logging.getLogger(__name__)

# What counts as code where there is no git to ask, besides executable files.
_CODE = (".py", ".sh", ".yaml", ".yml", ".toml", ".json", ".jinja", ".j2", ".txt", ".md")
_DATA = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".png", ".jpg", ".jpeg", ".webp")
_VIRTUALENV = ("pyvenv.cfg", "conda-meta")
# What marks a run, a sweep or a model.
_OUTPUT = (
    *("run.json", "slurm/job.json", "multirun.yaml"),
    *("model.safetensors", "model.safetensors.index.json", "adapter_config.json", "tokenizer_config.json"),
)
_MAX_BYTES = 2**20
_MAX_ENTRIES = 100_000
_MOST_SEARCHED = 20_000  # entries of a folder without code, which is searched only for credentials
_HIDDEN_LEVELS = 2  # of a hidden folder without code that are searched for credentials; caches are large
_MOST_NAMED = 20


def freeze(frozen: Frozen, coming: Iterable[str] = (), settings: Mapping[str, Any] | None = None) -> None:
    """Copy rlx and the working directory. The copy links to all that is not code, so relative paths mean what they did.

    `coming` are paths that another job has yet to write. `settings` are the config's, and may name files.
    """
    shutil.copytree(Path(__file__).parents[2], frozen.source / "rlx", ignore=shutil.ignore_patterns("__pycache__"))
    settings = settings or {}
    possible_paths = re.findall(r"[\w./-]+", str(list(settings.values())))
    project = _Project(frozen.folder.parents[1], {Path(os.path.normpath(Path.cwd() / path)) for path in possible_paths})
    try:
        project.mirror(Path.cwd(), frozen.work, git_files(Path.cwd()))
    except PermissionError as error:
        raise UserError(f"{error.filename} cannot be frozen: {error.strerror}. Have git ignore it.") from None
    for key, value in settings.items():
        if isinstance(value, str) and not Path(value).is_absolute() and Path(value).absolute() in project.left_out:
            raise UserError(
                f"{key}={value} is a file of credentials, which the job's copy of the project leaves out. "
                "Write its absolute path."
            )
    for path in (Path(name) for name in coming if not Path(name).is_absolute()):
        new = next((part for part in [*reversed(path.parents), path] if not os.path.lexists(frozen.work / part)), None)
        if new and (frozen.work / new).parent.resolve().is_relative_to(frozen.work.resolve()):  # not behind a link
            (frozen.work / new).symlink_to(new.absolute())
    files.write_json(frozen.work / FROZEN_STATE, git_state())
    for source, target in project.folders:  # last, since a folder may be read-only
        shutil.copymode(source, target)
    project.report()


class _Project:
    """This copier decides for each entry of the working directory whether it is copied, linked or left out."""

    def __init__(self, run: Path, named: Collection[Path]) -> None:
        self._run = run
        self._named = named  # the paths that the config may name
        self._secrets = Secrets.active().credentials()
        self._entries = 0
        self._left_to_search = 0  # in the outermost folder without code that is being searched
        self.folders: list[tuple[Path, Path]] = []  # each that was made, after its original
        self.left_out: list[Path] = []
        self._with_secrets: list[Path] = []
        self._ignored_modules: list[Path] = []

    def mirror(self, source: Path, target: Path, tracked: set[Path] | None, levels: int | None = None) -> bool:
        """Mirror a folder, and return whether it was made.

        If it holds neither code nor credentials, a link to it serves instead.

        `tracked` are the files that git would track, with their folders, or None outside git.
        """
        copies: list[Path] = []
        links: list[Path] = []
        omissions = len(self.left_out)
        entries = sorted(source.iterdir())
        if tracked != set():
            self._count(len(entries))
        elif len(entries) > self._left_to_search:
            return False
        else:
            self._left_to_search -= len(entries)
        for entry in entries:
            if entry.name == "__pycache__":
                continue
            if entry.is_dir() and not entry.is_symlink() and not is_named_for_credentials(entry):
                if self._is_repository_with_password(entry):
                    self.left_out.append(entry)
                elif not self._mirror_inner(entry, target / entry.name, tracked, levels):
                    links.append(entry)
            elif self._holds_credentials(entry):
                # The job cannot do without a module, or without a file that the config names.
                is_needed = entry.suffix == ".py" or (self._is_named(entry) and not is_named_for_credentials(entry))
                if is_needed:
                    self._with_secrets.append(entry)
                    links.append(entry)
                else:
                    self.left_out.append(entry)
            elif _is_code(entry, tracked):
                copies.append(entry)
            else:
                links.append(entry)
        if not (copies or target.exists() or len(self.left_out) > omissions or source == Path.cwd()):
            return False
        target.mkdir(parents=True, exist_ok=True)
        self.folders.append((source, target))
        for entry in copies:
            shutil.copy(entry, target)
        for entry in links:
            (target / entry.name).symlink_to(entry)
        self._ignored_modules += [entry for entry in links if entry.suffix == ".py" and entry not in self._with_secrets]
        return True

    def _mirror_inner(self, folder: Path, target: Path, tracked: set[Path] | None, levels: int | None) -> bool:
        if folder == self._run or folder.name == ".git" or levels == 0 or not os.access(folder, os.R_OK | os.X_OK):
            return False
        may_hold_code = not folder.name.startswith(".") if tracked is None else folder in tracked
        if _is_installed_or_output(folder, may_hold_code):
            return False
        if not may_hold_code:
            if tracked != set():
                self._left_to_search = _MOST_SEARCHED
            tracked = set()
        elif (folder / ".git").exists():  # a submodule, or another repository
            tracked = git_files(folder)
        if levels is None and not may_hold_code and folder.name.startswith("."):
            levels = _HIDDEN_LEVELS
        return self.mirror(folder, target, tracked, levels and levels - 1)

    def _holds_credentials(self, entry: Path) -> bool:
        if is_named_for_credentials(entry):
            return True
        return _is_small(entry) and os.access(entry, os.R_OK) and holds_credentials(entry, self._secrets)

    def _is_repository_with_password(self, folder: Path) -> bool:
        return folder.name == ".git" and self._holds_credentials(folder / "config")

    def _is_named(self, entry: Path) -> bool:
        relative = entry.relative_to(Path.cwd())
        return any(path.absolute() in self._named for path in (relative, *relative.parents[:-1]))

    def _count(self, entries: int) -> None:
        self._entries += entries
        if self._entries > _MAX_ENTRIES:
            raise UserError(
                f"{Path.cwd()} has over {_MAX_ENTRIES} files to look through. Submit from your project's folder, and "
                "have git ignore its data."
            )

    def report(self) -> None:
        if self.left_out:
            log.warning(
                "The job's copy of the project leaves out these credentials: %s. The originals are below $%s.",
                _listed(self.left_out),
                PROJECT,
            )
        if self._with_secrets:
            log.warning(
                "These files spell out a secret, so they are linked and not frozen: %s. Move it to a variable.",
                _listed(self._with_secrets),
            )
        if self._ignored_modules:
            log.warning(
                "These modules are not frozen, since they are ignored or too large: %s.", _listed(self._ignored_modules)
            )


def _is_installed_or_output(folder: Path, may_hold_code: bool) -> bool:
    """Return whether a folder is a virtualenv, a run or a model.

    A folder of the user's code may have a file that is named like a run's or a model's.
    """
    if any(os.path.lexists(folder / mark) for mark in _VIRTUALENV):
        return True
    if not any(os.path.lexists(folder / mark) for mark in _OUTPUT):
        return False
    return not (may_hold_code and (any(folder.glob("*.py")) or is_tracked(folder)))


def _is_small(entry: Path) -> bool:
    return entry.is_file() and entry.suffix.lower() not in _DATA and entry.stat().st_size <= _MAX_BYTES


def _is_code(entry: Path, tracked: set[Path] | None) -> bool:
    if not _is_small(entry):
        return False
    if tracked is not None:
        return entry in tracked
    return entry.suffix in _CODE or os.access(entry, os.X_OK)


def _listed(paths: list[Path]) -> str:
    names = ", ".join(str(path.relative_to(Path.cwd())) for path in paths[:_MOST_NAMED])
    return names if len(paths) <= _MOST_NAMED else f"{names} and {len(paths) - _MOST_NAMED} more"
