"""Deltas are exact and small, and an engine is sent one only if it has the baseline."""

import asyncio
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from rlx.cluster.nodes import LOOPBACK, Machine
from rlx.config.build import build
from rlx.config.engines import GenerationConfig
from rlx.config.layout import Device, Layout
from rlx.config.policies import PolicyConfig
from rlx.config.sections import LoraConfig, ModelConfig, OptimConfig
from rlx.errors import RunError
from rlx.generation import delta_coding
from rlx.generation.base import EngineCapabilities
from rlx.generation.torch.engine import TorchEngine
from rlx.generation.weight_sync import WeightSync
from rlx.policy.client import PolicyClient
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.worker import InProcessHandle
from rlx.records import Batch
from tests.support.policies import group, weighted_sum
from tests.support.runs import metrics


def raw(tensor):
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64, torch.uint8])
@pytest.mark.parametrize("places", [[], [0], [254, 255, 510, 511, 1021], [999, 1000, 4998], range(0, 4999, 7)])
def test_a_delta_takes_a_byte_and_a_value_for_each_change(dtype, places, device, monkeypatch):
    monkeypatch.setattr(delta_coding, "_CHUNK", 500)
    old = (torch.arange(4999) % 100).to(dtype)
    new = old.clone()
    new[list(places)] += 1
    distances, values = delta_coding.encode(old, new.to(device))
    skips = sum(distance // 255 for distance in np.diff([0, *places]))
    assert (distances.nbytes, values.nbytes) == (len(places) + skips, len(places) * dtype.itemsize)
    delta_coding.patch(patched := old.to(device, copy=True), distances, values)
    assert raw(patched) == raw(new)
    assert delta_coding.whole_checksum(patched) == delta_coding.whole_checksum(new)
    assert (delta_coding.whole_checksum(old) == delta_coding.whole_checksum(new)) == (not places)


def test_values_are_compared_by_their_bits():
    old = torch.tensor([0.0, torch.nan, 1.0, 1.0, 1.0, 1.0]).bfloat16()
    new = torch.tensor([-0.0, torch.nan, torch.nan, 1.0, 1.0, 1.0]).bfloat16()
    distances, values = delta_coding.encode(old, new)
    assert distances.tolist() == [0, 2]
    delta_coding.patch(old, distances, values)
    assert raw(old) == raw(new)


def test_a_tensor_that_has_mostly_changed_has_no_delta():
    assert delta_coding.encode(torch.zeros(99).bfloat16(), torch.ones(99).bfloat16()) is None


class Pair:
    """A policy and two embedded engines in this process, joined by a real broadcast."""

    def __init__(self, model, host_collectives=None):
        self.run, self._model = asyncio.Runner().run, model
        self._worker, self._ranks = TrainingWorker(0, 1, "cpu"), WorkerGroup()
        self._ranks.handles[0] = InProcessHandle("rank", self._worker)
        backend = partial(build, PolicyConfig(), model=model, optim=OptimConfig(), seed=0, device="cpu")
        self._policy = self.run(PolicyClient.start(self._ranks, backend))
        self.engines, self._handles = {}, {}
        for index in range(2):
            self.restart(index)
        layout = Layout([Device(0, None)], [[Device(1, None)]] * 2, False)
        capabilities = EngineCapabilities("", host_collectives=host_collectives)
        self._sync = WeightSync(self._policy, layout, capabilities, "delta", Path.cwd(), 0.02)

    def restart(self, index):
        self.engines[index] = TorchEngine(GenerationConfig(), model=self._model, device="cpu", shared=None)
        self._handles[index] = InProcessHandle(f"engine {index}", self.engines[index])
        self.run(self.engines[index].start())

    def step(self):
        self.run(self._policy.accumulate(Batch(group([5, 6, 7], [[8, 9], [10]])), weighted_sum))
        self.run(self._policy.step(1e-6))

    def sync(self, *indices, slept=False):
        """Return the bytes that it took, once these engines are known to have the policy's very bits."""
        before = self._sync.bytes_sent
        self.run(self._sync.send({index: self._handles[index] for index in indices}, slept))
        expected = self.run(self._weights())
        for index in indices:
            assert {name: raw(self.engines[index].model.module.get_parameter(name)) for name in expected} == expected
        return self._sync.bytes_sent - before

    def close(self):
        for handle in (*self._handles.values(), self._ranks):
            self.run(handle.close())

    async def _weights(self):
        buckets = self._worker._policies[0].weights(2**30, "all")
        return {name: raw(tensor) async for bucket in buckets for name, tensor in bucket.items()}


@pytest.fixture
def start(tiny, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", Machine.here(LOOPBACK, []).interface)
    pairs = []

    def start(host_collectives=None, **model):
        pairs.append(Pair(ModelConfig(name=tiny(), dtype="bfloat16", **model), host_collectives))
        return pairs[-1]

    yield start
    for pair in pairs:
        pair.close()


def test_after_a_dense_sync_only_changes_travel(start):
    pair = start()
    whole = pair.sync(0, 1)
    assert whole == sum(parameter.nbytes for parameter in pair.engines[0].model.module.parameters())
    for _ in range(2):
        pair.step()
        assert 0 < pair.sync(0, 1) < whole / 5
    assert pair.sync(0, 1) == 0
    assert pair.sync(0, 1, slept=True) == whole


def test_adapters_are_merged_before_they_are_compared(start):
    pair = start(lora=LoraConfig(rank=2))
    whole = pair.sync(0, 1)
    pair.step()
    assert 0 < pair.sync(0, 1) < whole / 5


def test_a_restarted_engine_gets_all_weights_and_the_others_keep_their_baseline_if_it_stands(start):
    pair = start()
    whole = pair.sync(0, 1)
    pair.restart(1)
    assert pair.sync(1) == whole
    pair.step()
    assert pair.sync(0, 1) < whole / 5
    pair.step()  # which the first engine does not hear of before the second has restarted
    pair.restart(1)
    assert (pair.sync(1), pair.sync(0, 1), pair.sync(0, 1)) == (whole, whole, 0)


def test_one_wrong_value_in_an_engine_is_found_and_the_next_sync_is_dense(start):
    pair = start()
    whole = pair.sync(0, 1)
    pair.engines[1].model.module.get_parameter("model.norm.weight").data[3] += 1
    pair.step()
    with pytest.raises(RunError, match=r"in engine 1 differ from the policy's, such as model\.norm\.weight"):
        pair.sync(0, 1)
    assert pair.sync(0, 1) == whole


def test_deltas_go_through_files_between_two_versions_of_gloo(start, caplog):
    pair = start("gloo of torch 1.0")
    assert "Deltas travel through files" in caplog.text
    whole = pair.sync(0, 1)
    assert pair.sync(0, 1) == 0
    pair.step()
    assert 0 < pair.sync(0, 1) < whole / 5
    assert not list(Path().glob("weights-*"))


@pytest.mark.system
def test_a_run_with_deltas_samples_what_a_dense_one_does_also_after_a_resume(rlx, small):
    arguments = [*small, "model.dtype=bfloat16", "optim.lr=1e-6", "checkpoint.every=1"]
    rlx(*arguments, "cluster.weight_sync=files", "run.dir=dense")
    rlx(*arguments, "cluster.weight_sync=delta", "run.steps=2")
    rlx(*arguments, "cluster.weight_sync=delta")
    for found, expected in zip(metrics("run"), metrics("dense"), strict=True):
        assert 0 < found["sync/bytes"] < expected["sync/bytes"] / 5
        assert found["train/logprob_error"] == expected["train/logprob_error"]
