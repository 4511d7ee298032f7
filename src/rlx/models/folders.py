"""Which files in a folder make up a model, as opposed to the notes and results that people keep beside it."""

import json
from pathlib import Path

from rlx.errors import UserError, first_line

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order in which transformers looks for them
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SETTINGS = (
    *("config.json", "generation_config.json", "adapter_config.json", "*processor_config.json"),
    *("tokenizer*.json", "tekken.json", "vocab.*", "merges.txt", "*.model", "*.spm", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*", "additional_chat_templates/*.jinja"),
)


def setting_files(folder: Path) -> list[str]:
    """The configs, the tokenizer and the processor."""
    paths = {path for pattern in _SETTINGS for path in folder.glob(pattern) if path.is_file()}
    return sorted(str(path.relative_to(folder)) for path in paths)


def weight_files(folder: Path) -> list[str]:
    """Those that transformers or peft would load. Empty if the folder has no whole set."""
    for single in (*WEIGHTS, *ADAPTER_WEIGHTS):
        if (folder / single).is_file():  # even beside an index, which some repositories have left over
            return [single]
        if (shards := shards_of(folder, single)) and all((folder / shard).is_file() for shard in shards):
            return [f"{single}.index.json", *shards]
    return []


def shards_of(folder: Path, single: str) -> list[str]:
    """The files that the index of these weights names, if there is one."""
    if not (index := folder / f"{single}.index.json").is_file():
        return []
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index} is damaged: {first_line(error)}. Restore it from a copy.") from None


def code_files(folder: Path) -> list[str]:
    """The Python files of a model that comes with its own code."""
    configs = [folder / name for name in ("config.json", "tokenizer_config.json")]
    has_code = any(path.is_file() and b'"auto_map"' in path.read_bytes() for path in configs)
    return sorted(path.name for path in folder.glob("*.py")) if has_code else []


def model_files(folder: Path) -> list[str]:
    return [*weight_files(folder), *setting_files(folder), *code_files(folder)]


def stamp(path: Path) -> tuple[int, ...]:
    """Changes with any write to the file. No program can set the last of these times back."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
