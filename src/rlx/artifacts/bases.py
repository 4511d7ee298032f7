"""The model that a checkpoint or an adapter builds on, which supplies all that was not trained."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from rlx.artifacts.checkpoints import read_state
from rlx.artifacts.model_records import record_of
from rlx.artifacts.run_folder import RunFolder
from rlx.config.identity import MODELS, differing_files
from rlx.config.paths import START_MODEL, adapter_base, is_adapter, missing_path, model_problems
from rlx.config.schema import documented_keys, flatten
from rlx.config.sections import LoraConfig, ModelConfig
from rlx.config.upgrades import earlier_values, read_config, set_key
from rlx.errors import UserError
from rlx.models import download

# What decides the weights and the files of an export. trust_remote_code is not among them: a checkpoint may be
# someone else's, so only the caller can say whether code may run.
_SETTINGS = (
    *("name", "revision", "tokenizer", "chat_template", "config_overrides"),
    *("allow_missing_weights", "masked", "save_dtype", "lora"),
)
_LOCATIONS = {"model.name": ("name", "revision"), "model.tokenizer": ("tokenizer",)}


def settings_of(model: ModelConfig) -> dict[str, Any]:
    """Return what a run stores with each checkpoint, since its recipe and its template's file may change later."""
    return {key: value for key, value in asdict(model).items() if key in _SETTINGS}


@dataclass(frozen=True)
class BaseModelReference:
    """This says which base model a checkpoint or an adapter was trained from, and where that lies."""

    source: Path  # the checkpoint or the adapter
    model: ModelConfig
    # The files' checksums and the hub's commit, by config key, such as model.name. A checkpoint of rlx's first
    # release has none, and neither has an adapter outside a run.
    fingerprints: dict[str, Any]
    moved_keys: frozenset[str] = frozenset()

    @classmethod
    def of(cls, source: Path) -> Self:
        run = _run_of(source)
        settings, fingerprints = (
            _stored_with_adapter(source, run) if is_adapter(str(source)) else _stored_with_checkpoint(source, run)
        )
        model = _model_config(settings)
        # A run that began from a checkpoint or an adapter exported that to start_model/, which is then its base.
        if START_MODEL in fingerprints or (not fingerprints and run and run.has_start_model):
            model = replace(model, name=str((run or RunFolder(source.parents[1])).start_model), revision=None)
            if fingerprints:
                fingerprints = fingerprints | {"model.name": fingerprints[START_MODEL]}
        return cls(source, model, fingerprints)

    def moved(self, name: str | None, tokenizer: str | None) -> Self:
        """Return a copy that looks for the model or the tokenizer where the user says that it now is."""
        model = self.model
        keys = set()
        if name and name != model.name:
            model = replace(model, name=name, revision=None)
            keys.add("model.name")
        if tokenizer and tokenizer != model.tokenizer:
            model = replace(model, tokenizer=tokenizer)
            keys.add("model.tokenizer")
        return replace(self, model=model, moved_keys=frozenset(keys))

    def fetched(self, *, weights: bool = True, accept_changes: bool = False) -> ModelConfig:
        """Return the model's config, with folders for its hub ids.

        With `weights`, this raises if the model has changed.
        """
        name = self._folder("model.name", self.model.name, self.model.revision, weights)
        tokenizer = self.model.tokenizer and self._folder("model.tokenizer", self.model.tokenizer, None, False)
        if weights and not accept_changes:
            self._check_same("model.name", name)
            if tokenizer:
                self._check_same("model.tokenizer", tokenizer)
        return replace(self.model, name=name, revision=None, tokenizer=tokenizer)

    def _folder(self, key: str, name: str, revision: str | None, weights: bool) -> str:
        fingerprint = None if key in self.moved_keys else self.fingerprints.get(key)
        subject = f"The {'base' if key == 'model.name' else 'tokenizer'} of {self.source}"
        if not name:
            problems = [f"{self.source} names no base."]
        elif download.hub_commit(name):  # a folder of another machine's cache is fetched again
            problems = []
        elif fingerprint and not (fingerprint["commit"] or Path(name).exists()):
            problems = [missing_path(subject, name)]
        else:
            problems = list(model_problems(subject, name)) if key == "model.name" else []
        if problems:
            raise UserError(f"{problems[0]}\nWork where it was trained, or say where that is: {self._command(key)}.")
        return download.folder_of(key, name, (fingerprint and fingerprint["commit"]) or revision, weights=weights)

    def _check_same(self, key: str, folder: str) -> None:
        fingerprint = self.fingerprints.get(key)
        if not fingerprint or (fingerprint["commit"] and fingerprint["commit"] == download.hub_commit(folder)):
            return
        if names := differing_files(fingerprint, dict(record_of(Path(folder), weights=key == "model.name"))):
            raise UserError(
                f"{self.source} belongs to another model than {download.hub_id(folder)}, which differs from its base "
                f"in {names}.\nRestore the base, or name a copy of it: {self._command(key)}. With --accept-changes, "
                "that command takes any base."
            )

    def _command(self, key: str) -> str:
        option = "--base" if key == "model.name" else "--tokenizer"
        return f"`python -m rlx.export {self.source} {option} PATH --to DIR`"


def _run_of(source: Path) -> RunFolder | None:
    """Return the run that holds RUN/checkpoints/step_N or RUN/model/adapter. Any part of the path may be a link."""
    for path in (source.absolute(), source.resolve()):
        may_be_in_run = not is_adapter(str(source)) or path.parts[-2:] == ("model", "adapter")
        if may_be_in_run and len(path.parents) > 1 and (run := RunFolder(path.parents[1])).config.exists():
            return run
    return None


def _stored_with_checkpoint(checkpoint: Path, run: RunFolder | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings and the fingerprints. If a resume found the same model at a new path, take that."""
    state = read_state(checkpoint)
    latest = run.readable_manifest() if run else {}
    if not state.model_settings:
        if not run:
            raise UserError(
                f"There is no {checkpoint.parent.parent / 'config.yaml'}, which names the model of {checkpoint}. "
                "Copy it there from the run's folder."
            )
        if "model_settings" in latest:  # the run has been resumed since rlx's first release saved this
            return latest["model_settings"], latest["identity"][MODELS]
        return read_config(run.config)["model"], {}
    settings = dict(state.model_settings)
    for key, names in _LOCATIONS.items():
        fingerprint = state.models.get(key)
        latest_fingerprint = latest.get("identity", {}).get(MODELS, {}).get(key)
        if fingerprint and fingerprint == latest_fingerprint and "model_settings" in latest:
            settings |= {name: latest["model_settings"][name] for name in names}
    return settings, state.models


def _stored_with_adapter(adapter: Path, run: RunFolder | None) -> tuple[dict[str, Any], dict[str, Any]]:
    if run and (saved := run.readable_manifest().get("saved_model")):
        return saved["settings"], saved["records"]
    name, revision = adapter_base(str(adapter))
    earlier = read_config(run.config)["model"] if run and "model_settings" not in run.readable_manifest() else {}
    return earlier | {"name": name, "revision": revision, "allow_missing_weights": False}, {}


def _model_config(settings: dict[str, Any]) -> ModelConfig:
    """A key that rlx gained after the settings were stored gets the value that keeps the earlier behaviour."""
    settings = {key: value for key, value in settings.items() if key in _SETTINGS}
    model = replace(ModelConfig(**settings), lora=LoraConfig(**settings.get("lora", {})))
    lacking = dict(documented_keys(ModelConfig, "model.")).keys() - flatten(settings, "model.").keys()
    for key, value in earlier_values(lacking).items():
        set_key(model, key.removeprefix("model."), value)
    return model
