"""What rlx puts into Megatron's layers: the forest, its attention, and a norm that takes sequence parallelism."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor, nn

from rlx.models.attention import Attend, LayerOptions
from rlx.models.recurrent.operations import Recurrence


@dataclass
class ForestParams(PackedSeqParams):  # type: ignore[misc]
    """This argument carries a micro-batch's forest to every layer. No other survives recomputation unchanged."""

    attend: Attend | None = None
    options: list[LayerOptions] | None = None  # by layer
    recurrence: Recurrence | None = None
    query_scales: Tensor | None = None  # [dim], where RoPE scales only the part of a head that it rotates


@dataclass(frozen=True)
class ParallelLinears:
    """These are the classes of the matrices that tensor parallelism splits, Megatron's or TransformerEngine's."""

    column: Any
    row: Any

    def by_outputs(self, config: Any, inputs: int, outputs: int) -> Any:
        return self.column(inputs, outputs, gather_output=False, **self._options(config))

    def by_inputs(self, config: Any, inputs: int, outputs: int) -> Any:
        return self.row(inputs, outputs, input_is_parallel=True, **self._options(config))

    @staticmethod
    def _options(config: Any) -> dict[str, Any]:
        plain = {"bias": False, "skip_bias_add": False, "is_expert": False}
        return {"config": config, "init_method": config.init_method, **plain}


class Attention(nn.Module):
    """This module is a layer's core attention, which it leaves to the micro-batch's `Attend`."""

    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._layer = layer_number - 1

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: ForestParams, **__: Any
    ) -> Tensor:
        """Takes [tokens, 1, heads, dim] and returns [tokens, 1, heads * dim]."""
        tree = packed_seq_params
        query, key, value = (tensor[:, 0].transpose(0, 1) for tensor in (query, key, value))
        assert tree.attend and tree.options
        if tree.query_scales is not None:
            query = (query * tree.query_scales).to(key.dtype)
        output = tree.attend(query.unflatten(0, (len(key), -1)), key, value, tree.options[self._layer])
        return output.flatten(0, 1).transpose(0, 1).flatten(1)[:, None]


class Norm(nn.RMSNorm):
    """This is an RMS norm that rounds as transformers' does, and that takes sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self._is_zero_centered = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        normalized = nn.functional.rms_norm(x.to(torch.float32), self.normalized_shape, None, self.eps)
        if self._is_zero_centered:
            return (normalized * (1 + self.weight.float())).to(x.dtype)
        return self.weight * normalized.to(x.dtype)
