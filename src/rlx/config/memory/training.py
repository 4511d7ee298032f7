"""This module counts the bytes of one model on one training rank. tests/rehearsal checks them by a traced pass."""

import bisect
from dataclasses import dataclass

from rlx.config.memory.shape import ModelShape
from rlx.config.policies import AutomodelConfig, MegatronConfig, PolicyConfig

_TILE_LOGITS = 2**26  # as in models/head.py, on a GPU
_MOST_TOKENS = 2**24
_TENSORS_IN_TRANSIT = 2.5  # the largest, a copy that is reordered or packed, and its neighbour of half the size
_UNEVEN_LOAD = 1.5  # tokens for the experts of the busiest rank, over the mean: an allowance, since routes decide it


@dataclass(frozen=True)
class RankMemory:
    """This is the memory of one model on one of `ranks` training ranks. Every figure is in bytes."""

    shape: ModelShape
    policy: PolicyConfig
    ranks: int
    dtype_bytes: int = 2  # of the arithmetic
    lora_rank: int = 0
    trained: bool = True  # false for a reference, a teacher or a reward model
    optimizer_values: int = 2  # of state, for each trained weight

    @property
    def weights(self) -> int:
        """Megatron keeps them in the dtype of the arithmetic, and the other backends in float32."""
        if self._is_megatron:
            return self.dtype_bytes * self._held_parameters
        return 4 * (self._held_parameters + self._adapter_parameters // self._shards)

    @property
    def gradients(self) -> int:
        return 4 * self._trained_parameters

    @property
    def optimizer(self) -> int:
        """Count the optimizer's state. Megatron adds float32 weights to AdamW's, and spreads all over every rank."""
        if self._is_megatron and self.trained:
            return (8 if self.dtype_bytes == 4 else 12) * self.shape.parameters // self.ranks
        return 4 * self.optimizer_values * self._trained_parameters

    @property
    def state(self) -> int:
        """Count the weights, gradients and optimizer on the device, during a step."""
        return 0 if self.policy.cpu_offload else self.weights + self.gradients + self.optimizer

    @property
    def resting(self) -> int:
        """Return what stays on the device between steps. Only Megatron keeps the memory of its gradients."""
        return self.state if self._is_megatron or self.policy.cpu_offload else self.weights + self.optimizer

    @property
    def host_state(self) -> int:
        """Return what `policy.cpu_offload` keeps in host memory."""
        return self.weights + self.gradients + self.optimizer if self.policy.cpu_offload else 0

    @property
    def host_checkpoint(self) -> int:
        """Return the copy from which a checkpoint is written in the background. A lone rank writes without one."""
        if self._is_megatron:
            return 12 * self.shape.parameters // self.ranks if self.trained else 0
        return 4 * self._trained_parameters + self.optimizer if self._is_sharded else 0

    @property
    def host_export(self) -> int:
        """Return the whole model in float32, which the first rank gathers to write it."""
        return 4 * self.shape.parameters if self.trained else 0

    @property
    def loading(self) -> int:
        """Return the peak on the device while the model loads, with its own weights.

        FSDP2 first shards it plainly over all ranks, and runs it once in float32. That gathers each layer with all its
        experts, under any parallelism, into a buffer and a copy. Each rank's share is padded to whole experts.
        """
        if not self._is_sharded:
            return self.weights
        shape = self.shape
        padding = self._padding(self.ranks)
        dense = shape.layer_parameters - shape.expert_parameters // shape.layers
        layer = dense + int(shape.layer_experts * (1 + padding))
        shards = 0 if self.policy.cpu_offload else (shape.parameters + padding * shape.expert_parameters) / self.ranks
        return 4 * int(shards + shape.embedding_parameters + max(shape.embedding_parameters, 2 * layer))

    @property
    def syncing(self) -> int:
        """Return the whole tensors that a weight sync holds on the device."""
        is_spread = self._is_sharded or self._is_megatron
        return int(_TENSORS_IN_TRANSIT * self.dtype_bytes * self.shape.largest_tensor) if is_spread else 0

    @property
    def exporting(self) -> int:
        """Return the whole tensors that the export holds on the device. Megatron builds them on the host."""
        return int(_TENSORS_IN_TRANSIT * 4 * self.shape.largest_tensor) if self._is_sharded else 0

    def working(self, tokens: int, recompute: bool) -> int:
        """Return the peak of a micro-batch beyond `state`: its activations, and the weights in transit."""
        shape, policy = self.shape, self.policy
        activations = self._layer_activations(tokens)
        tokens = -(-tokens // policy.context_parallel)
        stream = tokens * shape.hidden * self.dtype_bytes // self._sequence_shards  # a layer's input
        # The head holds a tile of float32 logits, the next one, and their gradient.
        tiles = 0 if shape.scalar_head else 10 * min(tokens * shape.vocabulary // policy.tensor_parallel, _TILE_LOGITS)
        exchanged = self._exchanged(tokens)
        # FSDP2 gathers the embedding and the head into a buffer, and copies them out of that.
        at_the_start = self.dtype_bytes * self._embedding_parameters if self._is_sharded else 0
        if not self.trained:  # autocast keeps its copies of the weights even without gradients
            forward = shape.layers * self._cast_layer + max(activations * 3 // 5 + exchanged, tiles) + stream
            return self._gathered + max(at_the_start, forward)

        layer = activations + self._cast_layer
        # The first stage of a pipeline has its share of the layers, but holds a micro-batch for each stage.
        kept = shape.layers * (stream if recompute else layer)
        head_gradient = (4 if self._autocasts else self.dtype_bytes) * self._head_parameters
        if self.lora_rank or shape.scalar_head:
            head_gradient = 0
        # A backward pass peaks in the head, in the last layer, or at its end.
        in_head = head_gradient + tiles + tokens * shape.hidden * (8 + 4 * self.dtype_bytes)
        in_flight, reduced = activations * 2 // 5 + exchanged, self._reduced(self._layer_parameters)
        in_layer = layer + in_flight + reduced if recompute else max(in_flight, reduced - layer)
        if self._is_sharded or shape.tied:  # otherwise the head's gradient is added up and freed at once
            in_layer += head_gradient
        # A tied matrix gets a gradient from the head and one from the embedding, and their sum is a third.
        at_the_end = max(self._reduced(self._embedding_parameters), 3 * head_gradient if shape.tied else 0)
        return max(self._gathered + max(at_the_start, kept + max(in_head, in_layer)), at_the_end + 2 * stream)

    def most_tokens(self, free: float, recompute: bool) -> int:
        """Return the largest micro-batch whose `working` memory is within `free`, or 0 if there is none."""
        return bisect.bisect_right(range(1, _MOST_TOKENS), free, key=lambda tokens: self.working(tokens, recompute))

    @property
    def _is_megatron(self) -> bool:
        return isinstance(self.policy, MegatronConfig)

    @property
    def _is_sharded(self) -> bool:
        """Return whether FSDP2 wraps the model."""
        return not self._is_megatron and (self.ranks > 1 or self.policy.needs_process_group)

    @property
    def _autocasts(self) -> bool:
        """A lone rank computes from float32 weights under autocast."""
        return self.dtype_bytes < 4 and not self._is_megatron and not self._is_sharded

    @property
    def _shards(self) -> int:
        return self.policy.shard_size * self.policy.tensor_parallel if self.policy.shard_size else self.ranks

    @property
    def _sequence_shards(self) -> int:
        is_split = self.policy.sequence_parallel or (self._is_megatron and self.shape.expert_parameters)
        return self.policy.tensor_parallel if is_split else 1

    @property
    def _held_parameters(self) -> int:
        shape, policy = self.shape, self.policy
        if not self._is_megatron:
            padding = self._padding(self._shards) if policy.expert_parallel == 1 else 0
            return (shape.parameters + int(padding * shape.expert_parameters)) // self._shards
        in_layers = shape.layers * shape.layer_parameters - shape.expert_parameters
        in_layers += shape.expert_parameters // policy.expert_parallel
        ends = self._embedding_parameters if policy.pipeline_parallel == 1 else self._head_parameters
        most_layers = max(policy.stage_sizes(shape.layers) or [shape.layers])
        return in_layers * most_layers // (shape.layers * policy.tensor_parallel) + ends

    @property
    def _adapter_parameters(self) -> int:
        """Count LoRA's parameters, with an adapter on every linear layer."""
        shape = self.shape
        attention = 4 * shape.hidden + 2 * (shape.heads + shape.kv_heads) * shape.head_dim
        mlp = (3 if shape.gated else 2) * (shape.hidden + shape.mlp_width)
        return self.lora_rank * shape.layers * (attention + mlp) if self.trained else 0

    @property
    def _trained_parameters(self) -> int:
        if not self.trained:
            return 0
        return self._adapter_parameters // self._shards if self.lora_rank else self._held_parameters

    @property
    def _layer_parameters(self) -> int:
        """Count those that a rank computes with. Under expert parallelism it never gathers other ranks' experts."""
        experts = self.shape.expert_parameters // self.shape.layers
        here = experts // self.policy.expert_parallel
        if self._is_sharded and self.policy.expert_parallel == 1:
            here += int(self._padding(self._shards) * experts)
        return max(self.shape.layer_parameters - experts + here, 0) // self.policy.tensor_parallel

    @property
    def _embedding_parameters(self) -> int:
        return self.shape.embedding_parameters // self.policy.tensor_parallel

    @property
    def _head_parameters(self) -> int:
        return self.shape.vocabulary * self.shape.hidden // self.policy.tensor_parallel

    @property
    def _cast_layer(self) -> int:
        """Count autocast's copy of a layer's weights, which is kept for the backward pass."""
        return self.dtype_bytes * self._layer_parameters if self._autocasts else 0

    @property
    def _gathered(self) -> int:
        """FSDP2 holds the embedding and the head unsharded throughout a pass, with one layer and the next."""
        return self.dtype_bytes * (self._embedding_parameters + 2 * self._layer_parameters) if self._is_sharded else 0

    def _padding(self, shards: int) -> float:
        """Return the fraction by which the experts grow, since FSDP2 gives each shard the same whole number of them."""
        return (-self.shape.experts % shards) / self.shape.experts if self.shape.experts else 0

    def _exchanged(self, tokens: int) -> int:
        """Count the buffers in which one layer's tokens go to other ranks' experts and back."""
        shape, policy = self.shape, self.policy
        if policy.expert_parallel == 1 or not shape.expert_parameters or self._is_megatron:
            return 0
        if isinstance(policy, AutomodelConfig):  # without DeepEP, it gathers all ranks' tokens and sums in float32
            return policy.expert_parallel * tokens * shape.hidden * (self.dtype_bytes + 8)
        return int((1 + _UNEVEN_LOAD) * tokens * shape.experts_per_token * shape.hidden * self.dtype_bytes)

    def _reduced(self, parameters: int) -> int:
        """Count the unsharded gradients of so many parameters, on their way into the accumulated ones."""
        if self.lora_rank or self._is_megatron:
            return 0
        return (self.dtype_bytes + 4) * parameters if self._is_sharded else 4 * parameters

    def _layer_activations(self, tokens: int) -> int:
        """Return what one layer keeps for the backward pass of a micro-batch."""
        shape, policy, width = self.shape, self.policy, self.dtype_bytes
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        # A fused norm keeps its input. Any other keeps that in float32, and its result before the scale too.
        norm = width if self._is_megatron or (shape.fused_norms and width < 4) else 8
        # For each token: what every rank of a tensor-parallel group holds in full, and what they split.
        replicated = shape.norms * shape.hidden * norm + 2 * shape.hidden * width
        replicated += shape.experts_per_token * 2 * shape.hidden * width  # each expert's input and output
        split = (4 if shape.gated else 2) * shape.mlp_width * width + ((queries + keys) * norm if shape.qk_norm else 0)
        if policy.expert_parallel > 1 and shape.expert_parameters and not self._is_megatron:
            split = int(_UNEVEN_LOAD * split)
            replicated += int((_UNEVEN_LOAD - 1) * shape.experts_per_token * shape.hidden * width)
        if self.lora_rank and self.trained and self._autocasts:  # each adapter keeps a copy of its input
            replicated += (3 * shape.hidden + queries) * width
        per_token = replicated // self._sequence_shards + split // policy.tensor_parallel
        # Attention keeps its queries, keys, values and output, for a number of tokens padded to a power of two.
        attention = (1 << (tokens - 1).bit_length()) * 2 * (queries + keys) * width // policy.tensor_parallel
        return (tokens * per_token + attention) // policy.context_parallel
