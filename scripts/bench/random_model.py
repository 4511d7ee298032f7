"""A model of Qwen3-0.6B's shape with random weights, and text for it, so that the benchmark needs no download."""

import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

LAYERS = 28
_VOCABULARY = 151_936
_SPECIAL = ["<eos>", "<pad>", "<unk>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_model(folder: Path, layers: int) -> str:
    """Each word is a token. The model almost never draws its end token, so every answer runs to the limit."""
    words = [*_SPECIAL, *map(_word, range(len(_SPECIAL), _VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<pad>", unk_token="<unk>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = transformers.Qwen3Config(
        vocab_size=_VOCABULARY,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
        eos_token_id=0,
        pad_token_id=1,
    )
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def text(tokens: int, seed: int) -> str:
    return " ".join(map(_word, random.Random(seed).choices(range(len(_SPECIAL), _VOCABULARY), k=tokens)))


def problems(count: int) -> list[dict[str, str]]:
    """Rows in GSM8K's form, and with about its lengths."""
    lengths = random.Random(0).choices(range(60, 125), k=count)
    return [
        {"question": text(length, 2 * index), "answer": f"{text(75, 2 * index + 1)} #### 1"}
        for index, length in enumerate(lengths)
    ]


def _word(id: int) -> str:
    return f"w{id}"
