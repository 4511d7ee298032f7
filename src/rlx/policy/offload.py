"""Moves a rank's tensors to host memory while an engine has its GPU, and back."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from rlx.models.device import free_memory
from rlx.policy.parameters import local


class HostMemory:
    """A `HostMemory` offloads tensors: it copies their storages to the host, empties them, and fills them again later.

    The tensors stay the same objects, so FSDP's flat shards, Megatron's buffers, the optimizer and autograd's hooks all
    remain valid. While a tensor is offloaded it must be read through `readable`, and never directly.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[UntypedStorage, Tensor] = {}  # kept for the next time, since pinning memory is slow
        self._emptied: dict[UntypedStorage, int] = {}  # with the bytes that each had

    @property
    def is_offloaded(self) -> bool:
        return bool(self._emptied)

    def offload(self, changing: Iterable[Tensor], constant: Iterable[Tensor] = (), zeros: Iterable[Tensor] = ()) -> int:
        """Returns the bytes that this frees. Constant tensors are copied only the first time, and zeros never."""
        if self.is_offloaded:
            return 0
        changed, unchanged, blank = (self._storages(tensors) for tensors in (changing, constant, zeros))
        # An optimizer may replace the tensors of its state in each step, whose copies would pile up.
        self._copies = {storage: self._copies[storage] for storage in changed + unchanged if storage in self._copies}
        self._synchronize()  # collectives on other streams may still be writing
        for storage in changed + [storage for storage in unchanged if storage not in self._copies]:
            if storage not in self._copies:
                pinned = self._device.type == "cuda"
                self._copies[storage] = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=pinned)
            self._copies[storage].copy_(_as_bytes(storage), non_blocking=True)
        self._synchronize()
        self._emptied = {storage: storage.nbytes() for storage in changed + unchanged + blank}
        for storage in self._emptied:
            storage.resize_(0)
        free_memory(self._device)
        return sum(self._emptied.values())

    def restore(self) -> None:
        if not self.is_offloaded:
            return
        for storage, size in self._emptied.items():
            storage.resize_(size)
            if storage in self._copies:
                _as_bytes(storage).copy_(self._copies[storage], non_blocking=True)
            else:
                _as_bytes(storage).zero_()
        self._synchronize()
        self._emptied = {}

    @torch.no_grad()
    def readable(self, tensor: Tensor) -> Tensor:
        """Return the tensor outside autograd, or while it is offloaded, a view of its copy in host memory."""
        shard = local(tensor)
        if shard.untyped_storage() not in self._emptied:
            return tensor.detach()
        copy = self._copies[shard.untyped_storage()].untyped_storage()
        view = (
            torch.empty_like(tensor, device="cpu") if isinstance(tensor, DTensor) else torch.empty(0, dtype=shard.dtype)
        )
        local(view).set_(copy, shard.storage_offset(), shard.shape, shard.stride())
        return view

    @torch.no_grad()
    def _storages(self, tensors: Iterable[Tensor]) -> list[UntypedStorage]:
        """Lists each storage once. One that maps a model's file cannot be resized, and takes no device memory."""
        storages = dict.fromkeys(local(tensor).untyped_storage() for tensor in tensors)
        return [storage for storage in storages if storage.device.type == self._device.type and storage.resizable()]

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
