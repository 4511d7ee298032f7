"""An engine that dies or freezes inside a broadcast is replaced, and no other process goes with it."""

import asyncio
import itertools
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest

from rlx.config.build import build
from rlx.config.layout import Device, Layout
from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.generation.broadcast import BroadcastSender
from rlx.generation.pool import EnginePool
from rlx.generation.weight_sync import WeightSync
from rlx.policy.client import PolicyClient
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.records import Request, Sampling
from tests.support.engines import PROMPT, SIZES, Rig, gap
from tests.support.gpus import node_with
from tests.support.models import load_plain
from tests.support.sync import FragileEngine

ENGINES = 3  # so that gloo has one of them pass the bytes on to another


class Cluster:
    """A rank and the engines, each in a process that the stall watch would kill."""

    def __init__(self, folder, device):
        self.folder, self._device = folder, device
        self.started = []  # the engines, with their replacements
        self._stall_timeout = 30 if device == "cuda" else 6
        self._node = node_with(1 + ENGINES, device)

    async def start(self):
        self.ranks = WorkerGroup()
        starters = [partial(self._start_engine, index) for index in range(ENGINES)]
        self.pool = EnginePool(starters, max_restarts=100, affinity=1)
        self._policy, self._capabilities = await asyncio.gather(self._start_policy(), self.pool.start())

    def new_sync(self):
        places = [Device(0, gpu if self._device == "cuda" else None) for gpu in range(1 + ENGINES)]
        layout = Layout(places[:1], [[place] for place in places[1:]], False)
        return WeightSync(self._policy, layout, self._capabilities, "collective", Path(), 0.02, self._stall_timeout)

    async def close(self):
        await self.pool.close()
        await self.ranks.close()

    async def _start_policy(self):
        self.ranks.handles[0] = await self._start_process("rank", partial(TrainingWorker, 0, 1, self._device), 0)
        context = {"model": ModelConfig(name=self.folder, dtype="float32"), "optim": OptimConfig(), "seed": 0}
        return await PolicyClient.start(self.ranks, partial(build, PolicyConfig(), device=self._device, **context))

    async def _start_engine(self, index):
        self.started.append(engine := await self._start_process(f"engine {index}", FragileEngine, 1 + index))
        return engine

    def _start_process(self, name, factory, gpu):
        gpus = [gpu] * (self._device == "cuda")
        return self._node.start(name, factory, stall_timeout=self._stall_timeout, gpus=gpus)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def cluster(request, tiny):
    with asyncio.Runner() as runner:
        cluster = Cluster(tiny(), request.param)
        cluster.run = lambda work: runner.run(asyncio.wait_for(work, 200))
        try:
            cluster.run(cluster.start())
            yield cluster
        finally:
            cluster.run(cluster.close())


def fault(victim, bucket, moment, how, mark="matrix"):
    return pytest.param(victim, bucket, moment, how, marks=getattr(pytest.mark, mark))


@pytest.mark.system
@pytest.mark.xdist_group("sync-faults")
@pytest.mark.parametrize(
    ("victim", "bucket", "moment", "how"),
    [
        fault(0, 3, "before", "SIGKILL", "system"),
        fault(0, 1, "before", "SIGKILL"),  # while the group forms
        fault(2, 3, "during", "SIGKILL"),
        fault(0, 3, "before", "SIGSTOP"),
        fault(1, 1, "before", "SIGSTOP"),
        fault(2, 3, "during", "SIGSTOP"),
        fault(0, 3, "before", "block"),  # as when only a worker inside vLLM has frozen
    ],
)
def test_only_the_engine_that_fails_in_a_broadcast_is_replaced(cluster, victim, bucket, moment, how):
    async def main():
        before = {engine.name: engine for engine in cluster.started if engine.alive}
        failing = before.pop(f"engine {victim}")
        await failing.call("fail", bucket, moment, how)
        await cluster.pool.update(cluster.pool.version + 1, cluster.new_sync().send)
        assert not failing.alive
        assert all(process.alive for process in (*before.values(), cluster.ranks.handles[0]))
        received = [await engine.call("weights") for engine in before.values()]
        while sum(engine.alive for engine in cluster.pool._up_to_date.values()) < ENGINES:
            await asyncio.sleep(0.05)
        return str(await failing.death()), [*received, await cluster.started[-1].call("weights")]

    death, received = cluster.run(main())
    assert {"SIGKILL": "signal 9", "SIGSTOP": "no sign of life", "block": "alive but blocked"}[how] in death
    expected = {name: tensor.detach().numpy() for name, tensor in load_plain(cluster.folder).named_parameters()}
    for weights in received:
        np.testing.assert_equal(weights, expected)


@pytest.mark.matrix
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("name", "workers", "title"),
    [("vllm", 1, "VLLM::Engine"), ("vllm", 2, "VLLM::Worker"), ("sglang", 1, "sglang::sched")],
)
def test_an_engine_whose_own_worker_dies_in_a_broadcast_is_replaced(tiny, tmp_path, monkeypatch, name, workers, title):
    real, calls = BroadcastSender.begin_sending, itertools.count(1)
    folders = [tiny(seed=seed, **SIZES) for seed in range(2)]
    rig = Rig(name, folders, tmp_path, tensor_parallel=workers)

    async def begin_sending(self):
        if next(calls) == 4:
            children = psutil.Process().children(recursive=True)
            [child for child in children if child.name().startswith(title)][-1].kill()
        await real(self)

    monkeypatch.setattr(BroadcastSender, "begin_sending", begin_sending)
    try:
        rig.run(rig.update(1, "collective"))
        [completion] = rig.run(rig.generate(request := Request(PROMPT, Sampling(6), 0)))
    finally:
        rig.close()
    assert next(calls) > 5
    assert gap(load_plain(folders[1]), request, completion).max() < rig.tolerance
