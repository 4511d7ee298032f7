"""The sizes of published models, as their config.json files state them. The shipped GPU recipes name these."""


def _sizes(family, layers, hidden, heads, kv_heads, mlp, context, **others):
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "max_position_embeddings": context,
        "vocab_size": 151936,
        "tie_word_embeddings": False,
    } | others


CONFIGS = {
    "Qwen/Qwen2.5-0.5B-Instruct": _sizes("qwen2", 24, 896, 14, 2, 4864, 32768, tie_word_embeddings=True),
    "Qwen/Qwen2.5-1.5B-Instruct": _sizes("qwen2", 28, 1536, 12, 2, 8960, 32768, tie_word_embeddings=True),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B": _sizes("qwen2", 28, 1536, 12, 2, 8960, 131072),
    "Qwen/Qwen2.5-72B": _sizes("qwen2", 80, 8192, 64, 8, 29568, 131072, vocab_size=152064),
    "Qwen/Qwen3-0.6B": _sizes("qwen3", 28, 1024, 16, 8, 3072, 40960, head_dim=128, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": _sizes("qwen3", 36, 4096, 32, 8, 12288, 40960, head_dim=128),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": _sizes("qwen3_moe", 48, 2048, 32, 4, 6144, 262144, head_dim=128)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "GSAI-ML/LLaDA-8B-Instruct": {
        "model_type": "llada",
        "n_layers": 32,
        "d_model": 4096,
        "n_heads": 32,
        "n_kv_heads": 32,
        "mlp_hidden_size": 12288,
        "max_sequence_length": 4096,
        "vocab_size": 126464,
    },
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": _sizes("nemotron_h", 52, 2688, 32, 2, 1856, 262144, head_dim=128)
    | {"vocab_size": 131072, "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
    | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
    | {"moe_shared_expert_intermediate_size": 3712, "mamba_num_heads": 64, "mamba_head_dim": 64}
    | {"ssm_state_size": 128},
}
# In billions, as their model cards give them.
PARAMETERS = dict(zip(CONFIGS, (0.494, 1.54, 1.78, 72.7, 0.596, 8.19, 30.5, 8.02, 31.6), strict=True))
# Its card gives only a round figure, which includes a vision tower.
CONFIGS |= {
    "Qwen/Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "text_config": _sizes("qwen3_5_moe_text", 40, 2048, 16, 2, None, 262144, head_dim=256, vocab_size=248320)
        | {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
        | {"shared_expert_intermediate_size": 512, "full_attention_interval": 4}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
        | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    },
}
