"""Tiny checkpoints of families that hold more than plain parameters: buffers, float32 weights, fused matrices."""

import torch
import transformers

from tests.support.models import END, EOS, VOCABULARY, make_tokenizer

COMMON = {
    "vocab_size": len(VOCABULARY),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": EOS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
_TWO_LAYERS = {"num_hidden_layers": 2, "head_dim": 16}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8}
FAMILIES = {
    # A router's bias is a buffer in these four.
    "glm4_moe": {**_TWO_LAYERS, **_ROUTED, "first_k_dense_replace": 1},
    "nemotron_h": {
        **_ROUTED,
        **_MAMBA,
        "head_dim": 16,
        "moe_shared_expert_intermediate_size": 16,
        "hybrid_override_pattern": "M*E-",
    },
    "deepseek_v3": {**_ROUTED, **_LATENT, "num_hidden_layers": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    "minimax_m2": {**_TWO_LAYERS, "num_local_experts": 4, "num_experts_per_tok": 2},
    "ernie4_5_moe": {**_TWO_LAYERS, "moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},  # float32 routers
    "gpt_oss": {**_TWO_LAYERS, "num_local_experts": 4, "num_experts_per_tok": 2},  # its checkpoint fuses the experts
    "hrm_text": _TWO_LAYERS,  # transformers splits its checkpoint's matrices
    "gemma3_text": _TWO_LAYERS,
    "llama": {**_TWO_LAYERS, "tie_word_embeddings": True},
    "qwen3_moe": {**_TWO_LAYERS, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def save_checkpoint(folder, family, seed=0, dtype=torch.float32, **overrides):
    """The routers' biases are random, and bfloat16 cannot hold them."""
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | overrides)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("e_score_correction_bias"):
            tensor.data = torch.rand(tensor.shape)
        elif name.endswith("gate.weight"):  # some families begin with routers of zeros
            tensor.data.normal_(std=0.15)
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load_stored(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager").eval()
