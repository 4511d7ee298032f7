"""Puts other tensors in the place of a module's parameters. Tied parameters stay tied."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Slot = tuple[nn.Module, str]  # a parameter's owner, and its name there


def slots(module: nn.Module, without: Collection[nn.Module] = ()) -> list[Slot]:
    """Lists the slots of the module and of all below it, except for the subtrees `without`."""
    direct = [(module, name) for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)]
    return direct + [slot for child in module.children() if child not in without for slot in slots(child, without)]


def replace(chosen: list[Slot], convert: Callable[[Slot, Tensor], Tensor]) -> list[Any]:
    """Returns what was there before. torch has no public way to put a plain tensor in a parameter's place."""
    before: list[Any] = [owner._parameters[name] for owner, name in chosen]
    converted: dict[int, Any] = {}
    for (owner, name), tensor in zip(chosen, before, strict=True):
        if id(tensor) not in converted:
            converted[id(tensor)] = convert((owner, name), tensor)
        owner._parameters[name] = converted[id(tensor)]
    return before


@contextmanager
def replaced(chosen: list[Slot], convert: Callable[[Slot, Tensor], Tensor]) -> Iterator[None]:
    before = replace(chosen, convert)
    try:
        yield
    finally:
        for (owner, name), tensor in zip(chosen, before, strict=True):
            owner._parameters[name] = tensor


def full_tensor(tensor: Tensor, *to: Any) -> Tensor:
    """Detaches, converts as `Tensor.to` does, and gathers. For a sharded tensor, all ranks must call this together."""
    tensor = tensor.detach().to(*to) if to else tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
