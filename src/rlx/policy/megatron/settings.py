"""From rlx's keys and a transformers config to Megatron's own config."""

from dataclasses import fields
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig

from rlx.config.policies import PolicyConfig, is_installed
from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line, suggest
from rlx.models.device import compute_dtype
from rlx.policy.megatron.experts import prepare_experts


def has_transformer_engine(device: torch.device) -> bool:
    return device.type == "cuda" and is_installed("transformer_engine")


def run_settings(
    policy: PolicyConfig, model: ModelConfig, device: torch.device, described: Any, experts: bool
) -> dict[str, Any]:
    """Returns the settings of Megatron's config that do not describe the model. `described` is its text config."""
    dtype = compute_dtype(model, device)
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    layout: dict[str, Any] = {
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
    stages = policy.stage_sizes(described.num_hidden_layers)
    assert stages  # `layout_errors` has refused any other
    if len(set(stages)) > 1:
        contents = [["decoder"] * size for size in stages]
        layout["pipeline_model_parallel_layout"] = [
            ["embedding", *contents[0]],
            *contents[1:-1],
            [*contents[-1], "loss"],
        ]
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


def transformer_config(blank: Any, settings: dict[str, Any], device: torch.device) -> Any:
    """Describes the model of which `blank` is transformers' module."""
    model = blank.config
    names = [name for name, _ in blank.named_parameters()]
    is_qwen3_5 = model.model_type.startswith("qwen3_5")
    description = {
        "num_layers": model.num_hidden_layers,
        "hidden_size": model.hidden_size,
        "num_attention_heads": model.num_attention_heads,
        "num_query_groups": model.num_key_value_heads,
        "kv_channels": head_dim(model),
        "ffn_hidden_size": getattr(model, "intermediate_size", None) or model.moe_intermediate_size,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.rms_norm_eps,
        "layernorm_zero_centered_gamma": is_qwen3_5,
        "attention_output_gate": is_qwen3_5,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": any(name.endswith("q_proj.bias") for name in names),
        "qk_layernorm": any(name.endswith("q_norm.weight") for name in names),
        "perform_initialization": False,
        "use_cpu_initialization": device.type == "cpu",
    }
    if sparse := [layer.mlp for layer in blank.model.layers if hasattr(layer.mlp, "experts")]:
        experts, _, units = sparse[0].experts.down_proj.shape
        shared = getattr(sparse[0], "shared_experts", None) or getattr(sparse[0], "shared_expert", None)
        description |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": units,
            "moe_router_topk": model.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(model, "norm_topk_prob", True),
            "moe_shared_expert_intermediate_size": (shared and shared.intermediate_size) or None,
            "moe_shared_expert_gate": hasattr(sparse[0], "shared_expert_gate"),
        }
    try:
        return TransformerConfig(**description | settings)
    except (ValueError, AssertionError) as error:
        raise UserError(f"Megatron refuses these settings: {first_line(error)} Check the keys of policy.") from None


def head_dim(model: Any) -> int:
    """Returns the width of a query's head, from a transformers config."""
    width = getattr(model, "qk_head_dim", None) or getattr(model, "head_dim", None)
    return width or model.hidden_size // model.num_attention_heads
