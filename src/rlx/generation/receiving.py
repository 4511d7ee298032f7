"""What runs inside each worker of an engine, when weights arrive."""

import base64
import pickle
from collections.abc import Callable

import torch
from torch import Tensor, nn

from rlx.errors import BroadcastError
from rlx.generation.base import BucketHandle, checksums
from rlx.generation.broadcast import BroadcastBucket, BroadcastReceiver
from rlx.generation.transports import Bucket

# The checksums of a bucket, or else why its broadcast broke off. An exception could end the engine's worker.
Receipt = dict[str, int] | str


def encode_message(handle: BucketHandle | None, receiver: int) -> str:
    """Encodes a bucket's handle for one worker as text, which is all that every engine's calls carry unharmed.

    A message without a handle has the worker load what it has received and not yet loaded.
    """
    return base64.b64encode(pickle.dumps((handle, receiver))).decode()


class Receiver:
    """A receiver is the end of every transport in one worker."""

    def __init__(self) -> None:
        self._broadcasts = BroadcastReceiver()
        self._unloaded: Bucket = {}

    def fetch(
        self, handle: BucketHandle, device: torch.device, receiver: int, weight: Callable[[str], Tensor] | None = None
    ) -> Bucket:
        """Wait for a bucket, which holds until the engine has answered. A broadcast may write into each `weight`."""
        if isinstance(handle, BroadcastBucket):
            return self._broadcasts.begin(handle, device, receiver, weight)()
        return handle.open(device)

    @torch.no_grad()
    def receive(
        self, message: str, device: torch.device, load: Callable[[list[tuple[str, Tensor]]], object]
    ) -> Receipt:
        """Take a bucket for an external engine. One that is broadcast is loaded while the next one arrives."""
        handle, receiver = pickle.loads(base64.b64decode(message))
        if isinstance(handle, BroadcastBucket):
            try:
                wait = self._broadcasts.begin(handle, device, receiver, weight=None)
                self._load(load)
                self._unloaded = wait()
            except BroadcastError as error:
                return str(error)
            return checksums(self._unloaded)
        if handle:
            # Copies, since a loader may keep a tensor until the rest of its layer comes, and buffers are reused.
            self._unloaded = {name: tensor.to(device, copy=True) for name, tensor in handle.open(device).items()}
        found = checksums(self._unloaded) if handle else {}
        self._load(load)
        return found

    def close(self) -> None:
        self._broadcasts.close()

    def _load(self, load: Callable[[list[tuple[str, Tensor]]], object]) -> None:
        pairs, self._unloaded = list(self._unloaded.items()), {}
        if pairs:
            load(pairs)


def digest(model: nn.Module) -> int:
    return sum(checksums(dict(model.named_parameters())).values()) % 2**62
