"""`python -m rlx.export CHECKPOINT... --to DIR`: a checkpoint, or the mean of several, in Hugging Face's format."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlx.artifacts import files
from rlx.artifacts.checkpoints import POLICY, read_versioned
from rlx.artifacts.run_folder import RunFolder
from rlx.config.paths import is_checkpoint, model_problems
from rlx.config.schema import documented_keys, flatten
from rlx.config.sections import LoraConfig, ModelConfig
from rlx.config.upgrades import earlier_values, read_config, set_key
from rlx.errors import RunError, UserError, exit_on_error


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rlx.export", description="Writes a checkpoint, or the mean of several, for from_pretrained."
    )
    parser.add_argument("checkpoints", nargs="+", type=Path, help="RUN/checkpoints/step_N, or RUN for its newest")
    parser.add_argument("--to", type=Path, required=True, help="a new folder")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapters alone, unmerged, for peft")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--base", help="the model that the run started from, if it has moved since")
    options = parser.parse_args()
    with exit_on_error():
        if options.to.exists() and (not options.to.is_dir() or any(options.to.iterdir())):
            raise UserError(f"--to {options.to} exists and is not empty. Name a new folder.")
        try:
            export(options.checkpoints, options.to.absolute(), options.adapter, options.dtype, options.base)
        except OSError as error:
            raise RunError(f"Cannot write {options.to}: {error.strerror}. Make room, or name another folder.") from None
    print(f"Wrote {options.to}.")


def export(
    paths: Sequence[Path], to: Path, adapter: bool = False, dtype: str = "float32", base: str | None = None
) -> None:
    found = [_find(path, base) for path in paths]
    if adapter and (len(found) > 1 or not found[0][1].lora.rank):
        raise UserError("--adapter takes one checkpoint, of a run with model.lora.rank. Leave it out to merge.")
    from rlx.policy import consolidation  # after the checks, since torch is slow to import

    checkpoints = [consolidation.Stored(*pair) for pair in found]
    with files.new_folder(to) as folder:
        if adapter:
            consolidation.write_adapter(checkpoints[0], folder, dtype)
        else:
            consolidation.write_model(checkpoints, folder, dtype)


def _find(path: Path, base: str | None) -> tuple[Path, ModelConfig]:
    """A checkpoint's weights, and the model that its run started from."""
    if steps := RunFolder(path).checkpoints.steps():
        path = RunFolder(path).checkpoints.path(steps[-1])
    if not is_checkpoint(str(path)) or not (path / POLICY).is_dir():
        raise UserError(f"{path} is no checkpoint of a model, and no run that has one. Name RUN/checkpoints/step_N.")
    read_versioned(path / "state.json")
    run = RunFolder(path.resolve().parents[1])
    if not (saved := run.config).exists():
        raise UserError(f"There is no {saved}, which names the model of {path}. Copy it there from the run's folder.")
    values = read_config(saved)["model"]
    model = ModelConfig(**values | {"lora": LoraConfig(**values["lora"])})
    lacking = dict(documented_keys(ModelConfig, "model.")).keys() - flatten(values, "model.").keys()
    for key, value in earlier_values(lacking).items():
        set_key(model, key.removeprefix("model."), value)
    model = replace(model, name=base or (str(run.start_model) if run.start_model.exists() else model.name))
    for problem in model_problems(f"The model.name of {saved}", model.name):
        raise UserError(f"{problem}\nWork where the run did, or give that model to `python -m rlx.export --base`.")
    return path / POLICY, model


if __name__ == "__main__":
    main()
