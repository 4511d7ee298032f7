"""`cluster.weight_sync=delta`: only the values that have changed travel, in host memory, by another transport."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlx.errors import BroadcastError
from rlx.generation.base import BucketHandle
from rlx.generation.delta_coding import bits, encode, patch, whole_checksum
from rlx.generation.transports import Bucket, PackedBucket, Sender, bytes_in

_DISTANCES, _VALUES = ":distances", ":values"  # after a tensor's name


@dataclass(frozen=True)
class DeltaBucket:
    """This handle names the changes to a bucket. They hold each tensor whole, or as a delta, or not at all."""

    tensors: dict[str, tuple[torch.dtype, torch.Size]]
    changes: BucketHandle

    @torch.no_grad()
    def apply(self, changes: Bucket, weight: Callable[[str], Tensor]) -> dict[str, int]:
        """Bring the `weight` of each name up to date, and return the checksums of what they hold then."""
        checksums = {}
        for name, (dtype, _) in self.tensors.items():
            target = weight(name)
            if name in changes:
                target.copy_(changes[name])
            elif name + _VALUES in changes:
                patched = target.to(dtype).contiguous()  # nearly always the target itself
                patch(patched, changes[name + _DISTANCES], changes[name + _VALUES])
                target.copy_(patched)
            checksums[name] = whole_checksum(target.to(dtype))
        return checksums


class DeltaSender(Sender):
    """This keeps the weights that it last packed in host memory, as the baseline of the next deltas.

    The driver knows which engines have verified that baseline, and asks for a dense sync if any other takes part.
    """

    def __init__(self, new_carrier: Callable[[], Sender]) -> None:
        super().__init__()
        self._carrier = new_carrier()
        self._baseline: Bucket = {}
        self._dense = True

    def connect(self, receivers: int) -> None:
        self._carrier.connect(receivers)

    def begin_sync(self, *, dense: bool) -> None:
        self._dense = dense

    def pack(self, bucket: Bucket) -> BucketHandle:
        return self.pack_with_checksums(bucket).handle

    def pack_with_checksums(self, bucket: Bucket) -> PackedBucket:
        changes: Bucket = {}
        has_changed = False
        for name, tensor in bucket.items():
            has_changed |= self._move_baseline(name, tensor, changes)
        tensors = {name: (tensor.dtype, tensor.shape) for name, tensor in bucket.items()}
        checksums = {name: whole_checksum(tensor) for name, tensor in bucket.items()}
        handle = DeltaBucket(tensors, self._carrier.pack(changes))
        return PackedBucket(handle, checksums, bytes_in(changes), moves_baseline=has_changed)

    async def begin_sending(self) -> None:
        await self._carrier.begin_sending()

    async def finish_sending(self) -> BroadcastError | None:
        return await self._carrier.finish_sending()

    def abort(self) -> None:
        self._carrier.abort()

    def release(self, keep: int = 0) -> None:
        self._carrier.release(keep)

    def close(self) -> None:
        self._carrier.close()
        self._baseline = {}

    def _move_baseline(self, name: str, tensor: Tensor, changes: Bucket) -> bool:
        """Add what the engines need of this tensor to `changes`, and return whether it differs from its baseline."""
        if (baseline := self._baseline.get(name)) is None:
            changes[name] = self._baseline[name] = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
            return True
        if not self._dense and (delta := encode(baseline, tensor)):
            distances, values = delta
            if len(values):
                patch(baseline, distances, values)
                changes |= {name + _DISTANCES: distances, name + _VALUES: values}
            return len(values) > 0
        on_host = tensor.cpu()
        differs = not torch.equal(bits(baseline), bits(on_host))
        changes[name] = baseline.copy_(on_host)
        return differs
