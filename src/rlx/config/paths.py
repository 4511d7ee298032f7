"""Names of files and models, as far as they can be judged without a hub."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlx.errors import suggest

START_MODEL = "start_model"  # in a run's folder


def is_hub_id(name: str) -> bool:
    """Whether a name that is not on the disk was meant for the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name.partition("/")[0]).exists()


def missing_path(key: str, name: str) -> str:
    path = Path(name).expanduser()
    siblings = [str(sibling) for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(str(path), siblings)
    return f"{key}: {name} does not exist. {hint if hint.startswith('Did') else f'Paths start from {Path.cwd()}.'}"


def is_checkpoint(name: str) -> bool:
    return Path(name, "state.json").is_file()


def kept_start_model(name: str, run_dir: str | None) -> Path | None:
    """The export that a run made of the checkpoint `name`, which may have been pruned since."""
    folder = Path(run_dir or "").expanduser()
    if run_dir and not Path(name).exists() and (folder / START_MODEL).is_dir():
        with suppress(OSError, ValueError, KeyError):  # a damaged run.json is reported when the run resumes
            if json.loads((folder / "run.json").read_bytes())["identity"]["model.name"] == name:
                return folder / START_MODEL
    return None


def folder_problems(key: str, name: str | None, *, may_come: bool = False) -> Iterator[str]:
    """For a hub id or a folder. `may_come` says that an earlier job may have yet to write it."""
    if name and not may_come and not Path(name).is_dir() and not is_hub_id(name):
        yield f"{key}: {name} is a file. Name its folder." if Path(name).exists() else missing_path(key, name)


def model_problems(key: str, name: str | None, *, may_come: bool = False) -> Iterator[str]:
    yield from folder_problems(key, name, may_come=may_come)
    if name and Path(name).is_dir() and not Path(name, "config.json").exists():
        yield f"{key}: {name} has no config.json. Name a model's folder, such as a run's model/."
