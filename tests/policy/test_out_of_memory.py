"""What counts as running out of memory."""

import asyncio
import weakref

import pytest
import torch

from rlx.errors import DeviceMemoryError
from rlx.models.device import compute, is_out_of_memory


def test_a_failed_allocation_on_the_cpu_is_out_of_memory_and_frees_the_tensors_of_its_call():
    held = []

    def allocate():
        activations = torch.ones(8)
        held.append(weakref.ref(activations))
        return torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(DeviceMemoryError, match=r"ran out of memory in .*allocate") as caught:
        asyncio.run(compute(allocate))
    assert is_out_of_memory(caught.value)
    assert held[0]() is None


def test_other_errors_are_not_out_of_memory():
    with pytest.raises(RuntimeError, match="size") as caught:
        asyncio.run(compute(torch.add, torch.ones(2), torch.ones(3)))
    assert not is_out_of_memory(caught.value)
