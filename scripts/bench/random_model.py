"""Models of the shapes of Qwen3 and Qwen3.5 with random weights, and text, so that a benchmark needs no download."""

import argparse
import json
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

# Layers, hidden size, size of the MLP, query heads, and whether the head is tied to the embedding.
SIZES = {
    "0.6B": (28, 1024, 3072, 16, True),
    "4B": (36, 2560, 9728, 32, True),
    "8B": (36, 4096, 12288, 32, False),
}
_VOCABULARY = 151_936
_SPECIAL = ["<eos>", "<pad>", "<unk>", "<user>", "<assistant>"]
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def write_model(folder: Path, size: str = "0.6B", layers: int | None = None) -> str:
    """Each word is a token. The model almost never draws its end token, so every answer runs to the limit."""
    words = [*_SPECIAL, *map(_word, range(len(_SPECIAL), _VOCABULARY))]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", pad_token="<pad>", unk_token="<unk>", chat_template=_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    all_layers, hidden_size, intermediate_size, heads, is_tied = SIZES[size]
    config = transformers.Qwen3Config(
        vocab_size=_VOCABULARY,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layers or all_layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=is_tied,
        eos_token_id=0,
        pad_token_id=1,
    )
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)


def write_hybrid(folder: Path, tokenizer_of: str) -> str:
    """Write a Qwen3.5 of SmolLM2-135M's width, in which 9 of 12 layers are gated delta."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_of)
    tokenizer.save_pretrained(folder)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=12,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=64,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("folder", type=Path, help="for the model, and for train.jsonl")
    options = parser.parse_args()
    write_model(options.folder, options.size)
    (options.folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems(1000)))
