"""How ranks and engines divide a GPU's memory. A CPU stands in for a GPU of a given size."""

import json
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from rlx.builder.engines import EngineStarter
from rlx.builder.ranks import GpuMemory
from rlx.generation.torch.engine import TorchEngine
from rlx.policy.offload import HostMemory
from tests.support.models import load_plain, make_tokenizer
from tests.support.runs import assert_same_run, metrics
from tests.support.stages import stage

pytestmark = pytest.mark.system  # nearly all of these are whole runs

GIB = 2**30


@pytest.fixture
def gpu(monkeypatch):
    """Runs take their device for a GPU with so many free bytes, of 80 GiB. Returns what the engines are told."""
    placements, real = [], TorchEngine.__init__

    def start_engine(self, *args, sharing, **kwargs):
        placements.append(sharing)
        real(self, *args, sharing=sharing, **kwargs)

    def with_free(size):
        async def measure(ranks, device):
            return GpuMemory(size, 80 * GIB)

        monkeypatch.setattr("rlx.builder.build.measure_gpus", measure)
        monkeypatch.setattr(TorchEngine, "__init__", start_engine)
        return placements

    return with_free


@pytest.fixture
def in_bfloat16(tiny):
    """As `tiny`, but stored as published models are. A CPU would just map a float32 file, and have nothing to move."""

    def folder(family, **overrides):
        load_plain(tiny(family, **overrides)).bfloat16().save_pretrained(family)
        make_tokenizer().save_pretrained(family)
        return family

    return folder


def chosen(step):
    return json.loads(Path(f"run/checkpoints/step_{step}/state.json").read_text())["micro_batches"]["models"]["policy"]


def test_the_choice_follows_free_memory_and_a_resume_keeps_it(rlx, small, gpu):
    placements = gpu(79 * GIB)
    output = rlx(*small, "run.steps=1")
    assert "The policy takes micro-batches of 16,384 tokens" in output
    assert "host memory" not in output
    assert 0.8 < placements[-1].memory_share < 0.85
    first = chosen(1)

    gpu(GIB * 3 // 2 + 30 * 2**20)  # another program has taken nearly all
    rlx(*small, "run.steps=2")
    assert chosen(2) == first
    assert placements[-1].memory_share < 0.02

    rlx(*small, "run.steps=3", "policy.activation_checkpointing=false")
    assert chosen(3)["tokens"] < first["tokens"]
    assert chosen(3)["recompute_above"] is None


@pytest.mark.parametrize("name", ["distill", pytest.param("ppo", marks=pytest.mark.matrix)])
def test_a_run_whose_ranks_leave_the_device_while_the_engine_samples_is_the_same_run(
    rlx, tiny, in_bfloat16, gpu, monkeypatch, device, on_device, name
):
    run = [*stage(name, in_bfloat16), on_device, "model.dtype=bfloat16", "run.steps=2"]
    run += ["algorithm.kl_coef=0.1", "checkpoint.every=1", "run.validate_every=1"]
    if name == "ppo":  # with a reward model, which must stay
        AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1).bfloat16().save_pretrained("rm")
        make_tokenizer().save_pretrained("rm")
        run += ["rewards.taste.model=rm"]
    if device == "cpu":
        gpu(79 * GIB)
    rlx(*run, "run.dir=staying")

    hosts, real_offload, real_generate = set(), HostMemory.offload, TorchEngine.generate

    def offload(self, *args, **kwargs):
        if freed := real_offload(self, *args, **kwargs):
            hosts.add(self)
        return freed

    async def generate(self, request):
        assert hosts
        assert all(host.is_offloaded for host in hosts)
        return await real_generate(self, request)

    monkeypatch.setattr("rlx.config.memory.estimate.must_offload", lambda *_: True)
    monkeypatch.setattr(HostMemory, "offload", offload)
    monkeypatch.setattr(TorchEngine, "generate", generate)
    assert "to host memory" in rlx(*run)
    assert len(hosts) == 3  # the policy, its reference, and the teacher or the critic
    if device == "cpu":
        assert_same_run("run", "staying")
    else:  # where sums are taken in any order, and only the first step samples the same
        found, expected = metrics("run"), metrics("staying")
        assert found[1]["train/grad_norm"] == pytest.approx(expected[1]["train/grad_norm"], rel=2e-2)
        assert found[2]["train/logprob_error"] < 0.06


@pytest.mark.matrix
def test_so_it_is_with_sharded_ranks_and_an_engine_in_another_process(rlx, small, gpu, monkeypatch):
    gpu(79 * GIB)
    monkeypatch.setattr(EngineStarter, "_waits_for_models", lambda _: True)  # as on GPUs
    run = [*small, "policy.workers=2", "generation.replicas=1", "algorithm.kl_coef=0.1", "checkpoint.every=1"]
    rlx(*run, "run.dir=staying")
    monkeypatch.setattr("rlx.config.memory.estimate.must_offload", lambda *_: True)
    rlx(*run, "run.steps=1")
    assert "to host memory" in rlx(*run)  # resumed from a checkpoint that was written from there
    assert_same_run("run", "staying")


def test_free_memory_is_measured_after_the_reward_process_has_imported_its_modules(rlx, small, monkeypatch):
    note = "import os, pathlib\npathlib.Path(f'imported-{os.getpid()}').touch()\n"
    Path("loads_a_model.py").write_text(note + "def score(completion, row):\n    return 1.0\n")
    importers = []

    async def measure(ranks, device):
        importers.extend(Path().glob("imported-*"))

    monkeypatch.setattr("rlx.builder.build.measure_gpus", measure)
    rlx(*small, "env.reward=loads_a_model.score", "run.steps=1")
    assert len(importers) == 2  # the driver and the reward process
