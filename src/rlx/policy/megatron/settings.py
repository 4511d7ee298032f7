"""From rlx's keys and a transformers config to Megatron's own config."""

from dataclasses import fields
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from rlx.config.policies import PolicyConfig, is_installed
from rlx.errors import UserError, first_line, suggest
from rlx.policy.megatron.experts import prepare_experts


def has_transformer_engine(device: torch.device) -> bool:
    return device.type == "cuda" and is_installed("transformer_engine")


def run_settings(policy: PolicyConfig, dtype: torch.dtype, device: torch.device, experts: bool) -> dict[str, Any]:
    """Returns the settings of Megatron's config that do not describe the model."""
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    layout = {
        "tensor_model_parallel_size": policy.tensor_parallel,
        "pipeline_model_parallel_size": policy.pipeline_parallel,
        "context_parallel_size": policy.context_parallel,
        "expert_model_parallel_size": policy.expert_parallel,
        "expert_tensor_parallel_size": policy.tensor_parallel,
        "sequence_parallel": policy.sequence_parallel or (experts and policy.tensor_parallel > 1),  # which experts need
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "calculate_per_token_loss": True,  # so that gradients are summed, and not averaged
        "variable_seq_lengths": True,
        "virtual_pipeline_model_parallel_size": None,
    }
    options = policy.backend_options
    known = [entry.name for entry in fields(TransformerConfig)]
    for name in options:
        if name in layout:
            raise UserError(
                f"policy.backend_args.megatron.{name} is rlx's to set, from model.dtype and the keys of policy."
            )
        if name not in known:
            raise UserError(
                f"policy.backend_args.megatron.{name} is not in its TransformerConfig. {suggest(name, known):.200}"
            )
    if options.get("fp8") and not has_transformer_engine(device):
        raise UserError(
            "policy.backend_args.megatron.fp8 needs a GPU and transformer-engine. Install it, or remove fp8."
        )
    defaults = {
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "moe_token_dispatcher_type": "alltoall",
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
        **(prepare_experts(device, has_transformer_engine(device)) if experts else {}),
        **(recompute if policy.activation_checkpointing else {}),
    }
    return defaults | options | layout


def transformer_config(
    model: Any, shapes: dict[str, torch.Size], settings: dict[str, Any], device: torch.device
) -> Any:
    first = "model.layers.0"
    experts = getattr(model, "num_experts", None) or getattr(model, "num_local_experts", None)
    unsupported = {
        "biases in its output or MLP matrices": any(
            name.endswith(("o_proj.bias", "down_proj.bias")) for name in shapes
        ),
        "dense layers among its experts": experts and any(name.endswith("mlp.down_proj.weight") for name in shapes),
        "positions that depend on the length": model.rope_parameters.get("rope_type") in ("dynamic", "longrope"),
        f"the activation {model.hidden_act}": model.hidden_act != "silu",
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise UserError(f"policy=megatron cannot load this model, which has {found[0]}. Use policy=fsdp.")
    description = {
        "num_layers": model.num_hidden_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_key_value_heads,
        "kv_channels": shapes[f"{first}.self_attn.q_proj.weight"][0] // model.num_attention_heads,
        "ffn_hidden_size": model.intermediate_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": f"{first}.self_attn.q_proj.bias" in shapes,
        "qk_layernorm": f"{first}.self_attn.q_norm.weight" in shapes,
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
    }
    if experts:
        description |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": shapes[f"{first}.mlp.experts.down_proj"][2],
            "moe_router_topk": model.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(model, "norm_topk_prob", True),
        }
    try:
        return TransformerConfig(**description | settings)
    except (ValueError, AssertionError) as error:
        raise UserError(f"Megatron refuses these settings: {first_line(error)} Check the keys of policy.") from None
