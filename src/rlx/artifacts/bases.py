"""The model that a checkpoint or an adapter builds on, which supplies all that was not trained."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from rlx.artifacts.checkpoints import read_state
from rlx.artifacts.model_records import record_of
from rlx.artifacts.run_folder import RunFolder
from rlx.config.identity import MODELS, differing_files
from rlx.config.paths import START_MODEL, adapter_base, is_adapter, model_problems
from rlx.config.schema import documented_keys, flatten
from rlx.config.sections import LoraConfig, ModelConfig
from rlx.config.upgrades import earlier_values, read_config, set_key
from rlx.config.variables import resolved, with_plain_values
from rlx.errors import UserError
from rlx.models import download


def base_of(source: Path, *, trust_remote_code: bool, moved_to: str | None = None) -> ModelConfig:
    """As the checkpoint's run or the adapter names it, and at the commit that was trained on.

    Whether its code may run is for the caller to say, since the source may be someone else's.
    """
    model = _adapters_base(source) if is_adapter(str(source)) else _checkpoints_base(source, moved_to)
    if commit := _records(source).get("model.name", {}).get("commit"):
        model = replace(model, revision=commit)
    if moved_to:
        model = replace(model, name=moved_to)
    if not download.hub_commit(model.name):  # a folder of another machine's cache is fetched again
        for problem in (
            model_problems(f"The base of {source}", model.name) if model.name else [f"{source} has no base."]
        ):
            raise UserError(
                f"{problem}\nWork where it was trained, or name that model: "
                f"`python -m rlx.export {source} --base MODEL --to DIR`."
            )
    return replace(model, trust_remote_code=trust_remote_code)


def fetched_base(source: Path, base: ModelConfig, *, accept_changes: bool = False) -> ModelConfig:
    """The base with folders for its hub ids. Raises if it is another model than the source was trained on."""
    records = _records(source)
    if base.tokenizer and (commit := records.get("model.tokenizer", {}).get("commit")):
        tokenizer = download.folder_of("model.tokenizer", base.tokenizer, commit, weights=False)
        base = replace(base, tokenizer=tokenizer)
    fetched = download.fetch(base)
    for key, name, folder in (
        ("model.name", base.name, fetched.name),
        ("model.tokenizer", base.tokenizer, fetched.tokenizer),
    ):
        if accept_changes or not folder or key not in records:
            continue
        if records[key]["commit"] and records[key]["commit"] == download.hub_commit(folder):
            continue
        if names := differing_files(records[key], dict(record_of(Path(folder), weights=key == "model.name"))):
            raise UserError(
                f"{source} belongs to another model than {name}, which differs from its base in {names}.\n"
                f"Restore the base, or name a copy of it: `python -m rlx.export {source} --base MODEL --to DIR`. "
                "With --accept-changes, that command takes any base."
            )
    return fetched


def _records(source: Path) -> dict[str, Any]:
    """What was recorded of the base, by key. Nothing was by the first release, or for an adapter outside a run."""
    if not is_adapter(str(source)):
        records = read_state(source).models
    elif source.resolve().parts[-2:] == ("model", "adapter"):
        records = RunFolder(source.resolve().parents[1]).manifest.get("identity", {}).get(MODELS, {})
    else:
        records = {}
    return records | {"model.name": records[START_MODEL]} if START_MODEL in records else records


def _adapters_base(adapter: Path) -> ModelConfig:
    name, revision = adapter_base(str(adapter))
    if (
        adapter.resolve().parts[-2:] == ("model", "adapter")
        and (run := RunFolder(adapter.resolve().parents[1])).has_start_model
    ):
        name, revision = str(run.start_model), None
    return ModelConfig(name, revision=revision)


def _checkpoints_base(checkpoint: Path, moved_to: str | None) -> ModelConfig:
    run = RunFolder(checkpoint.resolve().parents[1])
    if not (saved := run.config).exists():
        raise UserError(
            f"There is no {saved}, which names the model of {checkpoint}. Copy it there from the run's folder."
        )
    values = read_config(saved)["model"]
    if "${" in str(values):
        values = with_plain_values({"model": values}, run.manifest.get("from_variables", {}))["model"]
    if run.has_start_model:
        values |= {"name": str(run.start_model), "revision": None}
    values = resolved(values | ({"name": moved_to} if moved_to else {}), "model", saved)
    model = ModelConfig(**values | {"lora": LoraConfig(**values["lora"])})
    lacking = dict(documented_keys(ModelConfig, "model.")).keys() - flatten(values, "model.").keys()
    for key, value in earlier_values(lacking).items():
        set_key(model, key.removeprefix("model."), value)
    return model
