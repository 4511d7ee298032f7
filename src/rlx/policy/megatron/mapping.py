"""Which blocks of Hugging Face's tensors make up each of a rank's Megatron parameters, in both directions."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ROWS, _COLUMNS, _REPLICATED = 0, 1, None
# A Megatron name, the axis that tensor parallelism splits, and the transformers names that it joins along its rows.
_TABLE: dict[str, tuple[int | None, tuple[str, ...]]] = {
    "embedding.word_embeddings.weight": (_ROWS, ("model.embed_tokens.weight",)),
    "output_layer.weight": (_ROWS, ("lm_head.weight",)),
    "score.weight": (_REPLICATED, ("score.weight",)),
    "decoder.final_layernorm.weight": (_REPLICATED, ("model.norm.weight",)),
    "input_layernorm.weight": (_REPLICATED, ("input_layernorm.weight",)),
    "self_attention.linear_qkv.weight": (_ROWS, tuple(f"self_attn.{part}_proj.weight" for part in "qkv")),
    "self_attention.linear_qkv.bias": (_ROWS, tuple(f"self_attn.{part}_proj.bias" for part in "qkv")),
    "self_attention.q_layernorm.weight": (_REPLICATED, ("self_attn.q_norm.weight",)),
    "self_attention.k_layernorm.weight": (_REPLICATED, ("self_attn.k_norm.weight",)),
    "self_attention.linear_proj.weight": (_COLUMNS, ("self_attn.o_proj.weight",)),
    "pre_mlp_layernorm.weight": (_REPLICATED, ("post_attention_layernorm.weight",)),
    "mlp.linear_fc1.weight": (_ROWS, ("mlp.gate_proj.weight", "mlp.up_proj.weight")),
    "mlp.linear_fc2.weight": (_COLUMNS, ("mlp.down_proj.weight",)),
    "mlp.router.weight": (_REPLICATED, ("mlp.gate.weight",)),
    "mlp.shared_experts.linear_fc1.weight": (_ROWS, ("{shared}.gate_proj.weight", "{shared}.up_proj.weight")),
    "mlp.shared_experts.linear_fc2.weight": (_COLUMNS, ("{shared}.down_proj.weight",)),
    "mlp.shared_experts.gate_weight": (_REPLICATED, ("mlp.shared_expert_gate.weight",)),
    # Latent attention.
    **{
        f"self_attention.{part}.weight": (_REPLICATED, (f"self_attn.{part}.weight",))
        for part in ("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm")
    },
    **{
        f"self_attention.{part}.weight": (_ROWS, (f"self_attn.{part}.weight",))
        for part in ("q_proj", "q_b_proj", "kv_b_proj")
    },
    # Gated delta layers. Their other two weights are cut by `ParameterMapper._by_key_heads`.
    "self_attention.A_log": (_ROWS, ("linear_attn.A_log",)),
    "self_attention.dt_bias": (_ROWS, ("linear_attn.dt_bias",)),
    "self_attention.norm_weight": (_REPLICATED, ("linear_attn.norm.weight",)),
    "self_attention.out_proj.weight": (_COLUMNS, ("linear_attn.out_proj.weight",)),
    # TransformerEngine fuses a norm into the matrix after it.
    "self_attention.linear_qkv.layer_norm_weight": (_REPLICATED, ("input_layernorm.weight",)),
    "mlp.linear_fc1.layer_norm_weight": (_REPLICATED, ("post_attention_layernorm.weight",)),
}
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?linear_fc([12])\.weight(\d*)")


@dataclass(frozen=True)
class Block:
    """A `Block` is a rectangular part of one of transformers' tensors."""

    name: str  # of the whole tensor, in transformers' model
    offset: tuple[int, ...]
    size: tuple[int, ...]
    # For a checkpoint that keeps each expert apart: how the name of its tensor ends, and the offset in that.
    stored: tuple[str, tuple[int, ...]] | None = None

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.size, strict=True))


@dataclass(frozen=True)
class MappedParameter:
    """This says which blocks a Megatron parameter is made of. Their rows are interleaved in `groups` rounds."""

    blocks: list[Block]
    groups: int = 1
    is_split: bool = True  # by tensor parallelism

    def join(self, parts: Sequence[Tensor], like: Tensor) -> Tensor:
        return torch.cat([part.reshape(self.groups, -1) for part in parts], 1).view(like.shape)

    def split(self, tensor: Tensor) -> list[Tensor]:
        widths = [torch.Size(block.size).numel() // self.groups for block in self.blocks]
        parts = tensor.reshape(self.groups, -1).split(widths, 1)
        return [part.reshape(block.size) for part, block in zip(parts, self.blocks, strict=True)]


@dataclass(frozen=True)
class ParameterMapper:
    """This is a function from the name of one of a rank's Megatron parameters to its `MappedParameter`."""

    config: Any  # of transformers
    shapes: dict[str, torch.Size]  # of its parameters, a tied one once
    tensor_rank: int
    tensor_ranks: int
    first_layer: int
    first_expert: int

    def __call__(self, name: str) -> MappedParameter:
        prefix = ""
        if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
            prefix, name = f"model.layers.{self.first_layer + int(layer[1])}.", layer[2]
        if expert := _EXPERT.fullmatch(name):
            return self._expert(prefix, self.first_expert + int(expert[1] or expert[3]), down=expert[2] == "2")
        if name in ("self_attention.in_proj.weight", "self_attention.conv_weight"):
            return self._by_key_heads(f"{prefix}linear_attn.", convolution=name.endswith("conv_weight"))
        if name == "self_attention.linear_qkv.weight" and self._is_qwen3_5:
            return self._gated_attention(f"{prefix}self_attn.")
        axis, names = _TABLE[name]
        shared = "mlp.shared_expert" if self._is_qwen3_5 else "mlp.shared_experts"
        names = tuple(part.format(shared=shared) for part in names)
        if names == ("lm_head.weight",) and names[0] not in self.shapes:  # the last stage's copy of a tied embedding
            names = ("model.embed_tokens.weight",)
        blocks = [Block(prefix + part, *self._cut(self.shapes[prefix + part], axis)) for part in names]
        is_qkv = len(names) == 3
        groups = self.config.num_key_value_heads // self.tensor_ranks if is_qkv else 1
        return MappedParameter(blocks, groups, is_split=axis is not _REPLICATED)

    @property
    def _is_qwen3_5(self) -> bool:
        return self.config.model_type.startswith("qwen3_5")

    def _gated_attention(self, prefix: str) -> MappedParameter:
        """In transformers each query has its gate after it. Megatron has a group's queries, gates, key and value."""
        config = self.config
        groups = config.num_key_value_heads // self.tensor_ranks
        per_group = config.num_attention_heads // config.num_key_value_heads
        heads: list[tuple[str, int]] = []
        for group in range(self.tensor_rank * groups, (self.tensor_rank + 1) * groups):
            queries = range(group * per_group, (group + 1) * per_group)
            heads += [("q", 2 * query + half) for half in range(2) for query in queries]
            heads += [("k", group), ("v", group)]
        size = (config.head_dim, config.hidden_size)
        return MappedParameter(
            [Block(f"{prefix}{part}_proj.weight", (head * size[0], 0), size) for part, head in heads]
        )

    def _by_key_heads(self, prefix: str, *, convolution: bool) -> MappedParameter:
        """Maps a gated delta layer's convolution or input matrix, whose rows rlx orders by key head."""
        config = self.config
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        heads = config.linear_num_value_heads
        values = heads * config.linear_value_head_dim
        fused = "conv1d" if convolution else "in_proj_qkv"
        parts = [(fused, 0, keys), (fused, keys, keys), (fused, 2 * keys, values)]  # each with its first row and rows
        if not convolution:
            parts += [("in_proj_z", 0, values), ("in_proj_b", 0, heads), ("in_proj_a", 0, heads)]
        blocks = []
        for part, start, rows in parts:
            name = f"{prefix}{part}.weight"
            offset, size = self._cut((rows, *self.shapes[name][1:]), _ROWS)
            blocks.append(Block(name, (start + offset[0], *offset[1:]), size))
        return MappedParameter(blocks, config.linear_num_key_heads // self.tensor_ranks)

    def _expert(self, prefix: str, expert: int, *, down: bool) -> MappedParameter:
        """transformers has two tensors for all: [experts, gate and up, hidden] and [experts, hidden, units]."""
        matrices = ("w1", "w3", "w2") if self.config.model_type == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        _, hidden, units = self.shapes[f"{prefix}mlp.experts.down_proj"]
        name = f"{prefix}mlp.experts.{'down_proj' if down else 'gate_up_proj'}"
        offset, size = self._cut((hidden, units), _COLUMNS) if down else self._cut((units, hidden), _ROWS)
        return MappedParameter(
            [
                Block(
                    name,
                    (expert, half * units + offset[0], offset[1]),
                    (1, *size),
                    (f".experts.{expert}.{matrix}.weight", offset),
                )
                for half, matrix in enumerate(matrices[2:] if down else matrices[:2])
            ]
        )

    def _cut(self, shape: Sequence[int], axis: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
        offset, size = [0] * len(shape), list(shape)
        if axis is not None:
            size[axis] //= self.tensor_ranks
            offset[axis] = self.tensor_rank * size[axis]
        return tuple(offset), tuple(size)
