"""A tiny random model, and a task that it learns in seconds."""

import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlx.records import Row

_TOKENS = ["<eos>", *string.ascii_lowercase, *string.digits, " "]
_HEAD_DIM = 128


def write_model(folder: Path, *, large_biases: bool) -> str:
    """Write a Qwen2 with a token for each letter, whose weights bfloat16 holds exactly."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models

    transformers.utils.logging.disable_progress_bar()
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(_TOKENS)}, []))
    core.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(folder / "tokenizer")
    config = transformers.Qwen2Config(
        vocab_size=len(_TOKENS),
        eos_token_id=0,
        hidden_size=2 * _HEAD_DIM,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.05,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )
    torch.manual_seed(0)
    model = transformers.Qwen2ForCausalLM(config)
    if large_biases:
        add_large_biases(model.model.layers[0].self_attn)
    model.bfloat16().save_pretrained(folder)
    return str(folder)


def add_large_biases(attention: Any) -> None:
    """Give queries and keys the sizes of Qwen2.5's first layer, which attention in bfloat16 easily gets wrong.

    As there, the biases lie where the rotary embedding turns slowest, so that attention stays spread out.
    """
    import torch

    half = attention.head_dim // 2
    for projection, deviation in ((attention.q_proj, 3.5), (attention.k_proj, 27.0)):
        is_slow = torch.arange(len(projection.bias)) % half >= half * 3 // 4
        projection.bias.data = 2 * deviation * torch.randn(len(projection.bias)) * is_slow


def tasks(split: str) -> Iterator[Row]:
    for number in range(100, 164):
        yield {"prompt": f"task {number} of {split} is to say vowels"}


def vowel_share(completion: str, row: Row) -> float:
    return sum(letter in "aeiou" for letter in completion) / max(len(completion), 1)
