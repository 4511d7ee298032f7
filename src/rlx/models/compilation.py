"""Compiles functions for a GPU with torch.compile."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Each length, precision and grad mode is a variant of its own, and torch's limit of 8 is soon reached.
_RECOMPILE_LIMIT = 128


def compiled(function: Callable[..., Any], *, dynamic: bool) -> Callable[..., Any]:
    """Compiles the function into fused kernels. Call this anew for each use, on the thread that runs the result.

    torch keeps its limit for each thread, and a recomputed layer runs on autograd's thread.
    """
    settings: Any = torch.compiler.config
    settings.recompile_limit = max(settings.recompile_limit, _RECOMPILE_LIMIT)
    return _compile(function, dynamic)


@functools.cache
def _compile(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    return torch.compile(function, dynamic=dynamic, fullgraph=True)
