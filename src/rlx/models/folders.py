"""Which files in a folder make up a model, as opposed to the notes and results that people keep beside it."""

import json
from contextlib import suppress
from pathlib import Path

from rlx.errors import UserError, first_line

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order in which transformers looks for them
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These are lists of what to take, since a model's folder may also hold a trainer's state, logs and credentials.
PROCESSOR_FILES = ("generation_config.json", "*processor*.json", "audio_tokenizer_config.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *("tokenizer*.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "bpe.codes", "dict.txt", "emoji.json", "*.model", "*.spm", "*.tiktoken"),
)
LICENCE_FILES = ("LICEN[CS]E*", "NOTICE*")


def matching(folder: Path, *patterns: str) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(str(path.relative_to(folder)) for path in paths)


def setting_files(folder: Path) -> list[str]:
    """Lists the files of the configs, the tokenizer and the processor."""
    return matching(folder, "config.json", "adapter_config.json", *PROCESSOR_FILES, *TEMPLATE_FILES, *TOKENIZER_FILES)


def weight_files(folder: Path) -> list[str]:
    """Lists the files that transformers or peft would load, or none if the folder has no complete set."""
    for single in (*_named_weights(folder), *WEIGHTS, *ADAPTER_WEIGHTS):
        if (folder / single).is_file():  # even beside an index, which some repositories have left over
            return [single]
        if (shards := shards_of(folder, single)) and all((folder / shard).is_file() for shard in shards):
            return [f"{single}.index.json", *shards]
    return []


def _named_weights(folder: Path) -> list[str]:
    """A config may give its weights another name."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # a damaged config is reported on loading
        return [json.loads((folder / "config.json").read_bytes())["transformers_weights"].removesuffix(".index.json")]
    return []


def shards_of(folder: Path, single: str) -> list[str]:
    """Return the files that the index of these weights names, if there is one."""
    if not (index := folder / f"{single}.index.json").is_file():
        return []
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index} is damaged: {first_line(error)}. Restore it from a copy.") from None


def code_files(folder: Path) -> list[str]:
    """Return the Python files of a model that comes with its own code."""
    has_code = any(b'"auto_map"' in (folder / name).read_bytes() for name in matching(folder, "*config.json"))
    return matching(folder, "*.py") if has_code else []


def model_files(folder: Path) -> list[str]:
    return [*weight_files(folder), *setting_files(folder), *code_files(folder)]


def stamp(path: Path) -> tuple[int, ...]:
    """Returns numbers that change with any write to the file. No program can set the last of these times back."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
