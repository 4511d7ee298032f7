"""The hooks by which a transformers model hands its recurrent mixers to rlx.

transformers has an interface for attention, and none for these. Its families call functions of the same names in their
own modules, so rlx puts its own under those names. Outside a pass of rlx they compute what they did.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from rlx.models.recurrent.forest import AlongPaths
from rlx.models.recurrent.operations import Convolution, GatedDelta, Kernel, Mamba2, Recurrence

CONVOLUTION = "causal_conv1d_fn"
DELTA_SCAN, DELTA_STEP = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
MAMBA_SCAN, MAMBA_STEP = "mamba2_chunk_scan", "mamba2_selective_state_update"

_hooked: WeakSet[nn.Module] = WeakSet()
_current: ContextVar[Recurrence | AlongPaths | None] = ContextVar("recurrence", default=None)


@contextmanager
def mixing_by(recurrence: Recurrence | AlongPaths | None) -> Iterator[None]:
    """In this context, hooked mixers ask `recurrence` which tokens come before which."""
    token = _current.set(recurrence)
    try:
        yield
    finally:
        _current.reset(token)


def hook_mixers(module: nn.Module) -> list[nn.Module]:
    """Hook the recurrent mixers, unless that has been done, and return them. They are the holders of a convolution."""
    mixers = [part for part in module.modules() if any(isinstance(child, nn.Conv1d) for child in part.children())]
    for mixer in mixers:
        if mixer not in _hooked:
            _hooked.add(mixer)
            mixer.forward = partial(_mix, mixer.forward)
            _restore_published_limits(mixer)
        for owner in type(mixer).__mro__:  # FSDP and other libraries derive classes of their own
            _hook_functions(vars(sys.modules[owner.__module__]))
    return mixers


def _restore_published_limits(mixer: Any) -> None:
    """Give a published Nemotron-H the limits on its time step that its config states.

    transformers 5.18 raises each step to `time_step_min`. The code that such a checkpoint was trained with, which its
    `auto_map` names, does not, and nor does vLLM.
    """
    config = getattr(mixer, "config", None)
    if config and config.model_type == "nemotron_h" and getattr(config, "auto_map", None):
        mixer.time_step_limit = tuple(getattr(config, "time_step_limit", (0.0, math.inf)))


def _mix(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    paths = _current.get()
    if not isinstance(paths, AlongPaths):
        return forward(*args, **kwargs)
    with mixing_by(None):
        return paths.mix(forward, *args, **kwargs)


def _hook_functions(names: dict[str, Any]) -> None:
    def hook(name: str, package: str, handler: Callable[..., Any], *steps: str) -> None:
        if all(map(names.get, (name, *steps))) and getattr(names[name], "func", None) is not _dispatch:
            kernels = [Kernel(names[function], package) for function in (name, *steps)]
            names[name] = partial(_dispatch, kernels, handler)

    hook(CONVOLUTION, "causal_conv1d", _convolve)
    hook(DELTA_SCAN, "fla", _scan_delta, DELTA_STEP)
    hook(MAMBA_SCAN, "mamba_ssm", _scan_mamba, MAMBA_STEP)


def _dispatch(kernels: list[Kernel], handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    recurrence = _current.get()
    return kernels[0](*args, **kwargs) if recurrence is None else handler(recurrence, kernels, *args, **kwargs)


# The handlers take transformers' arguments, for a batch of one. One that a family uses otherwise than they assume
# makes the check at load fail, and the family then runs along paths.


def _convolve(
    recurrence: Recurrence,
    kernels: list[Kernel],
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    return recurrence.convolve(Convolution(kernels[0], weight, bias, activation), inputs[0].T).T[None]


def _scan_delta(
    recurrence: Recurrence, kernels: list[Kernel], query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, None]:
    if (group := value.shape[2] // key.shape[2]) > 1:  # newer releases of transformers leave this to the scan
        query, key = query.repeat_interleave(group, 2), key.repeat_interleave(group, 2)
    inputs = [tensor[0] for tensor in (query, key, value, options["g"], options["beta"])]
    return recurrence.scan(GatedDelta(*kernels), inputs)[None], None


def _scan_mamba(
    recurrence: Recurrence,
    kernels: list[Kernel],
    x: Tensor,
    time_step: Tensor,
    rate: Tensor,
    b: Tensor,
    c: Tensor,
    **options: Any,
) -> Tensor:
    time_step = nn.functional.softplus(time_step.float() + options["dt_bias"])
    time_step = time_step.clamp(*options.get("dt_limit", (0.0, math.inf)))
    scan = Mamba2(kernels[0], kernels[1], rate, options["D"], options["chunk_size"])
    return recurrence.scan(scan, [tensor[0] for tensor in (x, time_step, b, c)])[None]
