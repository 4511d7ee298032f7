"""The stages of a weight sync overlap. Each test would wait for ever if they ran in turn."""

import asyncio
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rlx.cluster.nodes import LOOPBACK, Machine
from rlx.config.engines import SglangConfig
from rlx.config.layout import Device, Layout
from rlx.config.sections import ModelConfig
from rlx.errors import BroadcastError, RunError
from rlx.generation.base import DeviceSharing, EngineCapabilities, checksums
from rlx.generation.broadcast import BroadcastReceiver, BroadcastSender
from rlx.generation.receiving import Receiver, encode_message
from rlx.generation.sglang.engine import SglangEngine
from rlx.generation.weight_sync import WeightSync
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.worker import InProcessHandle

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", Machine.here(LOOPBACK, []).interface)


class Backend:
    """It has a bucket of each of these sizes, and counts those that it has gathered."""

    def __init__(self, sizes):
        self.sizes, self.gathered = sizes, 0

    async def start(self):
        pass

    async def weights(self, *_):
        for number, size in enumerate(self.sizes):
            self.gathered += 1
            yield {str(number): torch.full((size,), number, dtype=torch.uint8)}

    async def close(self):
        pass


def sync(backend, load_weights, transport, gpu=None, colocated=True):
    """With a `gpu`, the driver takes the tensors for a GPU's. A bucket has 1,024 bytes."""

    async def main():
        ranks, place = WorkerGroup(), Device(0, gpu)
        ranks.handles[0] = InProcessHandle("rank", TrainingWorker(0, 1, "cpu"))
        await ranks.call("start", lambda: backend)
        policy, layout = SimpleNamespace(model_id=0, ranks=ranks), Layout([place], [[place]], colocated)
        weight_sync = WeightSync(policy, layout, EngineCapabilities(""), transport, Path.cwd(), 2**-10)
        engine = InProcessHandle("engine", SimpleNamespace(load_weights=load_weights))
        try:
            await asyncio.wait_for(weight_sync.send({0: engine}, False), 30)
        finally:
            await ranks.close()

    asyncio.run(main())


@pytest.mark.parametrize("transport", ["shared", "collective", "files"])
def test_the_next_bucket_is_gathered_while_an_engine_takes_one(transport):
    backend, receiver, seen = Backend([100] * 4), Receiver(), []

    async def next_is_gathered():
        while backend.gathered < min(len(seen) + 2, 4):
            await asyncio.sleep(0.001)

    async def load_weights(update):
        if not update.first:  # a broadcast's group forms before anything else
            await next_is_gathered()
        bucket = await asyncio.to_thread(receiver.fetch, update.buckets[0], CPU, update.receiver)
        await next_is_gathered()
        seen.append((int(bucket[str(len(seen))][0]), backend.gathered))
        return [checksums(bucket)]

    sync(backend, load_weights, transport)
    receiver.close()
    assert seen == [(0, 2), (1, 3), (2, 4), (3, 4)]  # and no further ahead, which would take more memory


def test_a_gpu_gathers_nothing_while_it_holds_a_tensor_that_is_larger_than_a_bucket():
    backend, gathered = Backend([100, 2000, 2000, 100]), []

    async def load_weights(update):
        await asyncio.sleep(0.02)
        gathered.append(backend.gathered)
        return [checksums(update.buckets[0].open(CPU))]

    sync(backend, load_weights, "direct", gpu=0)
    assert gathered == [2, 2, 3, 4]


@pytest.mark.parametrize(("gpu", "colocated", "frees"), [(0, True, True), (0, False, False), (None, True, False)])
def test_ranks_hand_the_buckets_memory_back_to_engines_on_their_gpus(monkeypatch, gpu, colocated, frees):
    calls = []
    for method in ("end_sync", "free_memory"):
        monkeypatch.setattr(TrainingWorker, method, lambda _, method=method: calls.append(method))
    sync(Backend([100]), lambda update: [checksums(update.buckets[0].open(CPU))], "direct", gpu, colocated)
    assert calls == (["end_sync", "free_memory"] if frees else ["end_sync"])


def test_a_broadcast_that_breaks_off_without_a_death_is_tried_once_more():
    firsts = []

    def load_weights(update):
        firsts.append(update.first)
        raise BroadcastError("no route")

    with pytest.raises(RunError, match="broke off twice, although no engine died"):
        sync(Backend([100] * 2), load_weights, "collective")
    assert firsts == [True, True]


def test_a_worker_loads_one_bucket_while_the_next_arrives():
    sender, receiver, loaded = BroadcastSender(LOOPBACK, "cpu"), Receiver(), []
    has_left = [threading.Event(), threading.Event()]

    def load(pairs):
        assert has_left[1].wait(30)
        loaded.extend(name for name, _ in pairs)

    async def send(number):
        sender.release()
        message = encode_message(sender.pack({str(number): torch.ones(5)}), 0)
        receiving = asyncio.create_task(asyncio.to_thread(receiver.receive, message, CPU, load))
        await sender.begin_sending()
        assert await sender.finish_sending() is None
        has_left[number].set()
        await receiving

    sender.connect(1)
    for number in range(2):
        asyncio.run(send(number))
    assert loaded == ["0"]
    receiver.receive(encode_message(None, 0), CPU, load)
    assert loaded == ["0", "1"]
    sender.close()


def test_an_external_engine_on_a_gpu_holds_a_tensor_that_is_larger_than_a_bucket_alone(monkeypatch):
    receiver, events, begin = Receiver(), [], BroadcastReceiver.begin

    def noting_begin(self, handle, *arguments, **options):
        events.extend(f"begin {name}" for name in handle.messages[0].entries)
        return begin(self, handle, *arguments, **options)

    def load(pairs):
        events.extend(f"load {name}" for name, _ in pairs)

    async def receive(messages):
        return [await asyncio.to_thread(receiver.receive, messages[0], CPU, load)]

    monkeypatch.setattr(BroadcastReceiver, "begin", noting_begin)
    monkeypatch.setattr(
        "rlx.generation.weight_sync.sender_factory", lambda *_: partial(BroadcastSender, LOOPBACK, "cpu")
    )
    engine = SglangEngine(
        SglangConfig(), model=ModelConfig("unused"), device="cpu", shared=None, sharing=DeviceSharing()
    )
    engine.begin_update, engine.receive = mock.AsyncMock(), receive
    sync(Backend([100, 2000, 2000, 100, 100]), engine.load_weights, "collective", gpu=0)
    receiver.close()
    assert ", ".join(events) == "begin 0, load 0, begin 1, load 1, begin 2, load 2, begin 3, begin 4, load 3"


def test_a_large_tensor_goes_from_its_own_memory_into_the_engines_weight():
    sender, receiver = BroadcastSender(LOOPBACK, "cpu"), Receiver()
    bucket = {name: torch.rand(2**19) for name in ("alike", "other_dtype")}
    weights = {"alike": torch.zeros(2**19), "other_dtype": torch.zeros(2**19, dtype=torch.float64)}

    async def main():
        handle = sender.pack(bucket)
        bucket["alike"].add_(1)  # which a copy would miss
        receiving = asyncio.create_task(asyncio.to_thread(receiver.fetch, handle, CPU, 0, weights.get))
        await sender.begin_sending()
        await sender.finish_sending()
        return await receiving

    sender.connect(1)
    torch.testing.assert_close(asyncio.run(main()), bucket, rtol=0, atol=0)
    assert torch.equal(weights["alike"], bucket["alike"])
    assert not weights["other_dtype"].any()
    sender.close()
