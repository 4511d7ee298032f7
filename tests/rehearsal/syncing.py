"""Parts of a weight sync run on the fake GPU."""

import asyncio
import inspect
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlx.generation import transports
from rlx.policy.megatron import assembly
from rlx.policy.megatron.mapping import Block, MappedParameter
from tests.rehearsal import fake_gpu


def sent_by_an_offloaded_stage():
    """What the second of two stages sends, while its trained weight is on the host and its router on the GPU."""
    fake_gpu.pretend_h100()
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    blocks = {name: Block(name, (0, 0), (3, 4)) for name in ("trained", "router")}
    sent = []
    with (
        mock.patch.object(assembly, "_choose_suppliers", lambda *_: {name: {1: [blocks[name]]} for name in blocks}),
        mock.patch.object(assembly, "_exchange", lambda operation: sent.append(operation.tensor)),
        FakeTensorMode(),
    ):
        parameters = {
            torch.empty(3, 4, dtype=torch.bfloat16): MappedParameter([blocks["trained"]]),
            torch.empty(3, 4, device=fake_gpu.DEVICE): MappedParameter([blocks["router"]]),
        }
        blanks = {name: torch.empty(3, 4, dtype=torch.bfloat16, device="meta") for name in blocks}
        list(assembly.assemble(parameters, blanks, torch.Tensor.detach, fake_gpu.DEVICE, wanted_by=[0]))
    return [[tensor.device.type, str(tensor.dtype), tensor.numel()] for tensor in sent]


def counters_released(syncs):
    """The IPC counters that the sender itself releases, in each sync that packs and sends so many buckets."""
    fake_gpu.pretend_h100()
    torch.cuda.synchronize = torch.cuda.ipc_collect = lambda: None
    return [_counters_released(packed, sent) for packed, sent in syncs]


def _counters_released(packed, sent):
    numbers, released = iter(range(packed)), []

    def reduce_tensor(_):
        counter = {"ref_counter_handle": "file", "ref_counter_offset": next(numbers)}
        return None, tuple(map(counter.get, inspect.signature(transports.rebuild_cuda_tensor).parameters))

    transports.reduce_tensor = reduce_tensor
    torch.UntypedStorage._release_ipc_counter_cuda = lambda *counter: released.append(counter)
    sender = transports.SharedMemorySender()
    with FakeTensorMode():
        for number in range(packed):
            sender.pack({"weight": torch.empty(4, device=fake_gpu.DEVICE)})
            if number < sent:
                sender.release(keep=1)
                asyncio.run(sender.begin_sending())
    sender.release()
    sender.close()
    return released
