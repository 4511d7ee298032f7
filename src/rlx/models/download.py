"""Fetches a model from the hub once, in the driver, so that ranks and engines load one commit, from a folder."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import folders, pretrained

log = logging.getLogger(__name__)

# A model's own code goes into the saved model, even if the run never trusts it to run.
_ALL_BUT_WEIGHTS = [
    "*.json",
    "*.txt",
    "*.jinja",
    "*.py",
    "tokenizer*",
    *folders.TOKENIZER_FILES,
    *folders.LICENCE_FILES,
]
_CACHE_PREFIX = "models--"


def fetch(model: ModelConfig, *, weights: bool = True) -> ModelConfig:
    """Returns the model with folders of the hub's cache in place of hub ids. Offline, the cache must have them."""
    name = folder_of("model.name", model.name, model.revision, weights=weights)
    tokenizer = model.tokenizer and folder_of("model.tokenizer", model.tokenizer, weights=False)
    return replace(model, name=name, revision=None, tokenizer=tokenizer)


def folder_of(key: str, name: str, revision: str | None = None, *, weights: bool = True) -> str:
    """A folder stands for itself. A folder of another machine's cache stands for its commit on the hub."""
    if Path(name).is_dir():
        return name
    name, revision = hub_id(name), hub_commit(name) or revision
    folder = _download_settings(key, name, revision)
    if weights:
        _download_weights(key, name, folder)
    return str(folder)


def weights_folder(model: ModelConfig) -> Path:
    """Returns the folder of the model's weights, for loaders that take no hub id."""
    return Path(fetch(model).name)


def hub_id(name: str) -> str:
    """Return the id of a model that `fetch` gave a folder for. Any other name is returned as it is."""
    return Path(name).parts[-3].removeprefix(_CACHE_PREFIX).replace("--", "/") if hub_commit(name) else name


def hub_commit(name: str) -> str | None:
    """Return the commit of a model that `fetch` gave a folder for."""
    parts = Path(name).parts
    is_cached = len(parts) >= 3 and parts[-2] == "snapshots" and parts[-3].startswith(_CACHE_PREFIX)
    return parts[-1] if is_cached else None


def build_with_model(factory: Callable[..., Any], model: ModelConfig, **arguments: Any) -> Any:
    """Runs in a rank or an engine. Nodes need not share the hub's cache, and one that does not fetches for itself."""
    unseen = [name for name in (model.name, model.tokenizer) if name and hub_commit(name) and not Path(name).exists()]
    if unseen:
        log.warning(
            "This node does not see the driver's copy of %s, and fetches its own. Share HF_HOME.", hub_id(unseen[0])
        )
        model = fetch(model)
    return factory(model=model, **arguments)


def _download_settings(key: str, name: str, revision: str | None) -> Path:
    """Downloads all files but the weights, and returns the folder."""
    with pretrained.loading(key, name):
        import huggingface_hub

        folder = _find_commit(key, name, revision)
        try:
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=_ALL_BUT_WEIGHTS)
        except OSError as error:
            # The hub is out of reach, or wants a token. transformers then loads what it has cached, and a cache that
            # it filled lacks the files that it never reads.
            log.info("The hub did not list %s (%s), so its cached files are used.", name, first_line(error))
        return folder


def _find_commit(key: str, name: str, revision: str | None) -> Path:
    """Names the commit by one file, as transformers does. A mirror's record of the repository may name another one."""
    from huggingface_hub import errors, hf_hub_download

    def folder_with(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=revision)).parent

    try:
        try:
            return folder_with("tokenizer_config.json" if key == "model.tokenizer" else "config.json")
        except errors.EntryNotFoundError:
            return folder_with("adapter_config.json")
    except errors.RevisionNotFoundError:
        raise UserError(f"{key}={name} has no revision {revision}. Name a branch, a tag or a commit of it.") from None
    except errors.EntryNotFoundError:
        at = f" at revision {revision}" if revision else ""
        raise UserError(
            f"{key}={name} cannot be loaded: there is no such folder, and neither the hub nor its cache gave a config "
            f"for it{at}. Check the id, the connection and `hf auth login`."
        ) from None


def _download_weights(key: str, name: str, folder: Path) -> None:
    """Downloads the weights in one format only, since many repositories have them in several."""
    formats = folders.WEIGHTS if (folder / "config.json").exists() else folders.ADAPTER_WEIGHTS
    with pretrained.loading(key, name):
        import huggingface_hub

        for single in formats:
            if not _has_weights(folder, single):
                log.info("Fetching the weights of %s.", name)
                patterns = [single, *folders.shards_of(folder, single)]
                huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=patterns)
            if _has_weights(folder, single):
                return
    raise UserError(
        f"{name} has no {' or '.join(formats)}, on the hub or in {folder}. Check the id and the connection."
    )


def _has_weights(folder: Path, single: str) -> bool:
    return any(name.startswith(single) for name in folders.weight_files(folder)[:1])
