"""What a policy sends to an engine: its checkpoint's names and values, in the dtypes of a loaded model."""

import asyncio
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlx.config.build import build
from rlx.config.layout import Device, Layout
from rlx.config.policies import PolicyConfig
from rlx.config.sections import LoraConfig, ModelConfig, OptimConfig
from rlx.generation.base import EngineCapabilities, checksums
from rlx.generation.weight_sync import WeightSync
from rlx.policy.client import PolicyClient
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.worker import InProcessHandle
from tests.support.checkpoints import FAMILIES, load_stored, save_checkpoint
from tests.support.policies import World, group


class Recorder:
    """An engine that keeps what it is sent."""

    def __init__(self):
        self.received = {}

    def load_weights(self, update):
        bucket = update.buckets[0].open(torch.device("cpu"))
        assert not bucket.keys() & self.received.keys()
        self.received |= {name: tensor.clone() for name, tensor in bucket.items()}
        return [checksums(bucket)]


async def sent_by(policy, checkpoint=True, colocated=False):
    """What each engine gets: one beside each rank, or a single one that the first rank serves."""
    places = [Device(rank, None) for rank in range(len(policy.ranks.handles))]
    layout = Layout(places, [[place] for place in (places if colocated else places[:1])], colocated)
    recorders = [Recorder() for _ in layout.replicas]
    sync = WeightSync(policy, layout, EngineCapabilities("", checkpoint), "shared", Path.cwd(), 0.02)
    await sync.send({index: InProcessHandle("engine", recorder) for index, recorder in enumerate(recorders)}, True)
    return [recorder.received for recorder in recorders]


def sent_by_one_rank(folder, checkpoint=True, **model):
    async def main():
        ranks = WorkerGroup()
        ranks.handles[0] = InProcessHandle("rank", TrainingWorker(0, 1, "cpu"))
        context = {"model": ModelConfig(name=folder, **model), "optim": OptimConfig(), "seed": 0, "device": "cpu"}
        [sent] = await sent_by(await PolicyClient.start(ranks, partial(build, PolicyConfig(), **context)), checkpoint)
        await ranks.close()
        return sent

    return asyncio.run(main())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return cache(lambda family: save_checkpoint(tmp_path_factory.mktemp(family), family))


def assert_is_checkpoint(sent, folder, dtype=torch.float32):
    """Routing biases are never rounded, nor is what transformers keeps in float32, which depends on its version."""
    load_stored(folder, dtype).save_pretrained("loaded")
    loaded = load_file("loaded/model.safetensors")
    expected = {
        name: tensor if name.endswith("e_score_correction_bias") else tensor.to(loaded[name].dtype)
        for name, tensor in load_file(Path(folder, "model.safetensors")).items()
    }
    assert sent.keys() == expected.keys()
    torch.testing.assert_close(sent, expected, rtol=0, atol=0)  # which compares the dtypes too


@pytest.mark.parametrize("family", FAMILIES)
def test_one_rank_sends_the_checkpoint(stored, family):
    assert_is_checkpoint(sent_by_one_rank(stored(family), dtype="bfloat16"), stored(family), torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "target"), [("glm4_moe", "q_proj"), ("nemotron_h", "v_proj"), ("hrm_text", "v_proj")]
)
def test_new_adapters_leave_the_checkpoint_as_it_is(stored, family, target):
    assert_is_checkpoint(sent_by_one_rank(stored(family), lora=LoraConfig(rank=2, targets=[target])), stored(family))


def test_the_embedded_engine_is_sent_the_dtypes_that_transformers_loads(stored):
    """This fails if transformers drops `_keep_in_fp32_modules_strict`, or changes its meaning."""
    loaded = dict(load_stored(stored("ernie4_5_moe"), torch.bfloat16).named_parameters())
    assert {tensor.dtype for tensor in loaded.values()} == {torch.bfloat16, torch.float32}
    sent = sent_by_one_rank(stored("ernie4_5_moe"), checkpoint=False, dtype="bfloat16")
    torch.testing.assert_close(sent, loaded, rtol=0, atol=0)


@pytest.fixture(scope="module")
def world():
    started = {}

    def start(backend, ranks):
        if (backend, ranks) not in started:
            started[backend, ranks] = World(ranks)
        return started[backend, ranks]

    yield start
    for ranks in started.values():
        ranks.close()


def case(backend, family, mark, ranks=2, **layout):
    marks = [pytest.mark.xdist_group(f"weights-{backend}"), *([getattr(pytest.mark, mark)] if mark else [])]
    return pytest.param(backend, family, ranks, layout, marks=marks, id="-".join([backend, family, *layout]))


@pytest.mark.system
@pytest.mark.parametrize(
    ("backend", "family", "ranks", "layout"),
    [
        case("fsdp", "glm4_moe", None),
        case("fsdp", "nemotron_h", None),
        case("fsdp", "glm4_moe", "matrix", cpu_offload=True),
        case("fsdp", "glm4_moe", "matrix", tensor_parallel=2),
        *(case("fsdp", family, "matrix") for family in ("deepseek_v3", "minimax_m2", "gpt_oss", "llama")),
        case("fsdp", "glm4_moe", "matrix", expert_parallel=2),
        case("automodel", "glm4_moe", "system"),
        case("automodel", "nemotron_h", "matrix", expert_parallel=2),
        *(case("automodel", family, "matrix") for family in ("deepseek_v3", "llama")),
        case("megatron", "qwen3_moe", "system", expert_parallel=2),
        case("megatron", "llama", "system", pipeline_parallel=2),
        case("megatron", "llama", "matrix", tensor_parallel=2),
        case("megatron", "glm4_moe", "matrix", pipeline_parallel=2),
        case("megatron", "deepseek_v3", "matrix", tensor_parallel=2),
        case("megatron", "qwen3_moe", "matrix", ranks=4, tensor_parallel=2, expert_parallel=2),
    ],
)
def test_several_ranks_send_the_checkpoint(world, stored, backend, family, ranks, layout):
    ranks = world(backend, ranks)
    policy = ranks.policy(stored(family), backend, model={"dtype": "bfloat16"}, **layout)
    ranks.step(policy, group([5, 6, 7], [[8, 9], [10]]), lr=0.0)  # a pass must leave nothing rounded or renamed
    for colocated in (False, True):
        for sent in ranks.run(sent_by(policy, colocated=colocated)):
            assert_is_checkpoint(sent, stored(family), torch.bfloat16)


@pytest.mark.system
@pytest.mark.xdist_group("weights-megatron")
@pytest.mark.parametrize(
    ("ranks", "senders", "layout"),
    [
        (2, [0], {"expert_parallel": 2}),
        (2, [1], {"pipeline_parallel": 2}),
        pytest.param(4, [0], {"pipeline_parallel": 2, "expert_parallel": 2}, marks=pytest.mark.matrix),
        pytest.param(4, [0, 1, 3], {"tensor_parallel": 2, "expert_parallel": 2}, marks=pytest.mark.matrix),
    ],
)
def test_megatron_gathers_only_to_the_senders_and_no_stack_of_experts(world, stored, ranks, senders, layout):
    checkpoint = load_file(Path(stored("qwen3_moe"), "model.safetensors"))
    ranks = world("megatron", ranks)
    policy = ranks.policy(stored("qwen3_moe"), "megatron", **layout)
    by_rank = ranks.run(policy.ranks.call("gather_and_measure", policy.model_id, senders))
    whole = sum(tensor.nbytes for tensor in checkpoint.values())
    for rank, (tensors, storage_bytes, received) in enumerate(by_rank):
        if rank in senders:
            np.testing.assert_equal(tensors, {name: tensor.numpy() for name, tensor in checkpoint.items()})
            assert storage_bytes == {name: tensor.nbytes for name, tensor in checkpoint.items()}
            assert 0 < received < whole if rank == senders[0] else received == whole
        else:
            assert (tensors, received) == ({}, 0)
