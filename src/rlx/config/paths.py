"""This module checks the names of files and models, as far as it can without a hub."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rlx.config.fingerprints import is_same
from rlx.errors import UserError, suggest

START_MODEL = "start_model"  # in a run's folder


def is_hub_id(name: str) -> bool:
    """Return whether a name that is not on the disk was meant for the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name.partition("/")[0]).exists()


def missing_path(key: str, name: str) -> str:
    path = Path(name).expanduser()
    siblings = [str(sibling) for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(str(path), siblings)
    return f"{key}: {name} does not exist. {hint if hint.startswith('Did') else f'Paths start from {Path.cwd()}.'}"


def is_checkpoint(name: str) -> bool:
    return Path(name, "state.json").is_file()


def is_adapter(name: str) -> bool:
    return Path(name, "adapter_config.json").is_file()


def adapter_base(adapter: str) -> tuple[str, str | None]:
    """Return the name and the hub revision of the model that a peft adapter was trained on."""
    path = Path(adapter, "adapter_config.json")
    try:
        settings = json.loads(path.read_bytes())
        name, revision = settings["base_model_name_or_path"], settings.get("revision")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is no config of a peft adapter ({error!r}). Restore it from a copy.") from None
    return name or "", revision


def has_progress(run: Path) -> bool:
    """Return whether a run's folder holds work that another experiment would destroy."""
    has_metrics = (run / "metrics.jsonl").is_file() and (run / "metrics.jsonl").stat().st_size > 0
    return has_metrics or any(run.glob("checkpoints/step_*")) or (run / "model").exists()


def kept_start_model(name: str, run_dir: str | None) -> Path | None:
    """Return the export that a run made of the checkpoint or the adapter `name`, which may have been pruned since."""
    folder = Path(run_dir or "").expanduser()
    has_export = run_dir and not Path(name).exists() and (folder / START_MODEL / "config.json").exists()
    return folder / START_MODEL if has_export and _began_with(folder, name) else None


def was_evaluated(name: str, run_dir: str | None) -> bool:
    """Return whether this run has the results of a model that is gone, and so no longer needs it."""
    folder = Path(run_dir or "").expanduser()
    has_results = bool(run_dir) and (folder / "results.json").exists()
    return has_results and not Path(name).exists() and _began_with(folder, name)


def _began_with(run: Path, name: str) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged run.json is reported on the resume
        return is_same("model.name", json.loads((run / "run.json").read_bytes())["identity"]["model.name"], name)
    return False


def is_exported_first(name: str) -> bool:
    """Return whether a run must first export this to start_model/, since engines and policies cannot load it."""
    return (is_checkpoint(name) or is_adapter(name)) and not Path(name, "config.json").exists()


def folder_problems(key: str, name: str | None, *, may_come: bool = False) -> Iterator[str]:
    """Check a hub id or a folder. `may_come` says that an earlier job may have yet to write it."""
    if name and not may_come and not Path(name).is_dir() and not is_hub_id(name):
        yield f"{key}: {name} is a file. Name its folder." if Path(name).exists() else missing_path(key, name)


def model_problems(key: str, name: str | None, *, may_come: bool = False) -> Iterator[str]:
    yield from folder_problems(key, name, may_come=may_come)
    if name and is_exported_first(name):
        kind = "a checkpoint" if is_checkpoint(name) else "an adapter"
        yield f"{key}: {name} is {kind}. Make a model of it with `python -m rlx.export {name} --to DIR`, and name that."
    elif name and is_adapter(name):
        yield f"{key}: {name} holds both a model and an adapter. Move the adapter's files to a folder of their own."
    elif name and Path(name).is_dir() and not Path(name, "config.json").exists():
        yield f"{key}: {name} has no config.json. Name a model's folder, such as a run's model/."
