"""Float32 matrix products through oneDNN, where that is faster than torch's default."""

import platform
from typing import Any

import torch
from torch import Tensor, nn

_HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and torch.backends.mkldnn.is_available()
_FEW_ROWS = 64
# The default leaves AMD's AVX-512 unused. On other processors it is the faster for many rows, as it transposes nothing.
_IS_INTEL = "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
_ONEDNN_FOR_MANY_ROWS = torch.backends.cpu.get_cpu_capability() == "AVX512" and not _IS_INTEL


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes what torch's function does, for [rows, in] inputs and outside autograd."""
    if not _suits(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    if len(inputs) > _FEW_ROWS:
        return torch.ops.mkldnn._linear_pointwise(_dense(inputs), weight, bias, "none", [], "")
    # oneDNN repacks its second operand on each call, so that should be the small one.
    output = _dense(torch.ops.mkldnn._linear_pointwise(weight, _dense(inputs), None, "none", [], "").T)
    return output if bias is None else output.add_(bias)


def speed_up_linears(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    exact = inputs.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    faster = _HAS_ONEDNN and (_ONEDNN_FOR_MANY_ROWS or inputs.numel() <= _FEW_ROWS * inputs.shape[-1])
    return faster and type(inputs) is Tensor and inputs.is_cpu and exact and inputs.numel() > 0


def _dense(matrix: Tensor) -> Tensor:
    """Makes a matrix contiguous by way of a third axis, since torch transposes a plain matrix on one thread."""
    return matrix if matrix.is_contiguous() else matrix[None].contiguous()[0]


class _Linear(nn.Linear):
    """This is a linear layer that multiplies through oneDNN where that is faster."""

    def forward(self, input: Tensor) -> Tensor:
        if not _suits(input, self.weight):
            return super().forward(input)
        product = _Product.apply if torch.is_grad_enabled() else linear
        return product(input.reshape(-1, input.shape[-1]), self.weight, self.bias).view(*input.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """This autograd function is `linear` with its gradient."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return linear(inputs, weight, bias).detach()  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        wanted = ctx.needs_input_grad
        return (
            linear(gradient, weight.T) if wanted[0] else None,
            linear(gradient.T, inputs.T) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )
