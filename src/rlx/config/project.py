"""This module knows where the user's project and data lie."""

import glob
import os
from pathlib import Path

from rlx.config.sections import DataConfig

# A Slurm job works in a frozen copy of the project, which has no files of credentials. This names the original.
PROJECT = "RLX_PROJECT"


def project_folder() -> Path:
    """Return the folder that the run was started or submitted from."""
    return Path(os.environ.get(PROJECT) or Path.cwd())


def data_paths(data: DataConfig) -> list[Path]:
    """Return the files and folders on this machine that the config names as data."""
    names = [name for rows in (data, *data.sources.values()) for name in (rows.train, rows.validation) if name]
    paths: list[str] = []
    for name in map(os.path.expanduser, names):
        paths += [name] if os.path.lexists(name) else glob.glob(name, recursive=True)  # noqa: PTH207
    return [Path(path) for path in paths]
