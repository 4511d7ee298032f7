"""Holds the kernels and the decoding steps of recurrent mixers to transformers' plain functions, as a model loads."""

import functools
import importlib
import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlx.errors import UserError, first_line
from rlx.models.device import is_out_of_memory
from rlx.models.recurrent import operations
from rlx.models.recurrent.operations import DISTRIBUTIONS, Convolution, Kernel, Recurrence, Scan

log = logging.getLogger(__name__)

_STEPS = 4  # at the end of the sequence that is checked
_TOLERANCE = 5e-2  # well above bfloat16's rounding, and well below the error of a state that is lost


class ObservedRecurrence:
    """This `Recurrence` passes on all calls of a probe, and keeps the first convolution and the first scan."""

    def __init__(self, recurrence: Recurrence) -> None:
        self._recurrence = recurrence
        self._convolution: tuple[Convolution, Tensor] | None = None
        self._scan: tuple[Scan, Sequence[Tensor]] | None = None
        self.sizes: set[int] = set()  # the numbers of channels and of heads

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        self.sizes.add(inputs.shape[1])
        if self._convolution is None:  # copied, since FSDP frees a layer's weights after the layer
            self._convolution = convolution.of_channels(torch.arange(inputs.shape[1])), inputs
        return self._recurrence.convolve(convolution, inputs)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        self.sizes.add(inputs[0].shape[1])
        if self._scan is None:
            self._scan = scan.of_heads(torch.arange(inputs[0].shape[1])), inputs
        return self._recurrence.scan(scan, inputs)

    def check_kernels(self, dtype: torch.dtype) -> None:
        """Run the kept calls in this dtype, as the trainer and the engine will. Raises if one gives another result."""
        if self._convolution:
            convolution, inputs = self._convolution
            _check(convolution.kernel, inputs.to(dtype), functools.partial(_convolution_error, convolution))
        if self._scan:
            scan, (first, *others) = self._scan
            _check(scan.kernel, first.to(dtype), functools.partial(_scan_error, scan, others))


def _check(kernel: Kernel, inputs: Tensor, error_of: Callable[[Tensor], float]) -> None:
    name = DISTRIBUTIONS[kernel.package]
    if operations.on_gpu(inputs.device) and not operations.has_package(kernel.package):
        _say_missing(name)
    try:
        if kernel.is_fast_for(inputs):  # transformers hides a failed import, and runs the plain function
            importlib.import_module(kernel.package)
        error = error_of(inputs)
    except Exception as failure:  # from Triton's compiler, or from a build for another torch or GPU
        if is_out_of_memory(failure) or not kernel.is_fast_for(inputs):
            raise
        problem = f"fails on this model ({type(failure).__name__}: {first_line(failure)})"
    else:
        if error < _TOLERANCE:
            return
        problem = f"is off by {error:.0%} on this model"
    if not kernel.is_fast_for(inputs):
        raise ValueError(f"a step of its recurrence {problem}")
    raise UserError(
        f"The kernel of {name} {problem}. Install a release that suits this torch and GPU, or uninstall it, and rlx "
        "will compute in plain PyTorch."
    )


@functools.cache
def _say_missing(name: str) -> None:
    log.warning(
        "%s is not installed, so this model's recurrent layers run in plain PyTorch, which is slower and takes more "
        "memory. `pip install --no-build-isolation %s` adds its kernels.",
        name,
        name,
    )


def _convolution_error(convolution: Convolution, inputs: Tensor) -> float:
    expected = convolution(inputs.float())
    state = inputs[None, -_STEPS - convolution.width + 1 : -_STEPS].clone()
    steps = [convolution.step(token[None], state) for token in inputs[-_STEPS:]]
    return max(_error(convolution(inputs), expected), _error(torch.cat(steps), expected[-_STEPS:]))


def _scan_error(scan: Scan, others: Sequence[Tensor], first: Tensor) -> float:
    """One sequence is scanned in two parts and a few steps, each from the state of the one before."""
    inputs = [first, *(tensor if tensor.ndim == 2 else tensor.to(first.dtype) for tensor in others)]
    expected, expected_state = scan([tensor[None].float() for tensor in inputs], None)
    middle = len(first) - 2 * _STEPS
    _, state = scan([tensor[None, :middle] for tensor in inputs], None)
    forked, state = scan([tensor[None, middle:-_STEPS] for tensor in inputs], state)
    state = state.contiguous()
    steps = [scan.step([tensor[None, token] for tensor in inputs], state) for token in range(-_STEPS, 0)]
    return max(_error(torch.cat([forked[0], *steps]), expected[0, middle:]), _error(state, expected_state))


def _error(found: Tensor, expected: Tensor) -> float:
    error = (found.float() - expected).norm() / expected.norm().clamp(min=1e-20)
    return float(error.nan_to_num(torch.inf))
