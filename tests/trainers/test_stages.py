"""What SFT, DPO, reward models, PPO and distillation have in common."""

import signal
from functools import partial

import pytest

from rlx.config.compose import load_config
from rlx.config.metrics import metrics_of
from tests.support import faults
from tests.support.runs import ROOT, assert_same_run, checkpoints, metrics
from tests.support.stages import HEADLINES, STAGES, stage


@pytest.mark.parametrize(
    ("name", "overrides", "gain"),
    [
        ("sft", "", -2.0),
        ("dpo", "", -0.4),
        ("rm", "", -0.4),
        ("ppo", "optim.lr=1e-2", 0.3),
        ("ppo", "optim.lr=1e-2 algorithm.max_staleness=1", 0.3),
        ("distill", "algorithm.top_k=8", -0.2),
        ("distill", "algorithm.group_size=8", -0.15),
    ],
)
@pytest.mark.system
def test_the_held_out_metric_improves(rlx, tiny, on_device, name, overrides, gain):
    rlx(*stage(name, tiny), on_device, "run.steps=20", *overrides.split())
    first, *_, last = metrics("run")
    primary_metric = HEADLINES.get(name, "val/loss")
    assert (last[primary_metric] - first[primary_metric]) / gain > 1
    found = {metric for metric in last if "/env/" not in metric}
    assert found <= set(metrics_of(load_config(["+recipe=run/config.yaml"])))
    assert all(f"`{metric}`" in (ROOT / "docs/metrics.md").read_text() for metric in found)


@pytest.mark.system
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.matrix] * (n in ("rm", "distill"))) for n in STAGES]
)
def test_a_killed_run_resumes_exactly(rlx, child, tiny, name):
    arguments = [*stage(name, tiny), "checkpoint.every=2", "run.validate_every=2", "optim.schedule=cosine"]
    rlx(*arguments, "run.dir=whole")
    killed = child(*arguments, prepare=partial(faults.die_in_save, 4 if name == "ppo" else 2))
    assert (killed.result().status, checkpoints("run")) == (-signal.SIGKILL, [2])
    assert "from step 2" in rlx(*arguments)
    assert_same_run("run", "whole")


def _ranks():
    for name in STAGES:
        for policy in ("fsdp", "megatron"):
            in_ci = (name, policy) in [("ppo", "megatron"), ("rm", "fsdp")]
            if (name, policy) != ("rm", "megatron"):
                yield pytest.param(name, f"policy={policy}", marks=[pytest.mark.matrix] * (not in_ci))
    for name in ("ppo", "distill"):
        for layout in (
            "policy.tensor_parallel=2",
            "policy.context_parallel=2",
            "policy=megatron policy.pipeline_parallel=2",
        ):
            yield pytest.param(name, layout, marks=pytest.mark.matrix)


@pytest.mark.system
@pytest.mark.parametrize(("name", "layout"), list(_ranks()))
def test_two_ranks_learn_what_one_does(rlx, tiny, name, layout):
    arguments = [*stage(name, tiny), "run.steps=3", "optim.eps=1e-4", *["algorithm.top_k=8"] * (name == "distill")]
    rlx(*arguments, "run.dir=one")
    rlx(*arguments, "policy.workers=2", *layout.split())
    for found, expected in zip(metrics("run"), metrics("one"), strict=True):
        names = [metric for metric in expected if metric.endswith(("loss", "grad_norm", "kl"))]
        assert [found[metric] for metric in names] == pytest.approx([expected[metric] for metric in names], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        ("rm", "model.lora.rank=2", "Set model.lora.rank=0"),
        ("sft", "algorithm.group_size=2", "belongs to algorithm=grpo"),
        ("sft", "checkpoint.metric=val/reward", "set validation.by_reward=true"),
        ("sft", "model.max_seq_len=4", "too long"),
        ("distill", "algorithm.teacher=null", "has no teacher"),
        ("distill", "algorithm.teachers.maths=a/b", "no environment of this data"),
        ("distill", "algorithm.teacher={chatty}", "has another tokenizer"),
        ("ppo", "algorithm.critic={chatty}", "has another tokenizer"),
        ("ppo", "algorithm.critic=./nowhere", "does not exist"),
    ],
)
def test_what_cannot_work_is_refused(rlx, tiny, chatty, name, mistake, message):
    assert message in rlx(*stage(name, tiny), mistake.format(chatty=chatty), status=2)
