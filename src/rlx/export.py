"""`python -m rlx.export CHECKPOINT... --to DIR`: a checkpoint, or the mean of several, in Hugging Face's format."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rlx.artifacts import files
from rlx.artifacts.bases import BaseModelReference
from rlx.artifacts.checkpoints import POLICY, Checkpoints, DamagedError, check_files
from rlx.artifacts.run_folder import RunFolder
from rlx.config.paths import is_adapter, missing_path
from rlx.config.sections import ModelConfig
from rlx.errors import RunError, UserError, exit_on_error
from rlx.terminal import say


@dataclass(frozen=True)
class ExportOptions:
    """These are the options of the command line, apart from its paths."""

    adapter: bool = False
    dtype: str | None = None  # None is the model.save_dtype of the checkpoint's run
    base: str | None = None
    tokenizer: str | None = None
    trust_remote_code: bool = False
    accept_changes: bool = False


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rlx.export", description="Writes a checkpoint, or the mean of several, for from_pretrained."
    )
    parser.add_argument(
        "checkpoints", nargs="+", type=Path, help="RUN/checkpoints/step_N, RUN for its newest, or one peft adapter"
    )
    parser.add_argument("--to", type=Path, required=True, help="a new folder")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapters alone, unmerged, for peft")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16", "source"), help="default: the run's model.save_dtype"
    )
    parser.add_argument("--base", help="the model that the run started from, if it has moved since")
    parser.add_argument("--tokenizer", help="its model.tokenizer, if that has moved since")
    parser.add_argument("--accept-changes", action="store_true", help="take a base that is not the one trained on")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the Python code that comes with the base")
    options = vars(parser.parse_args())
    paths = options.pop("checkpoints")
    to = options.pop("to")
    with exit_on_error():
        if to.exists() and (not to.is_dir() or any(to.iterdir())):
            raise UserError(f"--to {to} exists and is not empty. Name a new folder.")
        try:
            with files.new_folder(to.resolve()) as folder:
                export(paths, folder, ExportOptions(**options))
        except OSError as error:
            raise RunError(f"Cannot write {to}: {error.strerror}. Make room, or name another folder.") from None
    say(f"Wrote {to}.")


def export(paths: Sequence[Path], folder: Path, options: ExportOptions) -> None:
    """Write the model into this empty folder."""
    if any(is_adapter(str(path)) for path in paths):
        _merge_adapter(paths, folder, options)
        return
    paths = list(map(_checkpoint, paths))
    for path in paths:
        _check_intact(path)
    bases = [_fetched_base(path, options) for path in paths]
    if options.adapter and (len(paths) > 1 or not bases[0].lora.rank):
        raise UserError("--adapter takes one checkpoint, of a run with model.lora.rank. Leave it out to merge.")
    from rlx.policy import consolidation  # after the checks, since torch is slow to import

    checkpoints = [consolidation.Stored(path / POLICY, base) for path, base in zip(paths, bases, strict=True)]
    if options.adapter:
        consolidation.write_adapter(checkpoints[0], folder, options.dtype or bases[0].save_dtype)
    else:
        consolidation.write_model(checkpoints, folder, options.dtype or bases[0].save_dtype)


def _merge_adapter(paths: Sequence[Path], folder: Path, options: ExportOptions) -> None:
    if len(paths) > 1 or options.adapter:
        raise UserError("An adapter is merged into its base on its own. Name only it, and leave out --adapter.")
    base = _fetched_base(paths[0], options)
    from rlx.policy import consolidation

    consolidation.write_merged(replace(base, save_dtype=options.dtype or base.save_dtype), paths[0], folder)


def _fetched_base(source: Path, options: ExportOptions) -> ModelConfig:
    model = (
        BaseModelReference.of(source)
        .moved(options.base, options.tokenizer)
        .fetched(accept_changes=options.accept_changes)
    )
    if (template := model.chat_template) and "{" not in template and not Path(template).is_file():
        raise UserError(missing_path(f"The model.chat_template of {source}", template))
    return replace(model, trust_remote_code=options.trust_remote_code)


def _checkpoint(path: Path) -> Path:
    """Return the checkpoint that a path names. A run's folder stands for its newest."""
    if steps := RunFolder(path).checkpoints.steps():
        path = RunFolder(path).checkpoints.path(steps[-1])
    if not (path / POLICY).is_dir():
        raise UserError(f"{path} is no checkpoint of a model, and no run that has one. Name RUN/checkpoints/step_N.")
    return path


def _check_intact(checkpoint: Path) -> None:
    try:
        check_files(checkpoint)
    except DamagedError as damage:
        siblings = Checkpoints(checkpoint.parent)
        step = next((step for step in siblings.steps() if siblings.path(step) == checkpoint), 0)
        earlier = siblings.newest_intact(before=step)
        offer = f", or take the checkpoint before it, {siblings.path(earlier)}" if earlier else ""
        raise UserError(f"{damage} Restore it from a copy{offer}.") from None


if __name__ == "__main__":
    main()
