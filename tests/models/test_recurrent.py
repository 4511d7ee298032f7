"""Recurrent mixers over forests: how they are cut into runs, what is shared, and which kernels are called."""

import asyncio
import functools
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from rlx.config.policies import WITHOUT_CLASSIFIER
from rlx.config.sections import LoraConfig
from rlx.errors import UserError
from rlx.models.forest import grow_forest
from rlx.models.head import Head
from rlx.models.pretrained import has_experts
from rlx.models.recurrent import check, mixers, operations
from rlx.models.recurrent import forest as recurrent_forest
from rlx.models.recurrent.operations import GatedDelta
from rlx.models.recurrent.runs import cut_into_runs
from rlx.models.untiled_head import UntiledHead
from rlx.records import Batch
from tests.generation.test_torch_engine import run
from tests.policy.test_one_rank import assert_plain_gradient, start, train
from tests.support.engines import gap, mixed_requests
from tests.support.forests import random_samples, random_sequences
from tests.support.models import HYBRID_FAMILIES, PATH_FAMILIES, QUICK_HYBRIDS, load_plain, marked_slow
from tests.support.policies import group, plain_backward
from tests.support.runs import ROOT


@pytest.mark.parametrize("shortest_fork", [1, 5, math.inf])
def test_a_run_and_those_before_it_are_a_path_from_a_root_and_every_node_is_in_one(shortest_fork):
    for seed in range(20):
        forest = grow_forest(random_sequences(np.random.default_rng(seed), 12))
        paths = {tuple(path[:length]) for path in forest.paths for length in range(1, len(path) + 1)}
        before, covered = {}, set()
        for level in cut_into_runs(forest.parents(), shortest_fork):
            for each in (each for batch in level for each in batch.runs):
                before[each.nodes[-1]] = (*(before[each.source] if each.level else ()), *each.nodes)
                assert before[each.nodes[-1]] in paths
                covered.update(each.nodes)
        assert covered == set(range(len(forest)))


def test_one_long_answer_does_not_pad_the_short_ones():
    forest = grow_forest([np.array([1] * 50 + [2 + n] * (4000 if n == 0 else 100), np.int32) for n in range(32)])
    shapes = [batch.shape for level in cut_into_runs(forest.parents(), 32) for batch in level]
    assert shapes == [(1, 50), (1, 4000), (31, 100)]


@pytest.mark.parametrize("family", marked_slow([*HYBRID_FAMILIES, *PATH_FAMILIES], but=QUICK_HYBRIDS))
@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradient_is_the_plain_one_when_every_branch_forks(tiny, device, monkeypatch, family, recompute):
    monkeypatch.setattr(recurrent_forest, "SHORTEST_FORK", 1)
    policy = start(tiny(family), device, activation_checkpointing=recompute)
    assert policy.model.mixing == ("forked" if family in HYBRID_FAMILIES else "along paths")
    assert isinstance(policy.model.head, Head)
    assert_plain_gradient(policy, load_plain(tiny(family)), random_samples(np.random.default_rng(0), 6))


@pytest.mark.parametrize("family", marked_slow(["qwen3_5_text", "nemotron_h"], but=["qwen3_5_text"]))
def test_so_it_is_for_branches_of_many_chunks(tiny, device, family):
    folder = tiny(family, max_position_embeddings=2048)
    samples = random_samples(np.random.default_rng(0), 3, branch=200)
    assert_plain_gradient(start(folder, device), load_plain(folder), samples)


def test_a_shared_prompt_is_scanned_once(tiny, monkeypatch):
    policy, scan, shapes = start(tiny("qwen3_5_text")), GatedDelta.__call__, []

    def counting(self, inputs, state):
        shapes.append(tuple(inputs[0].shape[:2]))
        return scan(self, inputs, state)

    monkeypatch.setattr(GatedDelta, "__call__", counting)
    asyncio.run(policy.score(Batch(group([7] * 100, [[10 + sample] * 10 for sample in range(4)]))))
    assert shapes == [(1, 100), (4, 9)] * 2


def test_a_mixer_that_rlx_would_fork_wrongly_runs_along_paths(tiny, monkeypatch, caplog):
    scan = GatedDelta.__call__
    monkeypatch.setattr(GatedDelta, "__call__", lambda self, inputs, state: scan(self, inputs, None))
    policy = start(tiny("qwen3_5_text"))
    assert policy.model.mixing == "along paths"
    assert "cannot fork the state" in caplog.text
    assert_plain_gradient(policy, load_plain(tiny("qwen3_5_text")), random_samples(np.random.default_rng(0), 4))


def test_a_wrong_decoding_step_is_found_out_at_load(tiny, monkeypatch):
    step = GatedDelta.step
    monkeypatch.setattr(GatedDelta, "step", lambda self, inputs, state: step(self, inputs, state.clone()))
    assert not start(tiny("qwen3_5_text")).model.decodes_in_batches


@pytest.mark.parametrize("family", ["bloom", "bart"])
def test_a_model_that_takes_no_forest_still_has_the_tiled_head(tiny, family):
    policy, heads = start(tiny(family)), []
    policy.model.module.get_output_embeddings().register_forward_hook(lambda *_: heads.append(1))
    assert_plain_gradient(policy, load_plain(tiny(family)), random_samples(np.random.default_rng(0), 3))
    assert not policy.model.takes_forests
    assert not heads


def test_a_model_whose_head_does_not_fit_still_takes_forests(tiny, monkeypatch, caplog):
    of = Head.of
    monkeypatch.setattr(Head, "of", lambda *args: replace(of(*args), scale=1.0))
    policy, plain = start(tiny("granite")), load_plain(tiny("granite"))
    assert isinstance(policy.model.head, UntiledHead)
    assert policy.model.decodes_in_batches
    assert "whole logits are held" in caplog.text
    assert_plain_gradient(policy, plain, random_samples(np.random.default_rng(0), 4))
    requests = mixed_requests()[:3]
    assert max(gap(plain, *pair).max() for pair in zip(requests, run(tiny("granite"), requests), strict=True)) < 1e-4


def test_the_plain_decoder_tells_positions_to_a_family_that_needs_them(tiny, monkeypatch, caplog):
    monkeypatch.setattr("rlx.models.causal_lm.CausalLM.decodes_in_batches", False)
    plain, requests = load_plain(tiny("bamba")), mixed_requests()[:3]
    assert max(gap(plain, *pair).max() for pair in zip(requests, run(tiny("bamba"), requests), strict=True)) < 1e-4
    assert "reads the whole sequence again" not in caplog.text


@pytest.mark.parametrize("family", marked_slow([*HYBRID_FAMILIES, *PATH_FAMILIES], but=["nemotron_h"]))
def test_lora_adapts_the_mixers_by_default_and_exports_what_it_scores(tiny, tmp_path, family):
    policy = start(tiny(family), model={"lora": LoraConfig(rank=2)})
    train(policy, range(1))
    asyncio.run(policy.export(tmp_path / "exported"))
    merged, base = load_plain(tmp_path / "exported"), dict(load_plain(tiny(family)).named_parameters())
    changed = [name for name, weight in merged.named_parameters() if not torch.equal(base[name], weight)]
    assert any("in_proj" in name or "linear_attn" in name for name in changed)
    samples = random_samples(np.random.default_rng(9), 4)
    found = torch.from_numpy(np.concatenate(asyncio.run(policy.score(Batch(samples))).values))
    torch.testing.assert_close(found, plain_backward(merged, samples), atol=1e-4, rtol=1e-4)


def test_a_dense_nemotron_is_not_taken_for_a_mixture():
    kinds = (["linear_attention", "mlp"], ["linear_attention", "moe"])
    assert [has_experts(transformers.NemotronHConfig(layers_block_type=layers)) for layers in kinds] == [False, True]


def test_the_families_that_the_dry_run_refuses_as_critics_have_no_classifier():
    for family in WITHOUT_CLASSIFIER:
        assert (
            type(transformers.AutoConfig.for_model(family))
            not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        )


def test_the_dry_run_refuses_what_a_hybrid_cannot_do(rlx, small, tiny):
    layout = ["policy.tensor_parallel=2", "policy.context_parallel=3", "policy.workers=6", "algorithm=ppo"]
    output = rlx(*small, f"model.name={tiny('nemotron_h')}", "dry_run=true", *layout, status=2)
    for reason in ("has no plan", "the 4 heads of the model's recurrent layers", "class for sequence classification"):
        assert reason in output


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(operations, "on_gpu", lambda device: True)
    check._say_missing.cache_clear()


def test_a_gpu_says_once_which_kernels_it_lacks(tiny, as_on_a_gpu, monkeypatch, caplog):
    monkeypatch.setattr(operations, "has_package", lambda package: False)
    for family in ("qwen3_5_text", "qwen3_5_text", "nemotron_h"):
        start(tiny(family))
    for name in ("flash-linear-attention", "causal-conv1d", "mamba-ssm"):
        assert caplog.text.count(f"{name} is not installed") == 1


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_gpu_without_kernels_recomputes_the_scans_and_keeps_the_gradient(tiny, as_on_a_gpu, monkeypatch, family):
    monkeypatch.setattr(operations, "has_package", lambda package: False)
    monkeypatch.setattr(recurrent_forest, "SHORTEST_FORK", 1)
    policy = start(tiny(family), activation_checkpointing=family == "nemotron_h")
    assert_plain_gradient(policy, load_plain(tiny(family)), random_samples(np.random.default_rng(0), 3))


def test_a_published_nemotron_has_the_limits_on_its_time_step_that_it_was_trained_with(tiny):
    own_code = {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}
    floored = tiny("nemotron_h", time_step_min=0.3, time_step_max=0.5)
    published = shutil.copytree(floored, "published")
    config = json.loads(Path(published, "config.json").read_text())
    Path(published, "config.json").write_text(json.dumps(config | {"auto_map": own_code}))
    plain, samples = load_plain(floored), random_samples(np.random.default_rng(0), 3)
    logprobs = {}
    for floor in (0.3, 0.0):  # the model keeps the last
        for layer in plain.model.layers:
            layer.mixer.time_step_limit = (floor, math.inf)
        logprobs[floor] = plain_backward(plain, samples)
    assert (logprobs[0.3] - logprobs[0.0]).abs().max() > 1e-3
    assert_plain_gradient(start(published), plain, samples)


@pytest.mark.parametrize("fault", ["is off by", "fails on this model"])
def test_a_kernel_that_is_wrong_or_broken_is_refused_by_name(tiny, as_on_a_gpu, monkeypatch, fault):
    module = transformers.models.qwen3_5.modeling_qwen3_5
    start(tiny("qwen3_5_text"))
    plain = getattr(module, mixers.DELTA_SCAN).args[0][0].function

    @functools.wraps(plain)
    def kernel(*args, initial_state, **kwargs):
        return plain(*args, **kwargs)

    monkeypatch.setattr(module, mixers.DELTA_SCAN, kernel)
    monkeypatch.setitem(sys.modules, "fla", module if fault == "is off by" else None)  # None fails the import
    monkeypatch.setattr(operations, "has_package", lambda package: package == "fla")
    with pytest.raises(UserError, match=f"The kernel of flash-linear-attention {fault}"):
        start(tiny("qwen3_5_text"), model={"dtype": "bfloat16"})
    assert start(tiny("qwen3_5_text")).model.mixing == "forked"  # float32 takes no kernel


@pytest.mark.matrix
def test_the_real_kernels_fork_as_the_plain_functions_do_in_tritons_interpreter():
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / ".venvs/kernels")])
    result = subprocess.run(
        [sys.executable, "-m", "tests.rehearsal.recurrent_kernels"],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    errors = [float(line) for line in result.stdout.splitlines()]
    print(errors)
    assert len(errors) == 2
    assert 1e-5 < min(errors) <= max(errors) < 1e-2  # float16's rounding, and no more
    assert "falling back" not in result.stderr
