"""This module reads the sizes that decide a model's memory from its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from rlx.config.experts import EXPERT_COUNT_KEYS

# Families that normalise each head of the queries and keys, and those with a norm after each block as well as before.
_QK_NORM = ("qwen3", "gemma3", "gemma4", "olmo2", "olmo3", "olmoe", "exaone4", "apertus")
_FOUR_NORMS = ("gemma2", "gemma3", "gemma4")
# Families whose norms rlx cannot fuse, since they scale by 1 + weight.
_UNFUSED_NORMS = ("gemma", "qwen3_next", "qwen3_5")
# Families whose MLP has two matrices. Nearly all newer ones have a third, the gate.
_UNGATED = (
    *("gpt2", "gptj", "gpt_neo", "gpt_neox", "gpt_bigcode", "opt", "bloom", "falcon", "phi", "starcoder2", "mpt"),
    *("bert", "roberta", "xlm-roberta", "distilbert", "nemotron", "nemotron_h", "apertus"),
)
# A config.json leaves out tie_word_embeddings where it has the family's default.
_TIED_BY_DEFAULT = ("gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "falcon", "gemma", "cohere", "bert", "roberta")
# Families whose checkpoints keep a layer's experts in one tensor. Nearly all others store each expert apart.
_STACKED_EXPERTS = ("gpt_oss", "llama4", "gemma4", "granitemoe", "qwen3_5_moe", "qwen3_vl_moe", "mistral4", "dbrx")
_MAMBA = ("mamba", "mamba2", "falcon_mamba")
_ONE_BLOCK_A_LAYER = (*_MAMBA, "nemotron_h")  # a layer either mixes tokens or is an MLP
_RECURRENT = ("linear_attention", "mamba", "conv", "M")  # kinds of layer, as configs name them
# Keys which say that every n-th layer has full attention, with the kind of the layers in between.
_ATTENTION_INTERVALS = {
    "full_attention_interval": "linear_attention",
    "attn_layer_period": "mamba",
    "sliding_window_pattern": "sliding_attention",
}


@dataclass(frozen=True)
class ModelShape:
    """This is a decoder as a stack of equal layers. For activations, a hybrid's recurrent layers count as attention."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int  # hidden units that one token passes through in a layer, over all the experts that it is sent to
    vocabulary: int
    parameters: int
    attention_layers: int  # those whose cache grows with the sequence
    expert_parameters: int = 0  # the part of `parameters` that is in routed experts
    experts_per_token: int = 0
    experts: int = 0  # in each layer that has any; 0 if that is unknown
    expert_layers: int = 0
    stores_stacks: bool = False  # whether its checkpoints keep a layer's experts in one tensor
    latent_cache: int = 0  # numbers for each token and layer, where attention caches a latent for all heads
    state_bytes: int = 0  # of one sequence, in all the recurrent layers
    context_length: int | None = None
    tied: bool = False
    gated: bool = True
    qk_norm: bool = False
    norms: int = 2  # in each layer, over the hidden state
    fused_norms: bool = True
    scalar_head: bool = False  # whether it gives a number for each token, and so has no matrix over the vocabulary

    @classmethod
    def of(cls, config: Mapping[str, Any], parameters: int | None = None) -> Self | None:
        """Read a config.json, or return None if that names no hidden size, depth or vocabulary.

        `parameters` is the true count, where the weights are at hand. Otherwise the count follows from the sizes.
        """
        text = {**config, **(config.get("text_config") or config.get("llm_config") or {})}
        family = str(text.get("model_type", ""))
        hidden = _size(text, "hidden_size", "n_embd", "d_model", "dim")
        kinds = _layer_kinds(text)
        layers = _size(text, "num_hidden_layers", "n_layer", "n_layers", "num_layers") or len(kinds)
        vocabulary = _size(text, "vocab_size")
        if not (hidden and layers and vocabulary):
            return None
        heads = _size(text, "num_attention_heads", "n_head", "n_heads") or 1
        dense_width = _size(text, "intermediate_size", "n_inner", "ffn_dim", "mlp_hidden_size") or 4 * hidden
        gated = family not in _UNGATED
        per_unit = hidden * (3 if gated else 2)  # parameters for each hidden unit of an MLP

        experts = _size(text, *EXPERT_COUNT_KEYS)
        if text.get("is_moe") is False:
            experts = 0
        active_keys = ("num_experts_per_tok", "experts_per_token", "top_k_experts", "moe_k", "moe_topk")
        active = _size(text, *active_keys) if experts else 0
        expert_width = _size(text, "moe_intermediate_size", "expert_ffn_hidden_size") or dense_width
        shared_width = _size(text, "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size")
        shared_width = shared_width or _size(text, "n_shared_experts") * expert_width
        sparse_layers, dense_layers = _mlp_layers(text, kinds, layers, has_experts=experts > 1)
        dense_units = dense_layers * dense_width + sparse_layers * shared_width

        latent = _size(text, "kv_lora_rank")
        kv_heads = _size(text, "num_key_value_heads", "n_kv_heads", "num_kv_heads") or heads
        shape = cls(
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=1 if text.get("multi_query") and not text.get("new_decoder_architecture") else kv_heads,
            head_dim=_size(text, "v_head_dim", "head_dim") or hidden // heads,
            mlp_width=(dense_units + sparse_layers * active * expert_width) // layers or 2 * hidden,
            vocabulary=vocabulary,
            parameters=0,
            attention_layers=sum(kind in ("full_attention", "attention", "*") for kind in kinds) if kinds else layers,
            expert_parameters=sparse_layers * experts * expert_width * per_unit,
            experts_per_token=active,
            experts=experts,
            expert_layers=sparse_layers,
            stores_stacks=family.startswith(_STACKED_EXPERTS),
            latent_cache=latent and latent + _size(text, "qk_rope_head_dim"),
            context_length=_size(text, "max_position_embeddings", "n_positions", "max_sequence_length") or None,
            tied=bool(text.get("tie_word_embeddings", family.startswith(_TIED_BY_DEFAULT))),
            gated=gated,
            qk_norm=family.startswith(_QK_NORM) or bool(text.get("use_qk_norm")),
            norms=4 if family.startswith(_FOUR_NORMS) else 2,
            fused_norms=not family.startswith(_UNFUSED_NORMS),
            scalar_head=any(
                str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ()
            ),
        )
        recurrent = sum(kind in _RECURRENT for kind in kinds)
        attending = layers - recurrent - (sparse_layers + dense_layers if family in _ONE_BLOCK_A_LAYER else 0)
        counted = shape.embedding_parameters + shape.expert_parameters + dense_units * per_unit
        counted += attending * _attention_parameters(text, shape) + recurrent * _recurrent_parameters(text, hidden)
        counted += sparse_layers * experts * hidden  # the routers
        total = parameters or counted
        shape = replace(shape, state_bytes=4 * recurrent * _state_numbers(text))
        return replace(shape, parameters=total, expert_parameters=min(shape.expert_parameters, total))

    @classmethod
    def typical(cls, parameters: float, active: float | None = None) -> Self:
        """Return a model of today's usual proportions with so many parameters, of which `active` work on each token."""
        active = min(active or parameters, parameters)
        # About 12 x hidden^2 parameters in a layer, and a layer for each 100 of the hidden size.
        hidden = max(round((active * 100 / 12) ** (1 / 3) / 128), 1) * 128
        layers, heads = max(hidden // 110, 1), hidden // 128
        return cls(
            layers=layers,
            hidden=hidden,
            heads=heads,
            kv_heads=min(max(heads // 4, 1), 8),
            head_dim=128,
            mlp_width=3 * hidden,
            vocabulary=min(128_000, int(active / 4 / hidden)),
            parameters=int(parameters),
            attention_layers=layers,
            expert_parameters=int(parameters - active),
        )

    def with_scalar_head(self) -> Self:
        """Returns the shape of this model as a critic or a reward model."""
        head = self.embedding_parameters - self.vocabulary * self.hidden
        return replace(self, parameters=self.parameters - head, tied=False, scalar_head=True)

    @property
    def embedding_parameters(self) -> int:
        """Count the parameters of the embedding and the output head together."""
        return self.vocabulary * self.hidden * (1 if self.tied or self.scalar_head else 2)

    @property
    def layer_parameters(self) -> int:
        return max(self.parameters - self.embedding_parameters, 0) // self.layers

    @property
    def layer_experts(self) -> int:
        """Count the parameters of all routed experts in one layer that has any."""
        return self.expert_parameters // (self.expert_layers or self.layers)

    @property
    def largest_tensor(self) -> int:
        """Count the parameters of the embedding, or of a layer's stack of all its experts' first matrices."""
        return max(
            self.vocabulary * self.hidden, self.layer_experts * 2 // 3 if self.gated else self.layer_experts // 2
        )

    @property
    def largest_stored_tensor(self) -> int:
        """Count the parameters of the largest tensor in a checkpoint, which is what an external engine is sent."""
        return self.largest_tensor if self.stores_stacks else self.vocabulary * self.hidden

    def cache_bytes_per_token(self, dtype_bytes: int, tensor_parallel: int = 1) -> int:
        """Count the keys and values on each device of an engine. Layers with a sliding window are left out."""
        numbers = self.latent_cache or 2 * max(self.kv_heads // tensor_parallel, 1) * self.head_dim
        return self.attention_layers * numbers * dtype_bytes


def _size(config: Mapping[str, Any], *names: str) -> int:
    """Return the value under the first of these names that has one, or 0. Of a list, return the largest."""
    for name in names:
        value = config.get(name)
        if isinstance(value, list) and value and all(isinstance(entry, int) for entry in value):
            value = max(value)
        if isinstance(value, int) and value > 0:
            return value
    return 0


def _layer_kinds(config: Mapping[str, Any]) -> list[str]:
    """Return what each layer is, or nothing if the config does not say and so all have full attention."""
    for name in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if config.get(name):
            return list(config[name])
    layers = _size(config, "num_hidden_layers")
    if config.get("model_type") in _MAMBA:
        return ["mamba"] * layers
    for name, between in _ATTENTION_INTERVALS.items():
        if interval := _size(config, name):
            return [between if (index + 1) % interval else "attention" for index in range(layers)]
    return []


def _mlp_layers(config: Mapping[str, Any], kinds: list[str], layers: int, has_experts: bool) -> tuple[int, int]:
    """Return how many layers have experts, and how many have a dense MLP."""
    if config.get("model_type") in _ONE_BLOCK_A_LAYER:
        return sum(kind in ("E", "moe") for kind in kinds), sum(kind in ("-", "mlp") for kind in kinds)
    if not has_experts:
        return 0, layers
    candidates = layers - _size(config, "first_k_dense_replace") - len(config.get("mlp_only_layers") or ())
    step = _size(config, "decoder_sparse_step", "expert_layer_period", "interleave_moe_layer_step") or 1
    sparse = max(candidates, 0) // step
    return sparse, layers - sparse


def _attention_parameters(config: Mapping[str, Any], shape: ModelShape) -> int:
    """Count the attention parameters of one layer."""
    hidden, values = shape.hidden, shape.heads * shape.head_dim
    if not shape.latent_cache:
        return 2 * hidden * (values + shape.kv_heads * shape.head_dim)
    keys = shape.heads * _size(config, "qk_nope_head_dim")
    queries, query_rank = keys + shape.heads * _size(config, "qk_rope_head_dim"), _size(config, "q_lora_rank")
    to_queries = query_rank * (hidden + queries) if query_rank else hidden * queries
    return to_queries + hidden * shape.latent_cache + _size(config, "kv_lora_rank") * (keys + values) + values * hidden


def _recurrent_parameters(config: Mapping[str, Any], hidden: int) -> int:
    """Count the parameters of one Mamba, linear-attention or convolution layer, by its two projections."""
    if values := _size(config, "linear_num_value_heads") * _size(config, "linear_value_head_dim"):
        return hidden * (3 * values + 2 * _size(config, "linear_num_key_heads") * _size(config, "linear_key_head_dim"))
    inner = _size(config, "mamba_num_heads") * _size(config, "mamba_head_dim")
    inner = inner or _size(config, "mamba_expand", "expand") * hidden
    return 3 * hidden * inner if inner else 4 * hidden * hidden


def _state_numbers(config: Mapping[str, Any]) -> int:
    """Count the state of one gated delta or Mamba-2 layer for one sequence. That of a convolution is negligible."""
    if values := _size(config, "linear_num_value_heads") * _size(config, "linear_value_head_dim"):
        return values * _size(config, "linear_key_head_dim")
    channels = _size(config, "mamba_num_heads", "mamba_n_heads") * _size(config, "mamba_head_dim", "mamba_d_head")
    return channels * _size(config, "ssm_state_size", "mamba_d_state")
