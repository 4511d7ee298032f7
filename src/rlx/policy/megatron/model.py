"""A rank's part of a model of the families that rlx maps itself."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor

from rlx.config.policies import ModelKind, PolicyConfig
from rlx.config.sections import ModelConfig
from rlx.models.attention import LayerOptions
from rlx.models.device import compute_dtype
from rlx.models.head import Head, ScoreRequest, TokenScores
from rlx.models.recurrent.forest import ForkedRecurrence
from rlx.models.recurrent.operations import Recurrence
from rlx.models.routers import router_biases
from rlx.models.scalar_lm import scalar_scores
from rlx.policy.context_parallel import ContextParallel
from rlx.policy.megatron.gated_delta import GatedDeltaLayer
from rlx.policy.megatron.layers import ForestParams
from rlx.policy.megatron.mapping import Block, MappedParameter, ParameterMapper
from rlx.policy.megatron.routing import StageRouting
from rlx.policy.megatron.settings import has_transformer_engine, run_settings, transformer_config
from rlx.policy.megatron.source import mapped_weight_map, read_block
from rlx.policy.megatron.specs import stage_spec
from rlx.policy.scoring import FILLER, PackedMicroBatch
from rlx.records import Batch

# What a stage hands on, the way from that to scores if it is the last, and how many tokens it ran over.
Output = tuple[Tensor, Callable[[Tensor], TokenScores], int]


class MappedModel:
    """This is a rank's pipeline stage of a Megatron GPTModel, with its parameters mapped to transformers' names."""

    def __init__(self, policy: PolicyConfig, model: ModelConfig, kind: ModelKind, device: torch.device) -> None:
        self._policy, self._kind, self.device = policy, kind, device
        self.dtype = compute_dtype(model, device)
        self.shares_prefixes = policy.share_prefixes
        self.weight_map = mapped_weight_map(model, kind)
        self.weight_map.check_ties()
        self.weight_map.name_leftovers()
        self.blank = self.weight_map.blank
        config = self.blank.config
        self.shapes = {name: parameter.shape for name, parameter in self.blank.named_parameters()}
        experts = any("experts" in name for name in self.shapes)
        settings = run_settings(policy, model, device, config, experts)
        self.config = transformer_config(self.blank, settings, device)
        self.module = self._build(config).to(device)
        experts_per_rank = (self.config.num_moe_experts or 0) // policy.expert_parallel
        mapper = ParameterMapper(
            config,
            self.shapes,
            tensor_rank=parallel_state.get_tensor_model_parallel_rank(),
            tensor_ranks=policy.tensor_parallel,
            first_layer=self.module.decoder.layers[0].layer_number - 1,
            first_expert=parallel_state.get_expert_model_parallel_rank() * experts_per_rank,
        )
        self.mapped = {parameter: mapper(name) for name, parameter in self.module.named_parameters()}
        for parameter, mapped in self.mapped.items():
            parameter.tensor_model_parallel = mapped.is_split  # the norm relies on it, and only a random start sets it
        self.routing = StageRouting(policy, self.module, self.blank, device)
        self._bias_shapes = {name: bias.shape for name, bias in router_biases(self.blank).items()}  # of all stages
        self.shapes |= self._bias_shapes
        for name, bias in self.routing.biases.items():
            self.mapped[bias] = MappedParameter([Block(name, (0,), tuple(bias.shape))], is_split=False)
        for tensor in self.mapped:
            tensor.data.copy_(self.stored(tensor))
        self._mixer = next((part for part in self.module.modules() if isinstance(part, GatedDeltaLayer)), None)
        if self._mixer:
            self._mixer.check_kernels()
        self._prepare_attention(config)

    def _prepare_attention(self, config: Any) -> None:
        device = self.device
        # transformers computes the frequencies, so that every kind of RoPE scaling is its own.
        rotary = type(self.blank.model.rotary_emb)(config)
        self._frequencies = rotary.inv_freq.to(device)
        attention = next(layer.self_attn for layer in self.blank.model.layers if hasattr(layer, "self_attn"))
        scale, self._query_scales = attention.scaling, None
        rotated = 2 * len(self._frequencies)  # the first so many numbers of a head
        if rotated == self.config.kv_channels:
            scale *= rotary.attention_scaling**2
        elif rotary.attention_scaling != 1:
            self._query_scales = torch.ones(self.config.kv_channels, device=device)
            self._query_scales[:rotated] = rotary.attention_scaling**2
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        self._options = [
            LayerOptions(scale, getattr(config, "sliding_window", None) if "sliding" in kind else None)
            for kind in kinds
        ]

    def stored(self, parameter: Tensor) -> Tensor:
        """Reads a parameter's values from the model's files."""
        mapped = self.mapped[parameter]
        return mapped.join([read_block(self.weight_map, block) for block in mapped.blocks], parameter)

    def forward(self, batch: Batch) -> Output:
        policy, module = self._policy, self.module
        context = ContextParallel(parallel_state.get_context_parallel_group()) if policy.context_parallel > 1 else None
        multiple = policy.context_parallel * policy.tensor_parallel * (16 if self.config.fp8 else 1)
        packed = PackedMicroBatch(batch, self.shares_prefixes, multiple, context, self.device)
        angles = torch.outer(packed.positions.float(), self._frequencies).repeat(1, 2)
        recurrence: Recurrence | None = None
        if self._mixer:
            recurrence = ForkedRecurrence(packed.forest.padded(multiple).parents(), self.device)
            recurrence = context.around_recurrence(recurrence) if context else recurrence
        self.routing.begin_pass(None if batch.samples[0] is FILLER else packed)
        hidden = module.decoder(
            hidden_states=self._embed(packed.token_ids) if module.pre_process else None,
            attention_mask=None,
            rotary_pos_emb=angles[:, None, None],
            packed_seq_params=ForestParams(
                attend=packed.attend, options=self._options, recurrence=recurrence, query_scales=self._query_scales
            ),
        )
        self.routing.end_pass(hidden)

        def scores(hidden: Tensor) -> TokenScores:
            if self.config.sequence_parallel:  # with either head, every rank gets the whole gradient of `hidden`
                hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
            return packed.scores(hidden[:, 0], self._score)

        return hidden, scores, packed.tokens

    def blanks(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return transformers' tensors of all stages, on the meta device.

        The routers' biases stay in float32, since rounding them would change which experts are chosen.
        """
        return {
            name: torch.empty(shape, dtype=torch.float32 if name in self._bias_shapes else dtype, device="meta")
            for name, shape in self.shapes.items()
        }

    def _score(self, hidden: Tensor, request: ScoreRequest) -> TokenScores:
        """Applies the head. Tensor parallelism splits a vocabulary, and leaves each rank a copy of a scalar head."""
        module = self.module
        if self._kind == "scalar":
            return scalar_scores(module.score, hidden)
        is_tied = module.share_embeddings_and_output_weights and module.pre_process
        weight = module.embedding.word_embeddings.weight if is_tied else module.output_layer.weight
        layer: Any = SimpleNamespace(weight=weight, bias=None)
        group = parallel_state.get_tensor_model_parallel_group() if self._policy.tensor_parallel > 1 else None
        return Head(layer, group=group).score(hidden, request)

    def _embed(self, token_ids: Tensor) -> Tensor:
        """As in transformers, looking the pad token up gives it no gradient."""
        hidden = self.module.embedding(token_ids[None], None)
        if (pad := self.blank.get_input_embeddings().padding_idx) is None:
            return hidden
        if self.config.sequence_parallel:
            token_ids = token_ids.chunk(self._policy.tensor_parallel)[parallel_state.get_tensor_model_parallel_rank()]
        return torch.where((token_ids == pad)[:, None, None], hidden.detach(), hidden)

    def _build(self, model: Any) -> Any:
        module = GPTModel(
            self.config,
            stage_spec(self.config, self.blank, has_transformer_engine(self.device)),
            model.vocab_size,
            model.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=self._kind == "causal" and "lm_head.weight" not in self.shapes,
            position_embedding_type="none",
        )
        if self._kind == "scalar" and module.post_process:
            del module.output_layer
            module.score = torch.nn.Linear(model.hidden_size, 1, bias=False, dtype=self.dtype)
        return module
