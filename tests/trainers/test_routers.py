"""Whole runs of a mixture of experts: the defaults for its routers, their bias across a resume, and the refusals."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from rlx.config.compose import load_config
from rlx.config.history import CHANGES
from rlx.records import TokenSequence, TrainingSample
from tests.support.models import load_plain
from tests.support.routers import biases, plain_step, save_mixture
from tests.support.runs import assert_same_run, metrics, read_jsonl, weights, write_jsonl


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("glm"), "glm4_moe")


def changed(folder, ending):
    before, after = load_file(f"{folder}/model.safetensors"), weights("run")
    [is_changed] = {not torch.equal(before[name], after[name]) for name in before if name.endswith(ending)}
    return is_changed


@pytest.mark.system
@pytest.mark.parametrize(
    "placement", [["model.dtype=bfloat16"], pytest.param(["policy.workers=2"], marks=pytest.mark.matrix)]
)
def test_a_run_that_moves_the_bias_resumes_bit_for_bit_and_its_engine_follows(rlx, small, glm, export, placement):
    """Under both placements the engine has a model of its own. At this rate an old bias would choose other experts."""
    arguments = [*small, f"model.name={glm}", *placement, "policy.router_bias_rate=0.2", "checkpoint.every=1"]
    arguments += ["policy.router_balance_coef=0.01", "checkpoint.keep_top_k=3"]
    assert "frozen, in float32, bias rate 0.2, balancing loss 0.01" in rlx(*arguments, "run.dir=whole")
    rlx(*arguments, "run.steps=1")
    assert "policy.router_bias_rate: 0.2 -> 0.1" in rlx(*arguments, "policy.router_bias_rate=0.1", status=2)
    shutil.copytree("run/model", "first")
    rlx(*arguments)
    assert_same_run("run", "whole")
    assert changed(glm, "correction_bias") and changed(glm, "q_proj.weight") and not changed(glm, "gate.weight")
    assert max(row["train/logprob_error"] for row in metrics("run")) < 0.03
    assert all(row["train/router_balance_loss"] > 0.9 and row["train/expert_load_max"] > 1 for row in metrics("run"))
    torch.testing.assert_close(export("run/checkpoints/step_3", "--to", "last"), weights("run"), rtol=0, atol=0)
    mean, first = export("run/checkpoints/step_1", "run/checkpoints/step_3", "--to", "mean"), load_plain("first")
    for name, bias in biases(first).items():
        torch.testing.assert_close(mean[name], (bias + weights("run")[name]) / 2)


@pytest.mark.system
def test_the_bias_counts_the_episodes_that_have_no_advantage(rlx, small, glm):
    rewards = ["env.reward=tests.support.rewards.only_even_rows", "run.steps=1", "run.save_tokens=true"]
    rlx(*small, f"model.name={glm}", *rewards, "policy.router_bias_rate=0.01", "data.shuffle=false")
    lines, samples = read_jsonl("run/rollouts/step_1.jsonl"), []
    assert {line["advantage"] == 0 for line in lines} == {True, False}
    for [saved] in (line["sequences"] for line in lines):
        sequence = TokenSequence(np.array(saved["token_ids"]), np.array(saved["loss_mask"], bool))
        samples.append(TrainingSample([sequence], np.zeros(sequence.loss_mask.sum(), np.float32)))
    plain = load_plain(glm)
    counts = plain_step(plain, "glm4_moe", samples).counts
    assert metrics("run")[0]["train/expert_load_max"] == pytest.approx(np.mean([max(n) / n.mean() for n in counts]))
    for (name, bias), load in zip(biases(plain).items(), counts, strict=True):
        np.testing.assert_allclose(weights("run")[name] - bias, 0.01 * np.sign(load.mean() - load), atol=1e-6)
    assert not changed(glm, "gate.weight")


@pytest.mark.matrix
@pytest.mark.parametrize("placement", ["policy.workers=1", "policy.workers=2"])
def test_lora_leaves_the_router_frozen_in_rl(rlx, small, tiny, export, placement):
    folder = tiny("qwen3_moe")
    rlx(*small, f"model.name={folder}", "model.lora.rank=2", placement)
    assert changed(folder, "q_proj.weight") and not changed(folder, "mlp.gate.weight")
    for number, source in enumerate(["run/checkpoints/step_3", "run/model/adapter"]):
        torch.testing.assert_close(export(source, "--to", f"merged{number}"), weights("run"))


@pytest.mark.matrix
def test_a_run_from_before_the_keys_goes_on_training_its_router(rlx, small, glm):
    arguments = [*small, f"model.name={glm}", "model.dtype=bfloat16"]
    earlier = ["policy.freeze_router=false", "model.router_dtype=model"]
    rlx(*arguments, *earlier, "run.dir=whole")
    rlx(*arguments, *earlier, "run.steps=1")
    manifest = json.loads(Path("run/run.json").read_text())
    manifest["config_version"] = [getattr(change, "key", "") for change in CHANGES].index("policy.freeze_router")
    Path("run/run.json").write_text(json.dumps(manifest))
    rlx(*arguments)
    assert_same_run("run", "whole")
    assert changed(glm, "gate.weight")


def test_supervised_training_trains_the_router_and_reports_the_load(rlx, glm):
    write_jsonl("pairs.jsonl", [{"prompt": f"say {n}", "answer": str(n)} for n in range(4)])
    sizes = ["algorithm.prompts_per_step=4", "run.steps=1", "optim.lr=1e-3", "cluster.gpus_per_node=0"]
    rlx("algorithm=sft", f"model.name={glm}", "data.train=pairs.jsonl", "run.dir=run", *sizes)
    assert changed(glm, "gate.weight") and not changed(glm, "correction_bias")
    assert metrics("run")[-1]["train/expert_load_max"] > 1


def test_keys_that_cannot_act_are_refused_or_named(rlx, small, glm):
    dense = [*small, "dry_run=true"]
    assert "has no router" in rlx(*dense, "policy.router_balance_coef=0.01", status=2)
    output = rlx(*dense, "policy.freeze_router=true", "model.router_dtype=model")
    assert output.count("has no effect without a mixture of experts") == 2
    lora = [*dense, f"model.name={glm}", "model.lora.rank=2"]
    assert "an adapter cannot hold" in rlx(*lora, "policy.router_bias_rate=0.001", status=2)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "router"),
    [("qwen3_5_moe_text", "gate"), ("nemotron_h", "gate"), ("gpt_oss", "router"), ("glm4_moe", "gate")],
)
def test_lora_adapts_a_router_that_it_names(rlx, small, tmp_path, family, router):
    folder = save_mixture(tmp_path / "start", family)
    rlx(*small, f"model.name={folder}", "model.lora.rank=2", f"model.lora.targets=[{router}]", "run.steps=2")
    assert changed(folder, f".{router}.weight") and not changed(folder, "q_proj.weight")
    assert max(row["train/logprob_error"] for row in metrics("run")) < 1e-4


@pytest.mark.matrix
def test_a_balancing_loss_that_reaches_no_trained_weight_is_refused(rlx, small, glm):
    lora = ["model.lora.rank=2", "model.lora.targets=[lm_head]", "policy.router_balance_coef=0.01"]
    assert "can train nothing" in rlx(*small, f"model.name={glm}", *lora, status=2)


@pytest.mark.matrix
def test_a_bias_stays_in_float32_in_a_bfloat16_export(rlx, small, tmp_path):
    folder = save_mixture(tmp_path / "start", "lfm2_moe")
    rlx(*small, f"model.name={folder}", "policy.router_bias_rate=0.001", "model.save_dtype=bfloat16", "run.steps=1")
    assert {tensor.dtype for name, tensor in weights("run").items() if "expert_bias" in name} == {torch.float32}


@pytest.mark.matrix
def test_a_resume_compares_freezing_as_it_acts_and_keeps_another_optimizers_state(rlx, small, glm):
    arguments = [*small, f"model.name={glm}", "optim._target_=torch.optim.Adam"]
    rlx(*arguments, "run.steps=1")
    rlx(*arguments, "run.steps=2", "policy.freeze_router=true")
    assert "starts afresh" not in rlx(*arguments, "policy.freeze_router=false", "run.accept_changes=true")
    assert changed(glm, "gate.weight")


def test_loras_targets_do_not_unfreeze_a_critics_routers(small, glm):
    lora = ["model.lora.rank=2", "model.lora.targets=[q_proj]"]
    config = load_config([*small, f"model.name={glm}", "algorithm=ppo", *lora])
    assert [config.backend_config(is_policy=is_policy).freeze_router for is_policy in (True, False)] == [False, True]
