"""Any optimizer's state as tensors alone, since a checkpoint holds no pickles.

An outline in JSON has the state's nesting and its plain values, with a name in the place of each tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlx.errors import UserError

Allocate = Callable[[str, torch.Size, torch.dtype], Tensor]  # from a tensor's name, shape and dtype


def outline_of(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return the outline of a value, and add the tensors in it to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": [name, list(value.shape), str(value.dtype).removeprefix("torch.")]}
    if isinstance(value, dict) and all(isinstance(key, str | int) for key in value):
        return {"dict": [[key, outline_of(item, f"{name}.{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [outline_of(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    if value is None or isinstance(value, int | float | str):
        return {"value": value}
    raise UserError(
        f"The optimizer of optim._target_ keeps a {type(value).__name__} in its state, at {name}, which a checkpoint "
        "cannot hold. Keep tensors, numbers and text there, or lists and dicts of them."
    )


def from_outline(outline: Any, allocate: Allocate) -> Any:
    """Return the value that an outline describes, with tensors that are yet to be filled."""
    [(kind, content)] = outline.items()
    if kind == "tensor":
        name, shape, dtype = content
        return allocate(name, torch.Size(shape), getattr(torch, dtype))
    if kind == "dict":
        return {key: from_outline(item, allocate) for key, item in content}
    if kind == "value":
        return content
    items = [from_outline(item, allocate) for item in content]
    return items if kind == "list" else tuple(items)


def map_tensors(value: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of a piece of state with each tensor converted."""
    if isinstance(value, dict):
        return {key: map_tensors(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(item, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return convert(value) if isinstance(value, Tensor) else value
