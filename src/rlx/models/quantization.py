"""The plain values of FP8 and MXFP4 tensors.

transformers dequantises too, but it derives the size of a block from the number of scales, which is wrong for a matrix
that ends in a partial block, and it cannot do it for a rank's slice.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from rlx.errors import UserError

_FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
_FP4_BLOCK = 32
_FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
# What quantised kernels need for activations and the KV cache. It means nothing beside plain weights.
_KERNEL_SCALES = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale")


class LazyTensor(Protocol):
    """A `LazyTensor` is a tensor that is read when it is indexed."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, index: Any, /) -> Tensor: ...


@dataclass(frozen=True)
class Dequantized:
    """This is a `LazyTensor` that gives the float32 values of a quantised one.

    `get_shape` is what transformers asks of a tensor that it has not read yet.
    """

    values: Tensor
    scales: Tensor
    shape: torch.Size
    dtype: torch.dtype  # of the model before it was quantised
    block: tuple[int, int]  # the rows and columns that share a scale
    is_transposed: bool = False

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        if len(self.shape) == 2:
            matrix = self._matrix(self.values, self.scales)
            return matrix if index is ... else matrix[index].clone()
        # One expert at a time, and only those asked for: all of a layer's can take many gigabytes.
        first, *inner = (slice(None),) if index is ... else index
        experts = range(self.shape[0])[first]
        result = torch.empty(torch.empty(self.shape, device="meta")[index].shape, dtype=torch.float32)
        for row, expert in enumerate(experts):
            result[row] = self._matrix(self.values[expert], self.scales[expert])[tuple(inner)]
        return result

    def _matrix(self, values: Tensor, scales: Tensor) -> Tensor:
        if not values.is_floating_point():  # a byte holds two numbers, the first in its low bits
            codes = values.view(torch.uint8).flatten(1)
            values = torch.tensor(_FP4_VALUES, dtype=torch.float32)[torch.stack([codes & 15, codes >> 4], -1).int()]
        values = values.flatten(1).float()
        scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
        rows, columns = values.shape
        values *= scales.repeat_interleave(self.block[0], 0)[:rows].repeat_interleave(self.block[1], 1)[:, :columns]
        return values.T.contiguous() if self.is_transposed else values


def dequantized(
    model: str, tensors: dict[str, Tensor], settings: dict[str, Any], dtype: torch.dtype
) -> dict[str, LazyTensor]:
    """Return the tensors under the names of a plain model, without the scales.

    `settings` is its quantization_config.
    """
    plain: dict[str, LazyTensor] = dict(tensors)
    for name, values in tensors.items():
        is_mxfp4 = values.dtype == torch.uint8 and name.endswith("_blocks")
        if not (is_mxfp4 or values.dtype in (*_FP8_DTYPES, torch.int8)) or values.ndim < 2:
            continue
        scale_name = next((other for other in _scale_names(name) if other in tensors), None)
        if scale_name and not settings:
            raise UserError(
                f"{model} holds the quantised {name}, and its config.json has no quantization_config that says how to "
                "read it. Name the model that it was quantised from."
            )
        if not settings:
            continue
        if not scale_name:
            raise UserError(f"{model} holds the quantised {name} without its scales. Get a complete copy of it.")
        found = (
            _mxfp4(values, tensors[scale_name], dtype)
            if is_mxfp4
            else _fp8(values, tensors[scale_name], dtype, settings.get("weight_block_size"))
        )
        if not found:
            raise UserError(
                f"{model} has scales of shape {list(tensors[scale_name].shape)} for the quantised {name} of shape "
                f"{list(values.shape)}, which fit no format that rlx reads. Name the model that it was quantised from."
            )
        del plain[name], plain[scale_name]
        plain[name.removesuffix("_blocks")] = found
    if not settings:
        return plain
    for name in plain:
        if name.endswith(("_scale_inv", ".weight_scale")):
            raise UserError(f"{model} holds the scales {name}, and no quantised weight for them. Get an intact copy.")
    return {name: tensor for name, tensor in plain.items() if not name.endswith(_KERNEL_SCALES)}


def _scale_names(name: str) -> list[str]:
    if name.endswith("_blocks"):
        return [name.removesuffix("blocks") + "scales"]
    return [f"{name}_scale_inv", f"{name}_scale", name.removesuffix("weight") + "scale"]


def _mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Dequantized | None:
    """The blocks are [experts, outputs, inputs / 32, 16], and the model wants [experts, inputs, outputs]."""
    if scales.ndim != 3 or blocks.shape != (*scales.shape, _FP4_BLOCK // 2):
        return None
    experts, outputs, count = scales.shape
    shape = torch.Size([experts, count * _FP4_BLOCK, outputs])
    return Dequantized(blocks, scales, shape, dtype, (1, _FP4_BLOCK), is_transposed=True)


def _fp8(values: Tensor, scales: Tensor, dtype: torch.dtype, block: list[int] | None) -> Dequantized | None:
    """Scales are by block, by tensor or by row. Some FP8 checkpoints hold their experts as packed FP4, in int8."""
    *experts, rows, columns = values.shape
    if values.dtype == torch.int8:
        columns *= 2
        block = [1, _FP4_BLOCK]
    shape = torch.Size([*experts, rows, columns])
    if len(experts) > 1:
        return None
    if block and scales.shape == (*experts, math.ceil(rows / block[0]), math.ceil(columns / block[1])):
        return Dequantized(values, scales, shape, dtype, (block[0], block[1]))
    if values.dtype == torch.int8:
        return None
    if scales.numel() in (1, math.prod(experts)):
        scales = scales.flatten().expand(math.prod(experts)).reshape(*experts, 1, 1)
        return Dequantized(values, scales, shape, dtype, (rows, columns))
    if scales.shape == (*experts, rows, 1):
        return Dequantized(values, scales, shape, dtype, (1, columns))
    return None
