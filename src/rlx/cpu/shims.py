"""Lets Megatron and Automodel, which assume CUDA, run on a CPU. Only their own ranks call this."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_CPU = torch.device("cpu")
_torch: Any = torch  # whose attributes are replaced here


class _TorchOnCpu:
    """This stands in for torch in a module that builds torch.device("cuda", ...) itself."""

    def __getattr__(self, name: str) -> Any:
        return (lambda *_: _CPU) if name == "device" else getattr(torch, name)


class _NoStream:
    """This stands in for a CUDA stream, and does nothing."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: self


@functools.cache
def for_automodel() -> None:
    warnings.filterwarnings("ignore", "Transformer Engine and Apex|DTensor random operators")
    from nemo_automodel._transformers import auto_model

    _torch.cuda.current_device = lambda: _CPU
    auto_model.torch = _TorchOnCpu()
    torch.compiler.set_stance("force_eager")  # its experts' small fusions gain nothing here


@functools.cache
def for_megatron() -> None:
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # its small fusions gain nothing here
    from megatron.core.models.common.embeddings import rotary_pos_embedding
    from megatron.core.tensor_parallel import random

    cuda = _torch.cuda
    cuda.current_device = lambda: _CPU
    cuda.synchronize = lambda *_: None
    cuda.is_current_stream_capturing = lambda: False
    cuda.Stream = cuda.current_stream = cuda.default_stream = lambda *_, **__: _NoStream()
    cuda.stream = lambda _: contextlib.nullcontext()
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.manual_seed = torch.default_generator.manual_seed
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    rotary_pos_embedding.torch = _TorchOnCpu()
    for name in ("tensor", "zeros", "ones", "empty"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    _torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    _torch.Tensor.type = _claiming_cuda(torch.Tensor.type)
    _torch.distributed.all_to_all_single = _with_listed_sizes(dist.all_to_all_single)
    _torch.distributed.all_gather = _gather_unequal
    _torch.distributed.reduce_scatter = _scatter_unequal


def _gather_unequal(outputs: list[torch.Tensor], local: torch.Tensor, group: Any = None) -> None:
    """gloo takes equal sizes only, and experts get unequal numbers of tokens."""
    outputs[dist.get_rank(group)].copy_(local)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


def _scatter_unequal(local: torch.Tensor, inputs: list[torch.Tensor], group: Any = None) -> None:
    total = torch.cat(inputs)
    dist.all_reduce(total, group=group)
    local.copy_(total.split(list(map(len, inputs)))[dist.get_rank(group)])


def _on_cpu(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_on_cpu(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = _CPU
        return create(*args, **kwargs)

    return create_on_cpu


def _claiming_cuda(real: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Tensor.type`, since Megatron's optimizers tell dtypes apart by the names of CUDA's tensor types."""

    def type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real(tensor, *args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if isinstance(result, str) and caller.startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    return type


def _with_listed_sizes(exchange: Callable[..., Any]) -> Callable[..., Any]:
    def listed(**kwargs: Any) -> dict[str, Any]:
        return {
            name: value.tolist() if name.endswith("split_sizes") and hasattr(value, "tolist") else value
            for name, value in kwargs.items()
        }

    return lambda *args, **kwargs: exchange(*args, **listed(**kwargs))
