"""Fetches a model from the hub once, in the driver, so that ranks and engines load it from a folder."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import pretrained

log = logging.getLogger(__name__)

_SETTINGS_AND_TOKENIZER = ["*.json", "*.txt", "*.jinja", "*.model", "*.spm", "*.tiktoken", "tokenizer*"]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order in which transformers looks for them
_CACHE_PREFIX = "models--"


def fetch(model: ModelConfig) -> ModelConfig:
    """The same model, with folders of the hub's cache in place of hub ids. Offline, the cache must have them."""
    if not Path(model.name).is_dir():
        folder = _download_settings("model.name", model.name, "config.json", model.trust_remote_code)
        _download_weights(model.name, folder)
        model = replace(model, name=str(folder))
    if model.tokenizer and not Path(model.tokenizer).is_dir():
        folder = _download_settings(
            "model.tokenizer", model.tokenizer, "tokenizer_config.json", model.trust_remote_code
        )
        model = replace(model, tokenizer=str(folder))
    return model


def weights_folder(model: ModelConfig) -> Path:
    """For loaders that take only a folder."""
    return Path(fetch(model).name)


def hub_id(name: str) -> str:
    """The id of a model that `fetch` gave a folder for. Any other name is returned as it is."""
    parts = Path(name).parts
    if len(parts) >= 3 and parts[-2] == "snapshots" and parts[-3].startswith(_CACHE_PREFIX):
        return parts[-3].removeprefix(_CACHE_PREFIX).replace("--", "/")
    return name


def build_with_model(factory: Callable[..., Any], fetched: ModelConfig, named: ModelConfig) -> Any:
    """Runs in a rank or an engine. Nodes need not share the hub's cache, and one that does not fetches for itself."""
    if all(Path(name).is_dir() for name in (fetched.name, fetched.tokenizer) if name) or fetched == named:
        return factory(model=fetched)
    log.warning("This node does not see the driver's copy of %s, and fetches its own. Share HF_HOME.", named.name)
    return factory(model=named)


def _download_settings(key: str, name: str, essential: str, with_code: bool) -> Path:
    """All but the weights. Returns the folder."""
    with pretrained.loading(key, name):
        import huggingface_hub

        # This names the commit as transformers does. A mirror's record of the repository may name another one.
        folder = Path(huggingface_hub.hf_hub_download(name, essential)).parent
        patterns = [*_SETTINGS_AND_TOKENIZER, "*.py"] if with_code else _SETTINGS_AND_TOKENIZER
        try:
            huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=patterns)
        except OSError as error:
            # The hub is out of reach, or wants a token. transformers then loads what it has cached, and a cache that
            # it filled lacks the files that it never reads.
            log.info("The hub did not list %s (%s), so its cached files are used.", name, first_line(error))
        return folder


def _download_weights(name: str, folder: Path) -> None:
    """In one format only, since many repositories have the same weights in several."""
    with pretrained.loading("model.name", name):
        import huggingface_hub

        for single in _WEIGHTS:
            index = folder / f"{single}.index.json"
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else []
            if not _has_weights(folder, single, shards):
                log.info("Fetching the weights of %s.", name)
                huggingface_hub.snapshot_download(name, revision=folder.name, allow_patterns=[single, *shards])
            if _has_weights(folder, single, shards):
                return
    raise UserError(
        f"{name} has no {' or '.join(_WEIGHTS)}, on the hub or in {folder}. Check the id and the connection."
    )


def _has_weights(folder: Path, single: str, shards: list[str]) -> bool:
    """transformers takes the single file even beside an index, which some repositories have left over."""
    return (folder / single).exists() or (bool(shards) and all((folder / shard).exists() for shard in shards))
