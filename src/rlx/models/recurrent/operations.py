"""The two operations by which a recurrent mixer looks at earlier tokens: a short convolution, and a scan.

All else in a mixer works on each token alone, so rlx runs the family's own code and takes over only these.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from rlx.config.policies import is_installed

DISTRIBUTIONS = {"fla": "flash-linear-attention", "causal_conv1d": "causal-conv1d", "mamba_ssm": "mamba-ssm"}


@dataclass(frozen=True)
class Kernel:
    """This is a function of transformers that calls a package's CUDA kernel, and wraps a version in plain PyTorch."""

    function: Callable[..., Any]
    package: str

    def is_fast_for(self, tensor: Tensor) -> bool:
        """Return whether the package serves this tensor. Its products would round float32 to TF32."""
        return on_gpu(tensor.device) and tensor.dtype != torch.float32 and has_package(self.package)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """transformers itself would hand a CPU's tensors to an installed CUDA kernel."""
        is_fast = any(self.is_fast_for(tensor) for tensor in args if isinstance(tensor, Tensor))
        function = self.function if is_fast else inspect.unwrap(self.function)
        with torch.autocast(args[0].device.type, enabled=False):  # the plain versions keep their state in float32
            if not is_fast and on_gpu(args[0].device) and torch.is_grad_enabled():
                # A plain scan would keep several times as much for the backward pass as the rest of its layer.
                return checkpoint(functools.partial(function, **kwargs), *args, use_reentrant=False)
            return function(*args, **kwargs)


def on_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def has_package(package: str) -> bool:
    return is_installed(package)


@dataclass(frozen=True)
class Convolution:
    """This is a causal convolution of each channel by itself. Its state is its latest inputs, [width - 1, channels]."""

    kernel: Kernel
    weight: Tensor  # [channels, width]
    bias: Tensor | None
    activation: str | None

    @property
    def width(self) -> int:
        return self.weight.shape[1]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Convolve one sequence of [tokens, channels], which has zeros before it."""
        bias = None if self.bias is None else self.bias.to(inputs.dtype)
        return self.kernel(inputs.T[None], self.weight.to(inputs.dtype), bias, activation=self.activation)[0].T

    def step(self, inputs: Tensor, state: Tensor) -> Tensor:
        """Convolve one more token of each sequence, [sequences, channels], and move the state on in place."""
        window = torch.cat([state, inputs[:, None]], 1)
        state.copy_(window[:, 1:])
        outputs = (window.float() * self.weight.T.contiguous()).sum(1)
        if self.bias is not None:
            outputs += self.bias
        return (ACT2FN[self.activation](outputs) if self.activation else outputs).to(inputs.dtype)

    def of_channels(self, channels: Tensor) -> Self:
        return replace(self, weight=self.weight[channels], bias=None if self.bias is None else self.bias[channels])


class Scan(Protocol):
    """A `Scan` is a recurrence with a float32 matrix of state for each head.

    Each of its inputs has a vector for each head or group of heads, or else is a gate, with one number for each head.
    A token whose gates are 0 leaves the state as it was, and so serves as padding.
    """

    @property
    def kernel(self) -> Kernel:
        """This is the function that scans whole sequences."""

    def __call__(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Scan inputs of [sequences, tokens, heads, ...] from a state, or from zero. Returns outputs and last state."""

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        """Scan one more token of each sequence, [sequences, heads, ...], and move the state on in place."""

    def of_heads(self, heads: Tensor) -> Self:
        """Return the scan of these heads alone."""


@dataclass(frozen=True)
class GatedDelta:
    """This is the gated delta rule. Its inputs are query, key, value, the log of the decay, and beta."""

    kernel: Kernel
    step_kernel: Kernel

    def __call__(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        query = inputs[0]
        # The plain version pads each sequence to a whole chunk.
        chunk = {} if self.kernel.is_fast_for(query) else {"chunk_size": _even_chunk(query.shape[1], 64)}
        return self._call(self.kernel, inputs, state, **chunk)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        if self.step_kernel.is_fast_for(inputs[0]):
            outputs, following = self._call(self.step_kernel, [tensor[:, None] for tensor in inputs], state)
            state.copy_(following)
            return outputs[:, 0]
        # transformers' plain step makes five copies of the state, which is most of the memory that a step touches.
        query, key, value, log_decay, beta = (tensor.float().flatten(0, 1) for tensor in inputs)
        query, key = (tensor * (tensor.square().sum(1, keepdim=True) + 1e-6).rsqrt() for tensor in (query, key))
        with torch.autocast(state.device.type, enabled=False):
            matrices = state.view(-1, *state.shape[2:]).mul_(log_decay.exp()[:, None, None])
            at_query, at_key = torch.bmm(torch.stack([query, key], 1), matrices).unbind(1)
            correction = (value - at_key) * beta[:, None]
            matrices.addcmul_(key[:, :, None], correction[:, None])
        outputs = (at_query + (query * key).sum(1, keepdim=True) * correction) * key.shape[1] ** -0.5
        return outputs.view_as(inputs[2]).to(inputs[0].dtype)

    def of_heads(self, heads: Tensor) -> Self:
        return self

    @staticmethod
    def _call(kernel: Kernel, inputs: Sequence[Tensor], state: Tensor | None, **options: int) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, beta = inputs
        states = {"initial_state": state, "output_final_state": True}
        return kernel(query, key, value, g=log_decay, beta=beta, use_qk_l2norm_in_kernel=True, **states, **options)


@dataclass(frozen=True)
class Mamba2:
    """This is Mamba-2's recurrence. Its inputs are x, the time step after its bias, softplus and limits, B and C."""

    kernel: Kernel
    step_kernel: Kernel
    rate: Tensor  # [heads], which the paper calls A
    skip: Tensor  # [heads], which the paper calls D
    chunk_size: int

    def __call__(self, inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, time_step, b, c = inputs
        chunk = self.chunk_size if self.kernel.is_fast_for(x) else _even_chunk(x.shape[1], self.chunk_size)
        outputs, state = self.kernel(
            x, time_step, self.rate, b, c, chunk_size=chunk, D=self.skip, initial_states=state, return_final_states=True
        )
        return outputs.to(x.dtype), state.float()

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        x, time_step, b, c = inputs
        rate = self.rate[:, None, None].expand(state.shape[1:])
        # mamba-ssm's step reads the strides of D and of the bias, so neither may be None.
        skip, no_bias = (tensor[:, None].expand(x.shape[1:]) for tensor in (self.skip, torch.zeros_like(self.rate)))
        return self.step_kernel(state, x, time_step[..., None].expand_as(x), rate, b, c, D=skip, dt_bias=no_bias)

    def of_heads(self, heads: Tensor) -> Self:
        return replace(self, rate=self.rate[heads], skip=self.skip[heads])


class Recurrence(Protocol):
    """A `Recurrence` says which tokens come before which, for the mixers of one pass. It is their `Attend`."""

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        """The inputs and the result are [tokens, channels]."""

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        """The inputs and the result are [tokens, heads, ...]."""


def _even_chunk(tokens: int, largest: int) -> int:
    """Return the size that cuts the tokens into the fewest chunks with the least padding."""
    chunks = -(-tokens // largest)
    return -(-tokens // chunks)
