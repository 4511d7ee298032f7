"""Where a model's arithmetic is narrow for speed, and where it is wide for a check."""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode


def keep_activations_in(dtype: torch.dtype, module: Any) -> None:
    """Make a model with float32 weights round its activations as a model with narrow weights does.

    Under autocast alone, the residual stream and the rotary embedding stay in float32. That doubles their memory
    traffic, and the trainer would round its keys otherwise than the sampler.
    """
    module.get_input_embeddings().register_forward_hook(lambda _layer, _inputs, output: output.to(dtype))
    for layer in module.modules():
        kind: Any = type(layer)
        if _is_plain_rms_norm(kind) and layer.weight.ndim == 1:
            layer.forward = functools.partial(_fused_rms_norm, layer, layer.forward)


@functools.cache
def _is_plain_rms_norm(kind: Any) -> bool:
    """Families differ, as in Gemma's 1 + weight, so a class is judged by what it computes."""
    if not kind.__name__.endswith("RMSNorm") or len(inspect.signature(kind.forward).parameters) != 2:
        return False
    weight, inputs = torch.linspace(0.5, 2, 8), torch.linspace(-1, 3, 8)[None, None]
    try:
        found = kind.forward(SimpleNamespace(weight=weight, variance_epsilon=0.1), inputs)
    except AttributeError:  # it has settings beyond those two
        return False
    return torch.allclose(found, nn.functional.rms_norm(inputs, weight.shape, weight, 0.1), atol=1e-5)


def _fused_rms_norm(layer: Any, plain: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
    """Runs one kernel in place of eight, which also saves no float32 copy for the backward pass."""
    if isinstance(layer.weight, DTensor):
        return plain(hidden_states)
    with torch.autocast(hidden_states.device.type, enabled=False):
        weight = layer.weight.to(hidden_states.dtype)
        return nn.functional.rms_norm(hidden_states, weight.shape, weight, layer.variance_epsilon)


class Float32Arithmetic(TorchFunctionMode):
    """This is a context in which a model with bfloat16 weights computes in float32, without a float32 copy of itself.

    Embeddings come out wide, and whatever meets a wide tensor is widened for that one operation.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding:
            return func(*args, **kwargs).float()
        name = getattr(func, "__name__", "")
        writes = "out" in kwargs or name.endswith("_")  # operators that are spelt __add__ promote by themselves
        dtypes = {value.dtype for value in (*args, *kwargs.values()) if isinstance(value, Tensor)}
        if torch.float32 in dtypes and not writes:
            args, kwargs = tuple(map(_widened, args)), {key: _widened(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value
