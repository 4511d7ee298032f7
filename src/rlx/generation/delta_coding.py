"""The difference between two versions of a tensor, as the places that changed and their new bits.

A place is written as its distance from the one before, in a byte. A byte of 255 only moves on that far, and has no
value. Bits are compared and copied as integers, so a NaN or the sign of a zero is as exact as any other value.
"""

import torch
from torch import Tensor

from rlx.generation.transports import as_bytes

_SKIP = 255
_CHUNK = 2**22  # values at a time, since a changed one takes several int64 numbers on the way
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def encode(baseline: Tensor, new: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the distances and the values on the host, or None if they would take as many bytes as the tensor.

    They are found on the device of `new`, to which the baseline comes a chunk at a time.
    """
    old_bits, new_bits = bits(baseline), bits(new)
    distances, values = [torch.empty(0, dtype=torch.uint8)], [torch.empty(0, dtype=new_bits.dtype)]
    last_place = nbytes = 0
    for start in range(0, len(new_bits), _CHUNK):
        chunk = new_bits[start : start + _CHUNK]
        places = (chunk != old_bits[start : start + _CHUNK].to(chunk.device)).nonzero().squeeze(1)
        if not len(places):
            continue
        distances.append(_in_bytes(places.diff(prepend=places.new_tensor([last_place - start]))).cpu())
        values.append(chunk[places].cpu())
        last_place = start + int(places[-1])
        nbytes += distances[-1].nbytes + values[-1].nbytes
        if nbytes >= new.nbytes:
            return None
    return torch.cat(distances), torch.cat(values)


def patch(target: Tensor, distances: Tensor, values: Tensor) -> None:
    """Write what `encode` found into a contiguous tensor that equals the baseline."""
    target_bits = bits(target)
    last_place = written = 0
    for start in range(0, len(distances), _CHUNK):
        chunk = distances[start : start + _CHUNK].to(target.device)
        reached = chunk.cumsum(0) + last_place
        places = reached[chunk != _SKIP]
        target_bits[places] = values[written : written + len(places)].to(target.device)
        last_place, written = int(reached[-1]), written + len(places)


def bits(tensor: Tensor) -> Tensor:
    """Return the values as a flat tensor of integers, which is a view if the tensor is contiguous."""
    return as_bytes(tensor).view(_INTEGERS[tensor.dtype.itemsize])


def whole_checksum(tensor: Tensor) -> int:
    """Sum all the bits, in words of 8 bytes. A sample would not do, since later deltas never repair a wrong value."""
    flat = as_bytes(tensor)
    if flat.storage_offset() % 8:
        flat = flat.clone()
    end = len(flat) // 8 * 8
    return int(flat[:end].view(torch.int64).sum() + flat[end:].sum())


def _in_bytes(distances: Tensor) -> Tensor:
    ends = (distances // _SKIP + 1).cumsum(0)
    coded = distances.new_full((int(ends[-1]),), _SKIP, dtype=torch.uint8)
    coded[ends - 1] = (distances % _SKIP).to(torch.uint8)
    return coded
