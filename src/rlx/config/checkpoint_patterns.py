"""A pattern such as `model.name=RUN/checkpoints/*` has an evaluation go through the checkpoints of a run."""

import re
from collections.abc import Iterator
from pathlib import Path

from rlx.config.paths import has_progress, is_checkpoint, missing_path
from rlx.config.schema import Config

_STEP = re.compile(r"step_(0|[1-9]\d*)")


def is_pattern(name: str) -> bool:
    """A folder on the way to a model may have brackets in its name, also one that is gone or has yet to come."""
    has_wildcard = "*" in name or re.search(r"[?[]", Path(name).name)
    return bool(has_wildcard) and not Path(name).expanduser().exists()


def step_folders(folder: Path, pattern: str = "step_*") -> dict[int, Path]:
    """Return the folders in `folder` that are called step_N and match the pattern, in the order of their steps."""
    matches = ((_STEP.fullmatch(path.name), path) for path in folder.glob(pattern) if path.is_dir())
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def matching_checkpoints(pattern: str) -> dict[int, Path]:
    path = Path(pattern)
    return step_folders(path.parent, re.sub(r"\*+", "*", path.name))  # `**` would look into the checkpoints


def one_model_of(name: str) -> str:
    """Return the name, or for a pattern its newest checkpoint, which has the others' sizes and is pruned last."""
    checkpoints = list(matching_checkpoints(name).values()) if is_pattern(name) else []
    return str(checkpoints[-1]) if checkpoints else name


def default_folder(config: Config) -> Path:
    """Return the run.dir for a pattern. It is the same each time, so that a repeated command finds what is done."""
    run = Path(config.model.name).expanduser().parent.parent
    return run / "evaluations" / re.sub(r"[^\w.-]+|^\.+", "_", str(config.run.name))


def first_evaluation(folder: Path) -> Path:
    """Return the evaluation in a pattern's run.dir whose defaults the later ones keep, or else that folder itself."""
    return next(filter(has_progress, step_folders(folder).values()), folder)


def pattern_problems(config: Config) -> Iterator[str]:
    name = config.model.name
    folder = Path(name).parent
    if config.algorithm.trains:
        yield f"model.name={name} is a pattern, which only algorithm=eval takes. Name one checkpoint."
    elif is_pattern(str(folder)):
        yield (
            f"model.name={name} has a wildcard before its last part. For several runs, sweep over them: "
            "-m 'model.name=A/checkpoints/*,B/checkpoints/*' run.dir=FOLDER."
        )
    elif config.cluster.after:
        yield (
            f"model.name={name} stands for the checkpoints that exist now, so it cannot wait for cluster.after. "
            "Remove that, and repeat the command when there are more."
        )
    elif not folder.is_dir() and not (folder.parent / "run.json").exists():
        yield missing_path("model.name", str(folder))
    elif not is_checkpoint(one_model_of(name)):
        steps = ", ".join(path.name for path in step_folders(folder).values() if is_checkpoint(str(path)))
        remedy = f"{folder} holds {steps}." if steps else "Write RUN/checkpoints/*, of a run that has saved one."
        yield f"model.name={name} matches no checkpoint. {remedy}"
    elif config.run.dir and Path(config.run.dir).expanduser().resolve().is_relative_to(folder.resolve()):
        yield f"run.dir={config.run.dir} would put the evaluations among the checkpoints. Name another folder."
