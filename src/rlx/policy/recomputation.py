"""Activation checkpointing for a transformers model, which can be switched on and off between batches."""

import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlx.models.base import decoder_layers


class Recomputation:
    """This is a switch for activation checkpointing. That of transformers needs training mode, and so dropout."""

    def __init__(self, module: nn.Module) -> None:
        self.layers = decoder_layers(module)
        self._is_on = self._is_installed = False

    def switch(self, on: bool) -> None:
        self._is_on = on
        if on and not self._is_installed:
            self._is_installed = True
            for layer in self.layers:
                layer.forward = partial(self._forward, layer.forward)

    def _forward(self, plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_on and torch.is_grad_enabled():
            context = contextvars.copy_context()  # the second pass must find what the first was told about its tokens
            return checkpoint(partial(context.run, plain, **kwargs), *args, use_reentrant=False)
        return plain(*args, **kwargs)
