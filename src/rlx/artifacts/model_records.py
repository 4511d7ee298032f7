"""How a run knows its models: by the checksums of their files, and by their commits on the hub."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

from rlx.artifacts import checksums
from rlx.artifacts.checkpoints import POLICY, read_state
from rlx.config.identity import ADAPTER_BASE, MODELS
from rlx.config.named_models import named_models
from rlx.config.paths import (
    START_MODEL,
    adapter_base,
    has_progress,
    is_adapter,
    is_checkpoint,
    is_exported_first,
    kept_start_model,
)
from rlx.config.schema import Config
from rlx.errors import UserError
from rlx.models import download, folders

# Checksums by a file's path and stamp. A resume, a restart or a sweep's next member then reads no unchanged file again.
_known: dict[str, str] = {}


class ModelRecord(TypedDict):
    """A model record is what identifies a model, so that a resume can tell whether it has changed."""

    files: dict[str, str]  # their checksums, by name
    commit: str | None  # on the hub
    asked_for: str | None  # a checksum of the hub id and the revision that gave this commit


class RunModels:
    """This object fetches the models that a config names, at the versions that the run has recorded of them."""

    def __init__(self, config: Config, folder: Path, manifest: dict[str, Any]) -> None:
        self._model = config.model
        self._start_model = folder / START_MODEL
        self._names = named_models(config)
        self._stored = manifest.get("identity", {}).get(MODELS, {}) if has_progress(folder) else {}
        self._fetched: dict[str, str] = {}
        self.known_checksums: dict[str, str] = {}  # of these models' files, for the next start
        _known.update(manifest.get("known_checksums", {}))

    def records(self) -> dict[str, ModelRecord]:
        """Return the records of the models that can be known without the hub. After `fetch`, that is all of them."""
        records = {key: record for key in self._names if (record := self._record(key))}
        name = self._fetched.get("model.name", self._model.name)
        if is_adapter(name) and (base := adapter_base(name)[0]) and Path(base).is_dir():
            records[ADAPTER_BASE] = record_of(Path(base), known=self.known_checksums)
        if (self._start_model / "config.json").exists():
            records[START_MODEL] = record_of(self._start_model, known=self.known_checksums)
        return records

    def fetch(self) -> dict[str, str]:
        """Return the folder of each model, by its key.

        A model on the hub stays at the commit that the run began with.
        """
        for key in self._names:
            if not (key == "model.name" and self._is_only_in_start_model()):
                self._fetched[key] = self.folder_of(key, weights=key != "model.tokenizer")
        return dict(self._fetched)

    def folder_of(self, key: str, *, weights: bool) -> str:
        pinned = self._pinned(key)
        revision = pinned["commit"] if pinned else self._revision(key)
        folder = download.folder_of(key, self._names[key], revision, weights=weights)
        if key != "model.name" and is_exported_first(folder):
            raise UserError(
                f"{key}={self._names[key]} is an adapter. Make a model of it with "
                f"`python -m rlx.export {folder} --to DIR`, and name that."
            )
        return folder

    def _record(self, key: str) -> ModelRecord | None:
        name = self._names[key]
        if key == "model.name" and self._is_only_in_start_model():
            return self._stored.get(key)
        if not (folder := Path(self._fetched.get(key, name))).is_dir():
            return self._pinned(key)
        record = record_of(folder, weights=key != "model.tokenizer", known=self.known_checksums)
        if not Path(name).is_dir():
            record["commit"], record["asked_for"] = download.hub_commit(str(folder)), self._request(key)
        return record

    def _is_only_in_start_model(self) -> bool:
        """Return whether model.name has gone since the run exported it, as a checkpoint does when it is pruned."""
        is_on_hub = self._stored.get("model.name", {}).get("commit")
        return not is_on_hub and bool(kept_start_model(self._model.name, str(self._start_model.parent)))

    def _pinned(self, key: str) -> ModelRecord | None:
        """Return the stored record, if it is of a model on the hub and the config still asks for that one."""
        stored = self._stored.get(key)
        if not stored or not stored["commit"]:
            return None
        return stored if self._request(key) == stored["asked_for"] or self._revision(key) == stored["commit"] else None

    def _revision(self, key: str) -> str | None:
        return self._model.revision if key == "model.name" else None

    def _request(self, key: str) -> str:
        return checksums.of_json([self._names[key], self._revision(key)])


def record_of(folder: Path, *, weights: bool = True, known: dict[str, str] | None = None) -> ModelRecord:
    """Return the record of a model, an adapter or a checkpoint, or without `weights` that of a tokenizer.

    The checksums are also added to `known`.
    """
    if is_checkpoint(str(folder)) and is_exported_first(str(folder)):
        saved = read_state(folder).files
        names = [name for name in saved or checksums.files_in(folder) if name.startswith(f"{POLICY}/")]
        files = {name: saved[name] for name in names} if saved else _checksums(folder, names, known)
    elif weights:
        files = _checksums(folder, folders.model_files(folder), known)
    else:
        files = _checksums(folder, [*folders.setting_files(folder), *folders.code_files(folder)], known)
    return ModelRecord(files=files, commit=None, asked_for=None)


def _checksums(folder: Path, names: Iterable[str], known: dict[str, str] | None) -> dict[str, str]:
    try:
        stamps = {
            name: checksums.of_json([str((folder / name).resolve()), folders.stamp(folder / name)]) for name in names
        }
        read = checksums.of_files(folder, [name for name, stamp in stamps.items() if stamp not in _known])
    except OSError as error:
        raise UserError(f"{error.filename or folder} cannot be read: {error.strerror}. Check the file.") from None
    _known.update({stamps[name]: checksum for name, checksum in read.items()})
    if known is not None:
        known.update({stamp: _known[stamp] for stamp in stamps.values()})
    return {name: _known[stamp] for name, stamp in stamps.items()}
