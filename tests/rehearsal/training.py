"""rlx's own policy=fsdp takes a training step on the fake GPU, as the first of any number of ranks."""

import asyncio
import contextlib
import gc
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlx.config.policies import PolicyConfig
from rlx.config.sections import LoraConfig, ModelConfig, OptimConfig
from rlx.models.causal_lm import CausalLM
from rlx.models.device import compute
from rlx.policy import expert_parallel, fsdp, lora, routing
from rlx.policy.sharding import Sharding
from tests.rehearsal import fake_gpu
from tests.support.training_step import accumulate, batch_of


def measure(cases):
    """For each case, the bytes on the GPU at rest and at the peak. See `_measure` for a case's keys."""
    fake_gpu.pretend_h100()
    fake_gpu.allow_host_reads()
    fake_gpu.replace_kernels()
    return asyncio.run(_measure_all(cases))


async def _measure_all(cases):
    live = fake_gpu.LiveBytes()
    for mode in (FakeTensorMode(allow_non_fake_inputs=True), live):
        await compute(mode.__enter__)  # a mode belongs to a thread, and rlx computes on one of its own
    return [await _measure(live, **case) for case in cases]


async def _measure(live, sizes, tokens, ranks=1, policy=None, lora_rank=0, trained=True, kind="causal"):
    if ranks > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    live.restart()
    backend = fsdp.FsdpPolicy(
        PolicyConfig(micro_batch_tokens=tokens, **policy or {}),
        model=ModelConfig("fake", lora=LoraConfig(lora_rank)),
        kind=kind,
        optim=OptimConfig() if trained else None,
        seed=0,
        device="cuda:0",
    )
    with _without_values(sizes, kind), _with_even_load():
        await backend.start()
        if trained:
            await compute(_fill_state, backend)
        gc.collect()
        state = live.peak = live.now
        await (accumulate(backend, tokens) if trained else backend.score(batch_of(tokens)))
    await backend.close()
    if ranks > 1:
        dist.destroy_process_group()
    return {"state": state, "peak": live.peak}


def _fill_state(backend):
    """As after the first micro-batch of a later step: the moments and the gradients exist."""
    backend._optimizer.state()
    for parameter in backend._optimizer.parameters.values():
        parameter.grad = torch.zeros_like(parameter)


@contextlib.contextmanager
def _with_even_load():
    """Fake routes have no values, so every rank's experts get the same share of the tokens."""
    call, choices = expert_parallel._LocalExperts.__call__, []

    def note_choices(experts, hidden, chosen, weights):
        choices[:] = [chosen.numel()]
        return call(experts, hidden, chosen, weights)

    def rows_by_rank(sent, received, ranks):
        return [[(choices[0] + rank) // ranks for rank in range(ranks)]] * 2

    make = unset_fake_temporarily()(expert_parallel.ExpertParallel.__init__)
    with (
        mock.patch.object(expert_parallel._LocalExperts, "__call__", note_choices),
        mock.patch.object(expert_parallel, "rows_by_rank", rows_by_rank),
        mock.patch.object(expert_parallel.ExpertParallel, "__init__", make),
    ):
        yield
    expert_parallel.experts_mesh.cache_clear()  # the next case has other process groups


@contextlib.contextmanager
def _without_values(sizes, kind):
    """Leaves out what needs values: reading and saving weights, and comparing the ranks' numbers of passes."""

    def weight_map(config):
        return SimpleNamespace(stored=SimpleNamespace(model=config), added=[])

    def load_module(weight_map, device, dtype):
        return CausalLM.load(weight_map.stored.model, device, dtype)

    def read(sharding, weight_map):
        return load_module(weight_map, fake_gpu.DEVICE, torch.float32), {}, None

    def add_adapters(*args, add=lora.add_adapters):
        # They are made on the device, since torch cannot move a module of fake tensors.
        with fake_gpu.DEVICE, mock.patch.object(torch.nn.Module, "to", lambda module, *args, **kwargs: module):
            return add(*args)

    with (
        fake_gpu.models_without_values(sizes, kind),
        mock.patch.object(CausalLM, "weight_map", weight_map),
        mock.patch.object(fsdp, "load_module", load_module),
        mock.patch.object(Sharding, "_read", read),
        mock.patch.object(lora, "add_adapters", add_adapters),
        mock.patch.object(fsdp, "Storage"),
        mock.patch.object(fsdp, "max_over_ranks", lambda passes: passes),
        mock.patch.object(routing, "_CHECKED_TOKENS", 2048),  # attention over fewer tokens reads values
        # A mesh of ranks is a tensor whose values matter.
        mock.patch.object(Sharding, "__init__", unset_fake_temporarily()(Sharding.__init__)),
        mock.patch.object(DeviceMesh, "_concatenate", staticmethod(unset_fake_temporarily()(DeviceMesh._concatenate))),
    ):
        yield
