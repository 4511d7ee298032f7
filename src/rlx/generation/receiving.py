"""What runs inside each worker of an external engine, when weights arrive."""

import base64
import pickle
from collections.abc import Callable

import torch
from torch import Tensor, nn

from rlx.generation.base import BucketHandle, checksums


def encode_message(handle: BucketHandle, receiver: int) -> str:
    """Encodes a bucket's handle for one worker as text, which is all that every engine's calls carry unharmed."""
    return base64.b64encode(pickle.dumps((handle, receiver))).decode()


@torch.no_grad()
def receive(message: str, device: torch.device, load: Callable[[list[tuple[str, Tensor]]], object]) -> dict[str, int]:
    handle, receiver = pickle.loads(base64.b64decode(message))
    # Copies, since a loader may keep a tensor until the rest of its layer comes, and the sender reuses its buffer.
    bucket = {name: tensor.to(device, copy=True) for name, tensor in handle.open(device, receiver).items()}
    found = checksums(bucket)
    load(list(bucket.items()))
    return found


def digest(model: nn.Module) -> int:
    return sum(checksums(dict(model.named_parameters())).values()) % 2**62
