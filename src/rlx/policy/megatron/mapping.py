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
    # TransformerEngine fuses a norm into the matrix after it.
    "self_attention.linear_qkv.layer_norm_weight": (_REPLICATED, ("input_layernorm.weight",)),
    "mlp.linear_fc1.layer_norm_weight": (_REPLICATED, ("post_attention_layernorm.weight",)),
}
# How each family's checkpoints name the block of experts, and an expert's gate, up and down matrices.
_STORED_EXPERTS = {
    "qwen3_moe": ("mlp", "gate_proj", "up_proj", "down_proj"),
    "mixtral": ("block_sparse_moe", "w1", "w3", "w2"),
}
_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.)?linear_fc([12])\.weight(\d*)")


@dataclass(frozen=True)
class Block:
    """A `Block` is a rectangular part of one of transformers' tensors."""

    name: str  # of the whole tensor, in transformers' model
    offset: tuple[int, ...]
    size: tuple[int, ...]
    stored: tuple[str, tuple[int, ...]] | None = None  # its tensor and offset in a checkpoint, where those differ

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
        axis, names = _TABLE[name]
        if names == ("lm_head.weight",) and names[0] not in self.shapes:  # the last stage's copy of a tied embedding
            names = ("model.embed_tokens.weight",)
        blocks = [Block(prefix + part, *self._cut(self.shapes[prefix + part], axis)) for part in names]
        if name == "mlp.router.weight":
            stored = f"{prefix}{_STORED_EXPERTS[self.config.model_type][0]}.gate.weight"
            blocks = [Block(blocks[0].name, blocks[0].offset, blocks[0].size, (stored, blocks[0].offset))]
        is_qkv = len(names) == 3
        groups = self.config.num_key_value_heads // self.tensor_ranks if is_qkv else 1
        return MappedParameter(blocks, groups, is_split=axis is not _REPLICATED)

    def _expert(self, prefix: str, expert: int, *, down: bool) -> MappedParameter:
        """transformers has two tensors for all: [experts, gate and up, hidden] and [experts, hidden, units]."""
        block, *matrices = _STORED_EXPERTS[self.config.model_type]
        _, hidden, units = self.shapes[f"{prefix}mlp.experts.down_proj"]
        name = f"{prefix}mlp.experts.{'down_proj' if down else 'gate_up_proj'}"
        offset, size = self._cut((hidden, units), _COLUMNS) if down else self._cut((units, hidden), _ROWS)
        return MappedParameter(
            [
                Block(
                    name,
                    (expert, half * units + offset[0], offset[1]),
                    (1, *size),
                    (f"{prefix}{block}.experts.{expert}.{matrix}.weight", offset),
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
