"""Tiny random models of many families, and plain computations to compare rlx with."""

import string

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

SPECIAL = ["<pad>", "<bos>", "<eos>", "<end>"]
VOCABULARY = [*SPECIAL, *string.ascii_lowercase, *string.digits, *" \n:?.+", "he", "<unk>"]
EOS, END = 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

_DENSE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
TREE_FAMILIES = {
    "llama": {**_DENSE, "tie_word_embeddings": True},
    "qwen2": _DENSE,  # biases in the attention
    "qwen3": {**_DENSE, "head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},  # with its default dropout
    "mistral": {**_DENSE, "sliding_window": 7},
    "qwen3_moe": {**_DENSE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": {**_DENSE, **_EXPERTS},
    "gemma2": {
        **_DENSE,
        "head_dim": 8,
        "sliding_window": 5,
        "attn_logit_softcapping": 0.3,
        "final_logit_softcapping": 2.0,
    },
    "gpt_oss": {**_DENSE, **_EXPERTS, "head_dim": 8, "sliding_window": 6},  # attention sinks
    "granite": {**_DENSE, "logits_scaling": 2.0},
    "phi": _DENSE,  # a bias in the head
}
_DELTA = {
    **_DENSE,
    "num_hidden_layers": 3,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
_SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT["shared_expert_intermediate_size"] = 16
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
# Their recurrent layers are forked from the parent's state.
HYBRID_FAMILIES = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": {key: value for key, value in _DELTA.items() if key != "intermediate_size"} | _SHARED_EXPERT,
    "qwen3_next": _DELTA | _SHARED_EXPERT,
    "nemotron_h": {
        **{key: value for key, value in _DENSE.items() if key != "num_hidden_layers"},
        "head_dim": 8,
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp", "linear_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 4,
        "n_groups": 2,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "lfm2": {**_DENSE, "layer_types": ["conv", "full_attention"]},
    "bamba": {**_DENSE, **_MAMBA, "attn_layer_indices": [1]},  # its own cache needs to be told positions
    "falcon_h1": {**_DENSE, **_MAMBA, "mamba_d_ssm": 64, "lm_head_multiplier": 0.5},  # both kinds side by side
    "olmo_hybrid": {key: value for key, value in _DELTA.items() if key != "head_dim"},
    "mamba2": {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "state_size": 4,
        "num_heads": 8,
        "head_dim": 8,
        "chunk_size": 8,
    },
}
# Their recurrent layers run along the forest's paths.
PATH_FAMILIES = {
    "jamba": {**_DENSE, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}
PLAIN_FAMILIES = {
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},  # ALiBi
    "bart": {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48},
}
FAMILIES = TREE_FAMILIES | HYBRID_FAMILIES | PATH_FAMILIES | PLAIN_FAMILIES
_GROUPED = {
    **_DENSE,
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 16,
    "routed_scaling_factor": 2.5,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 3,
}
# They have a dense first layer, a shared expert, and routers with groups and a bias. Only tests that name them use them.
BIASED_FAMILIES = {
    "glm4_moe": {**_GROUPED, "head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v3": {
        **_GROUPED,
        "num_key_value_heads": 4,
        "q_lora_rank": 12,
        "kv_lora_rank": 10,
        "rms_norm_eps": 1e-3,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 6,
    },
}
QUICK_HYBRIDS = ("qwen3_5_text", "nemotron_h", "jamba")  # one of each kind, for `make test`
QUICK_FAMILIES = (*TREE_FAMILIES, *QUICK_HYBRIDS, *PLAIN_FAMILIES)


def marked_slow(cases, but):
    """The cases as parameters, of which all but some run only in `make test-all`."""
    return [case if case in but else pytest.param(case, marks=pytest.mark.matrix) for case in cases]


def make_tokenizer(adds_bos=True, template=TEMPLATE):
    core = Tokenizer(models.BPE({token: id for id, token in enumerate(VOCABULARY)}, [("h", "e")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    names = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>", "extra_special_tokens": ["<end>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names)


def save_model(folder, family="llama", seed=0, **overrides):
    ids = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
    spread = {"initializer_range": 0.15, "init_std": 0.15}  # wide enough for the context to matter
    config = transformers.AutoConfig.for_model(
        family, **(ids | spread | (FAMILIES | BIASED_FAMILIES)[family] | overrides)
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    _lengthen_memory(model)
    for name, bias in model.named_buffers():
        if family in BIASED_FAMILIES and name.endswith("e_score_correction_bias"):
            bias.normal_(std=0.1)
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def _lengthen_memory(model):
    """As initialised, some recurrences forget within a token or two, and a state that was lost would not show."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log") and parameter.ndim == 1:
            parameter.data.uniform_(-4, 0)
        elif name.endswith("dt_bias"):
            parameter.data.uniform_(-2, 0)


def load_plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def plain_logprobs(model, token_ids, loss_mask, temperature=1.0):
    """One sequence through transformers alone."""
    ids = torch.tensor(np.asarray(token_ids), dtype=torch.int64)
    logprobs = (model(ids[None], use_cache=False).logits[0, :-1] / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[1:, None])[:, 0][torch.tensor(np.asarray(loss_mask), dtype=torch.bool)[1:]]


def gradient(model):
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())
