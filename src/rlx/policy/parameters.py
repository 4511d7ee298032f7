"""Puts other tensors in the place of a module's parameters. Tied parameters stay tied."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Slot = tuple[nn.Module, str]  # a parameter's owner, and its name there


def slots(module: nn.Module, without: Collection[nn.Module] = ()) -> list[Slot]:
    """Of the module and all below it, except for the subtrees `without`."""
    direct = [(module, name) for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
    return direct + [slot for child in module.children() if child not in without for slot in slots(child, without)]


def replace(places: list[Slot], convert: Callable[[Slot, Tensor], Tensor]) -> list[Any]:
    """Returns what was there before. torch has no public way to put a plain tensor in a parameter's place."""
    before: list[Any] = [owner._parameters[name] for owner, name in places]
    converted: dict[int, Any] = {}
    for (owner, name), tensor in zip(places, before, strict=True):
        if id(tensor) not in converted:
            converted[id(tensor)] = convert((owner, name), tensor)
        owner._parameters[name] = converted[id(tensor)]
    return before


@contextmanager
def replaced(places: list[Slot], convert: Callable[[Slot, Tensor], Tensor]) -> Iterator[None]:
    before = replace(places, convert)
    try:
        yield
    finally:
        for (owner, name), tensor in zip(places, before, strict=True):
            owner._parameters[name] = tensor


def whole(tensor: Tensor, *to: Any) -> Tensor:
    """Outside autograd, converted as by `Tensor.to`. Of a sharded tensor, all ranks must ask for it together."""
    tensor = tensor.detach().to(*to) if to else tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
