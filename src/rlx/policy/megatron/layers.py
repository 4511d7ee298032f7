"""What rlx puts into Megatron's layers: its attention, and a norm that takes sequence parallelism."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from rlx.models.attention import Attend, LayerOptions


@dataclass
class TreeAttentionParams(PackedSeqParams):  # type: ignore[misc]
    """This argument carries a micro-batch's attention to every layer. No other survives recomputation unchanged."""

    attend: Attend | None = None
    options: list[LayerOptions] | None = None  # by layer


class Attention(nn.Module):
    """This module is a layer's core attention, which it leaves to the micro-batch's `Attend`."""

    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: TreeAttentionParams, **__: Any
    ) -> Tensor:
        """Takes [tokens, 1, heads, dim] and returns [tokens, 1, heads * dim]."""
        tree = packed_seq_params
        query, key, value = (tensor[:, 0].transpose(0, 1) for tensor in (query, key, value))
        assert tree.attend and tree.options
        output = tree.attend(query.unflatten(0, (len(key), -1)), key, value, tree.options[self._layer])
        return output.flatten(0, 1).transpose(0, 1).flatten(1)[:, None]


class Norm(nn.RMSNorm):
    """This is an RMS norm that rounds as transformers' does, and that takes sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        normalized = nn.functional.rms_norm(x.to(torch.float32), self.normalized_shape, None, self.eps)
        return self.weight * normalized.to(x.dtype)
