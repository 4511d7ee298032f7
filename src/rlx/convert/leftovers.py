"""Every key that no translation has read is given a reason, so that none that changes training goes unnoticed."""

import re

from rlx.convert.recipe import Recipe
from rlx.convert.source import Source

_NEUTRAL = "these affect only speed, memory, logging or plumbing, or NeMo-RL does not read them either."
_QUANTISATION = "rlx has no such control over quantisation."
_UNKNOWN = "rlx has no such setting."

# Patterns for the ends of keys. The first that fits decides.
_REASONS = {
    r"(invalid_tool_call|malformed_thinking)_advantage|reward_penalties\..*": "write such penalties under `rewards`.",
    r"reward_weights": "weigh each component by name, in rewards.NAME.weight.",
    r"positive_example_nll_weight": "rlx adds no SFT term to a policy loss.",
    r"stop_token_ids": "an answer ends at each of the model's end-of-sequence ids, and at generation.stop.",
    r"bad_words": "rlx samples from the model's whole distribution.",
    r"mtp_(num_layers|loss_scaling_factor)|draft\..*": "rlx trains no draft model or multi-token heads.",
    r"num_layers_in_(first|last)_pipeline_stage": "only policy=megatron has a pipeline.",
    r"dropout|exclude_modules": "rlx's LoRA has no dropout or exclusions. List what to adapt in model.lora.targets.",
    r"exp_avg(_sq)?_dtype|store_param_remainders": "the optimizer's state is float32.",
    r"fp8_param|is_mx|quantization_ignored\w+|num_.*_in_bf16|first_last_layers_bf16|quant_cfg": _QUANTISATION,
    r"real_quant(_ignore)?": _QUANTISATION,
    r"use_multiple_dataloader|data\.prompt\..*": "see data.sources and data.prompt_template in docs/data.md.",
    r"swanlab_enabled": "rlx logs to W&B, TensorBoard and MLflow.",
    r"env_vars\..*": "export variables where you start rlx.",
    r"non_colocated_teachers\.enabled": "teachers share the training ranks, and their layout.",
}
_NEUTRAL_BLOCKS = (
    r"logger|data_plane|async_rl|cluster|checkpointing|_\w+|sif_dir|on_policy_distillation|grpo\.async_grpo",
    r"policy\.(sequence_packing|dynamic_batching|optimizer\.kwargs\.(foreach|fused|master_weights))",
    r"policy\.generation\.(refit_\w+|port_range_\w+|use_async_rollouts|(vllm|sglang|trtllm)_cfg)",
    r"policy\.megatron_cfg\.(checkpoint|distributed_data_parallel_config)",
    r"policy\.dtensor_cfg\.(automodel_kwargs|moe_parallelizer)",
)
_NEUTRAL_NAMES = (
    r"\w*(batch_size|chunk_size|num_workers|fusion|_fused_\w+|offload\w*|cuda_graph\w+|memory\w*|clear_cache\w+)",
    r"make_sequence_length_divisible_by|refit_buffer_size_gb|max_rollout_turns|val_start_at",
    r"_v2|_override_|converter_type|pipeline_dtype|params_dtype|bf16|sgd_momentum|use_(distributed|precision_aware)_optimizer",
    r"moe_(grouped_gemm|enable_deepep|hybridep\w+|per_layer_logging|shared_expert_overlap|router_enable_expert_bias)",
    r"moe_token_dispatcher_type|moe_flex_dispatcher_backend|recompute_\w+|(expert|pipeline)_\w*parallel_size",
    r"attention_backend|defer_fp32_logits|track_moe_metrics|train_iters|override_opt_param_scheduler|cp_normalize",
    r"calculate_per_token_loss|do_not_average_loss|mtp_(detach_heads|use_repeated_layer)|disable_modelopt_layer_spec",
    r"dropout_position|lora_B_init\w*|match_all_linear|use_triton|quant_(calib\w+|sequence_length)|use_fastokens|freeze_vision_\w+",
    r"should_\w+|skip_reference_policy_logprobs_calculation|calculate_advantages_on_gpu|debug_payload_metrics",
    r"use_best_at_k|best_at_k_\w+|(use_)?combined_training\w*|dynamic_sampling_oversample_ratio|zero_variance_prompt_filtering",
    r"num_val_generations_per_prompt|invalid_tool_call_strategy|grpo\.penalize_\w+|activation_checkpointing_enabled",
    r"policy\.(lr|min_lr|weight_decay|tensor_model_parallel_size)|num_prompts_per_dataloader|custom_dataloader",
)
_OFF: tuple[object, ...] = (None, False, "", "None", "none", "constant", [])


def account_for(source: Source, recipe: Recipe, list_all: bool) -> None:
    for key, value in source.unread():
        off = (None,) if key.endswith("_advantage") and not isinstance(value, bool) else _OFF
        if value not in off and ((reason := _reason(key)) != _NEUTRAL or list_all):
            recipe.leave(key, value, reason)


def _reason(key: str) -> str:
    def ends_with(pattern: str) -> bool:
        return bool(re.search(rf"(^|\.)({pattern})$", key))

    in_block = any(re.match(rf"({pattern})(\.|$)", key) for pattern in _NEUTRAL_BLOCKS)
    otherwise = _NEUTRAL if in_block or any(map(ends_with, _NEUTRAL_NAMES)) else _UNKNOWN
    return next((reason for pattern, reason in _REASONS.items() if ends_with(pattern)), otherwise)
