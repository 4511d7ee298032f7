"""A tiny model with a token for every byte, and chat templates of the kinds that agents meet."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_OPEN = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
NO_TOOLS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + _OPEN
SHOWS_VARIABLES = "{{ enable_thinking }}|{{ reasoning_effort }}|{{ thinking_budget }}" + NO_TOOLS
# As Qwen3's: it knows tools, and hides the reasoning of answers that came before the last user message.
FORGETFUL = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% set old = 'user' in messages[loop.index:] | map(attribute='role') | list %}"
    "{{ m.content.split('</think>')[-1].lstrip() if old else m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|end|>\n"
    "{% endfor %}" + _OPEN
)


def save_chat_model(folder, **overrides):
    vocabulary = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"eos_token": "<|end|>", "extra_special_tokens": ["<|start|>"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=NO_TOOLS, **special)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = sizes | {"initializer_range": 0.15} | overrides | {"max_position_embeddings": 16384}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), eos_token_id=1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)
