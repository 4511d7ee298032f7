"""Loads the parts of a Hugging Face model, with plain errors. transformers is imported only when one is loaded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line, suggest


@contextmanager
def loading(key: str, name: str) -> Iterator[Any]:
    """Gives the transformers module, and turns its complaints into a UserError about `key`."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers
    from safetensors import SafetensorError

    transformers.utils.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            remedy = (
                "It comes with its own code; set model.trust_remote_code=true if you trust that. "
                "rlx.export takes --trust-remote-code."
            )
        elif Path(name).is_dir():
            remedy = "The folder must hold a language model, as save_pretrained writes it."
        else:
            remedy = "There is no such folder. For the hub, check the id, the connection and `hf auth login`."
        raise UserError(f"{key}={name} cannot be loaded: {first_line(error)}\n{remedy}") from None


def load_config(model: ModelConfig) -> Any:
    """Loads the model's config without its quantization_config, since rlx loads plain weights."""
    with loading("model.name", model.name) as transformers:
        config, unused = transformers.AutoConfig.from_pretrained(
            model.name, trust_remote_code=model.trust_remote_code, return_unused_kwargs=True, **model.config_overrides
        )
    if unknown := unused.keys() & model.config_overrides.keys():
        name = min(unknown)
        raise UserError(f"model.config_overrides: {model.name} has no {name}. {suggest(name, config.to_dict())}")
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)
    return config


def load_tokenizer(model: ModelConfig) -> Any:
    key, name = ("model.tokenizer", model.tokenizer) if model.tokenizer else ("model.name", model.name)
    with loading(key, name) as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=model.trust_remote_code)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{key}={name} has no tokenizer files. Name a folder or a hub id in model.tokenizer.")
    if template := model.chat_template:
        tokenizer.chat_template = template if "{" in template else Path(template).read_text(encoding="utf-8")
    return tokenizer


def eos_token_ids(model: ModelConfig, config: Any, tokenizer: Any) -> frozenset[int]:
    """Returns every id that ends an answer. Models keep them in three files, and chat models often have several."""
    with loading("model.name", model.name) as transformers:
        in_tokenizer = tokenizer.eos_token_id
        if in_tokenizer is None and model.masked:
            in_tokenizer = tokenizer.sep_token_id
        declared = [in_tokenizer, getattr(config.get_text_config(), "eos_token_id", None)]
        try:
            transformers.utils.cached_file(model.name, transformers.utils.GENERATION_CONFIG_NAME)
        except OSError:
            pass  # the file is optional, whereas one that cannot be parsed is an error
        else:
            declared.append(transformers.GenerationConfig.from_pretrained(model.name).eos_token_id)
    return frozenset(id for ids in declared for id in (ids if isinstance(ids, list) else [ids]) if id is not None)


def context_length(model: ModelConfig, config: Any) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and "roberta" in config.model_type:  # its positions begin after the pad token's id
        limit -= config.pad_token_id + 1
    if limit and model.max_seq_len and model.max_seq_len > limit:
        raise UserError(
            f"model.max_seq_len={model.max_seq_len} is beyond the model's {limit} positions. Lower it, or extend the "
            "model through model.config_overrides.max_position_embeddings."
        )
    return model.max_seq_len or limit or 2**31  # recurrent models have no limit


def has_experts(config: Any) -> bool:
    if config.model_type == "nemotron_h":  # the dense ones get the config's default number of experts too
        return "moe" in config.layers_block_type
    return any(value for key, value in config.get_text_config().to_dict().items() if "experts" in key)


def has_architecture(config: Any, kind: str) -> bool:
    """Tells whether the name of the checkpoint's class has this ending, such as ForMaskedLM."""
    return any(name.endswith(kind) for name in config.architectures or ())


def check_same_tokens(key: str, other: ModelConfig, tokenizer: Any) -> None:
    """Refuses a model that is to read the ids that the policy sampled, if its tokenizer is another."""
    theirs, ours = load_tokenizer(other).get_vocab(), tokenizer.get_vocab()
    if differing := {token for token, _ in ours.items() ^ theirs.items()}:
        raise UserError(
            f"{key}={other.name} has another tokenizer than the policy: {len(differing)} tokens "
            f"differ, such as {min(differing)!r}. Choose a model of the policy's family."
        )
