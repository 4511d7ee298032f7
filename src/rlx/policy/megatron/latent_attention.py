"""DeepSeek's multi-head latent attention. Megatron's own counts positions itself, and so cannot run over a forest."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from rlx.policy.megatron.layers import Attention, ForestParams, Norm, ParallelLinears


class LatentAttention(nn.Module):
    """This is a layer's latent attention, with the weights' names of `blank`, which is transformers' module for it.

    Tensor parallelism splits the heads. Each rank has a copy of the narrow matrices that make the latents.
    """

    def __init__(self, config: Any, layer_number: int, blank: Any, linears: ParallelLinears, **_: Any) -> None:
        super().__init__()
        self._sizes, self._sequence_parallel = blank.config, config.sequence_parallel
        self._has_query_latent = blank.q_lora_rank is not None
        if self._has_query_latent:
            self.q_a_proj = _replicated(config, blank.q_a_proj)
            self.q_a_layernorm = Norm(config, blank.q_lora_rank, blank.q_a_layernorm.variance_epsilon)
            self.q_b_proj = linears.by_outputs(config, blank.q_lora_rank, blank.q_b_proj.out_features)
        else:
            self.q_proj = linears.by_outputs(config, config.hidden_size, blank.q_proj.out_features)
        self.kv_a_proj_with_mqa = _replicated(config, blank.kv_a_proj_with_mqa)
        self.kv_a_layernorm = Norm(config, blank.kv_lora_rank, blank.kv_a_layernorm.variance_epsilon)
        self.kv_b_proj = linears.by_outputs(config, blank.kv_lora_rank, blank.kv_b_proj.out_features)
        self.core_attention = Attention(layer_number)
        self.linear_proj = linears.by_inputs(config, blank.o_proj.in_features, config.hidden_size)

    def forward(
        self, hidden: Tensor, *, rotary_pos_emb: Tensor, packed_seq_params: ForestParams, **_: Any
    ) -> tuple[Tensor, None]:
        """Takes and returns [tokens, 1, hidden], as Megatron's attention does, and with it no bias."""
        sizes = self._sizes
        plain, rotary = sizes.qk_nope_head_dim, sizes.qk_rope_head_dim
        if self._has_query_latent:
            query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))[0]
        else:
            query = self.q_proj(hidden)[0]
        query_plain, query_rotary = query.unflatten(-1, (-1, plain + rotary)).split([plain, rotary], -1)

        latent, key_rotary = self.kv_a_proj_with_mqa(hidden).split([sizes.kv_lora_rank, rotary], -1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent))[0].unflatten(-1, (-1, plain + sizes.v_head_dim))
        key_plain, value = expanded.split([plain, sizes.v_head_dim], -1)
        # The heads of all ranks share the rotary part of the key, so its gradient is a sum over the ranks.
        if self._sequence_parallel:
            key_rotary = tensor_parallel.gather_from_sequence_parallel_region(key_rotary)
        else:
            key_rotary = tensor_parallel.copy_to_tensor_model_parallel_region(key_rotary)
        key_rotary = self._rotated(key_rotary[:, :, None], rotary_pos_emb).expand_as(query_rotary)

        query = torch.cat([self._rotated(query_rotary, rotary_pos_emb), query_plain], -1)
        key = torch.cat([key_rotary, key_plain], -1)
        return self.linear_proj(self.core_attention(query, key, value, packed_seq_params=packed_seq_params))[0], None

    def _rotated(self, heads: Tensor, angles: Tensor) -> Tensor:
        first, second = (heads[..., 0::2], heads[..., 1::2]) if self._sizes.rope_interleave else heads.chunk(2, -1)
        angles = angles[..., : first.shape[-1]]
        cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _replicated(config: Any, blank: nn.Linear) -> nn.Linear:
    linear: Any = nn.utils.skip_init(
        nn.Linear, blank.in_features, blank.out_features, bias=False, dtype=config.params_dtype
    )
    linear.weight.sequence_parallel = config.sequence_parallel
    return linear
