"""The modules that each layer of a pipeline stage is built from."""

from typing import Any

from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from rlx.policy.megatron.gated_delta import GatedDeltaLayer
from rlx.policy.megatron.latent_attention import LatentAttention
from rlx.policy.megatron.layers import Attention, Norm, ParallelLinears


def stage_spec(config: Any, blank: Any, transformer_engine: bool) -> Any:
    """Describes this rank's layers of the model of which `blank` is transformers' module."""
    first = get_transformer_layer_offset(config)
    layers = blank.model.layers[first : first + get_num_layers_to_build(config)]
    specs = [_layer_spec(config, layer, transformer_engine) for layer in layers]
    if not transformer_engine:
        return TransformerBlockSubmodules(specs, Norm)
    from megatron.core.extensions.transformer_engine import TENorm

    return TransformerBlockSubmodules(specs, TENorm)


def _layer_spec(config: Any, blank: Any, transformer_engine: bool) -> Any:
    mixer = _replacement_mixer(blank)
    options = {
        "num_experts": config.num_moe_experts if hasattr(blank.mlp, "experts") else None,
        "moe_grouped_gemm": config.moe_grouped_gemm,
        "qk_layernorm": config.qk_layernorm,
        "multi_latent_attention": mixer is not None,  # that spec never fuses the norm into the matrix after it
    }
    if transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**options, normalization="RMSNorm")
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = Norm
    attention = spec.submodules.self_attention.submodules
    if mixer:
        module, original = mixer
        linears = ParallelLinears(attention.linear_q_proj, attention.linear_proj)
        spec.submodules.self_attention = ModuleSpec(module, params={"blank": original, "linears": linears})
    else:
        attention.core_attention = Attention
        if config.qk_layernorm and not transformer_engine:
            attention.q_layernorm = attention.k_layernorm = Norm
    return spec


def _replacement_mixer(blank: Any) -> tuple[type, Any] | None:
    """Returns the class that takes the place of Megatron's attention in this layer, and transformers' module for it."""
    if hasattr(blank, "linear_attn"):
        return GatedDeltaLayer, blank.linear_attn
    if hasattr(blank.self_attn, "kv_b_proj"):
        return LatentAttention, blank.self_attn
    return None
