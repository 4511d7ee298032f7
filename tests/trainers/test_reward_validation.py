"""With `validation.by_reward`, SFT and DPO validate as an evaluation of their weights would, and learn the same."""

import asyncio
import json
import re
import signal
from pathlib import Path

import pytest
import torch

from rlx import Env
from rlx.builder.experiment import Experiment
from rlx.builder.ranks import GpuMemory
from rlx.config.memory.choices import GIB
from rlx.errors import UserError
from rlx.generation.pool import EnginePool
from rlx.generation.torch.engine import TorchEngine
from rlx.policy.fsdp import FsdpPolicy
from rlx.process.concurrency import finish_despite_cancellation
from tests.support.configs import checked
from tests.support.masked import save_masked
from tests.support.runs import assert_same_run, checkpoints, metrics, read_jsonl, weights, write_jsonl
from tests.support.stages import stage

pytestmark = pytest.mark.system  # nearly all of these are whole runs

SCORING = ["env=function", "env.reward=tests.support.rewards.vowels", "env.workers=1", "generation.max_new_tokens=6"]
SAMPLING = ["validation.temperature=1", "validation.samples_per_prompt=2"]
BY_REWARD = ["validation.by_reward=true", *SCORING, *SAMPLING]
matrix, system = pytest.mark.matrix, pytest.mark.system


def assert_learns_the_same(found, plain):
    torch.testing.assert_close(weights(found), weights(plain), rtol=0, atol=0)
    for row, expected in zip(metrics(found), metrics(plain), strict=True):
        assert row.items() >= {name: value for name, value in expected.items() if "time/" not in name}.items()


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("dpo", ["model.lora.rank=2", "model.dtype=bfloat16"]),
        pytest.param("sft", [], marks=system),
        pytest.param("sft", ["policy.workers=2"], marks=matrix),
        pytest.param("sft", ["cluster.colocate=false", "generation.replicas=2"], marks=matrix),
        pytest.param("sft", ["model.name=bert", "generation.max_new_tokens=6"], marks=matrix),
    ],
    ids=str,
)
def test_the_run_learns_the_same_and_validates_as_an_evaluation_does(rlx, tiny, name, more):
    if "model.name=bert" in more:
        save_masked(Path("bert"), "bert")
    run = [*stage(name, tiny), "run.validate_every=2", "checkpoint.every=2", *more]
    rlx(*run, "run.dir=plain")
    output = rlx(*run, *BY_REWARD, "checkpoint.metric=val/reward", "checkpoint.keep_top_k=1")
    assert "no effect" not in output
    assert_learns_the_same("run", "plain")
    assert not list(Path("plain").glob("rollouts/*"))

    rewards = {row["step"]: row["val/reward"] for row in metrics("run") if "val/reward" in row}
    assert list(rewards) == [0, 2, 4]
    assert checkpoints("run") == ([2, 4] if rewards[2] > rewards[4] else [4])
    evaluation = ["algorithm=eval", "data.validation=val.jsonl", "cluster.gpus_per_node=0", *SCORING, *SAMPLING]
    dtype = [argument for argument in more if argument.startswith("model.dtype")]
    rlx(*evaluation, *dtype, "model.name=run/model", "run.dir=eval")
    evaluated, validated = read_jsonl("eval/rollouts/val_step_1.jsonl"), read_jsonl("run/rollouts/val_step_4.jsonl")
    assert [line["messages"] for line in validated] == [line["messages"] for line in evaluated]
    assert validated != read_jsonl("run/rollouts/val_step_0.jsonl")
    results = json.loads(Path("eval/results.json").read_text())["metrics"]
    for metric in ("val/reward", "val/length", "val/truncated", "val/env/function/reward"):
        assert metrics("run")[-1][metric] == pytest.approx(results[metric])


def test_engines_are_synced_only_to_validate_and_sleep_while_the_ranks_train(rlx, tiny, monkeypatch, device, on_device):
    events = []

    def record(owner, name):
        real = getattr(owner, name)

        async def recorded(self, *args, **kwargs):
            events.append(f"{name} {args[0]}" if name == "update" else name)
            return await real(self, *args, **kwargs)

        monkeypatch.setattr(owner, name, recorded)

    async def measure(ranks, device):
        return GpuMemory(79 * GIB, 80 * GIB)

    if device == "cpu":
        monkeypatch.setattr("rlx.builder.build.measure_gpus", measure)
    monkeypatch.setattr("rlx.config.memory.estimate.must_offload", lambda *_: True)
    record(EnginePool, "update")
    record(TorchEngine, "sleep")
    for name in ("step", "offload", "restore"):
        record(FsdpPolicy, name)
    rlx(*stage("sft", tiny), *BY_REWARD, on_device, "model.dtype=bfloat16", "run.validate_every=3")
    # The policy also restores itself before each piece of work, which changes nothing once it is back.
    validations = [f"offload, update {step}, sleep, restore" for step in (0, 3, 4)]
    in_order = re.sub(r"(, restore)+", ", restore", ", ".join(events)).replace("step, restore", "step")
    assert in_order == "offload, sleep, restore, {}, step, step, step, {}, step, {}".format(*validations)


@system
def test_a_resume_may_turn_it_on_and_change_how_it_scores(rlx, tiny):
    run = [*stage("sft", tiny), "run.validate_every=2"]
    rlx(*run, "run.dir=plain")
    rlx(*run, "run.steps=2")
    other = ["env.reward=tests.support.rewards.has_a", "generation.max_new_tokens=4", "rollout.max_turns=2"]
    rlx(*run, *BY_REWARD, *other, "rewards.more.function=tests.support.rewards.vowels")
    assert_learns_the_same("run", "plain")
    assert "val/reward/more" in metrics("run")[-1]
    assert "optim.lr: 0.003 -> 0.1" in rlx(*run, *BY_REWARD, "run.steps=5", "optim.lr=0.1", status=2)


@matrix
def test_a_run_that_is_stopped_in_a_validation_resumes_exactly(rlx, child, tiny):
    run = [*stage("sft", tiny), *BY_REWARD, "env.reward=tests.support.rewards.slow_vowels", "run.validate_every=1"]
    run += ["policy.workers=2", "run.steps=6"]
    rlx(*run, "run.dir=whole")
    stopped = child(*run)
    stopped.wait_until(lambda: len(read_jsonl("run/ledger.jsonl")) >= 12)
    stopped.signal(signal.SIGTERM)
    assert stopped.result().status == 128 + signal.SIGTERM
    assert "from step" in rlx(*run)
    assert_same_run("run", "whole")


def test_a_transfer_of_weights_ends_before_its_cancellation_takes_effect():
    ended = []

    async def transfer():
        await asyncio.sleep(0.01)
        ended.append(True)

    async def cancel_at_once():
        task = asyncio.create_task(finish_despite_cancellation(transfer()))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), list(ended)

    assert asyncio.run(cancel_at_once()) == (True, [True])


def say(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 3}}}]}
WITH_A_TOOL = [*say("Q"), CALL, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "It is 7."}]


def played(row, *arguments):
    write_jsonl("rows.jsonl", [row])
    data = ["data.train=rows.jsonl", "data.validation=rows.jsonl", "validation.by_reward=true"]
    config = checked("algorithm=sft", "model.name=org/model", "dry_run=true", *data, *arguments)
    return Experiment.of(config).data.played_validation[0]


@pytest.mark.parametrize(
    ("row", "arguments", "prompt", "answer"),
    [
        ({"prompt": "Q", "completion": "3 + 4 = 7", "answer": 7}, [], ["Q"], "7"),
        ({"question": "Q", "answer": "3 + 4 = 7\n#### 7"}, [], ["Q"], "7"),
        ({"prompt": "Q", "completion": "It is 7.", "label": True}, [], ["Q"], "It is 7."),
        ({"prompt": "Q", "output": say("", "It is 7.")[1:]}, [], ["Q"], "It is 7."),
        ({"messages": say("Q", "It is 7."), "gold": "8"}, ["validation.answer_key=gold"], ["Q"], "8"),
        ({"messages": say("P", "6", "Q", "7")}, [], ["P", "6", "Q"], "7"),
        ({"messages": WITH_A_TOOL}, [], ["Q"], "It is 7."),
        ({"prompt": "Q", "chosen": "7", "rejected": "8"}, ["algorithm=dpo"], ["Q"], "7"),
        ({"chosen": say("Q", "7"), "rejected": say("Q", "8"), "answer": "7.0"}, ["algorithm=dpo"], ["Q"], "7.0"),
    ],
)
def test_the_prompt_lacks_the_demonstration_and_the_reference_is_a_column_or_else_that(row, arguments, prompt, answer):
    task = played(row, *arguments)
    assert ([message["content"] for message in task.messages], task.answer) == (prompt, answer)
    assert not task._continuations


@pytest.mark.parametrize(
    ("row", "argument", "message"),
    [
        ({"answer": 7}, "data.prompt_template='{prompt} {answer}'", "would put the answer into the prompt"),
        ({"gold": 7}, "validation.answer_key=golt", "golt is not a column. Did you mean gold?"),
        ({"completion": "very " * 70}, "env=math", "name the column that holds it in validation.answer_key"),
    ],
)
def test_a_row_that_cannot_be_scored_fairly_is_refused(row, argument, message):
    with pytest.raises(UserError, match=re.escape(message)):
        played({"prompt": "Q", "completion": "7"} | row, argument)


def test_held_out_rows_of_sources_are_played_in_the_order_of_the_loss(tiny):
    for name, count in (("a", 40), ("b", 8)):
        write_jsonl(f"{name}.jsonl", [{"prompt": f"{name} {n}", "completion": str(n)} for n in range(count)])
    sources = [f"data.sources.{name}.train={name}.jsonl" for name in "ab"]
    held_out = ["data.validation_fraction=0.25", "validation.max_prompts=2", "validation.by_reward=true"]
    data = Experiment.of(checked("algorithm=sft", f"model.name={tiny()}", *sources, *held_out)).restarted().data
    assert [(task.id, task.env, task.messages) for task in data.played_validation] == [
        (task.id, task.env, task.messages) for task in data.validation
    ]
    assert {data.played_validation[index].env for index in range(2)} == {"a", "b"}


def test_the_plan_the_warnings_and_the_rules_follow_the_switch(rlx, tiny):
    run = [*stage("sft", tiny), "dry_run=true", "cluster.gpus_per_node=2", "cluster.gpu_memory_gb=80"]
    without = rlx(*run, *SCORING, *SAMPLING)
    assert "generation has no effect without an algorithm that samples, or validation.by_reward" in without
    assert "2 training ranks on node 0, on GPUs" in without
    assert "sampling  weights" not in without

    plan = rlx(*run, *BY_REWARD, "generation.temperature=0.5", "generation.top_p=0.5", "generation.top_k=1")
    assert "2 answers of up to 6 tokens to each validation prompt" in plan
    assert "the reference is taken from the demonstration" in plan
    assert "2 training ranks on node 0 and 2 engines on node 0, on the same GPUs" in plan
    assert "sampling  weights" in plan
    assert re.findall(r"generation.(\S+) has no effect", plan) == ["temperature", "top_p", "top_k"]
    assert plan.count("has no effect") == 3

    assert "set validation.by_reward=true" in rlx(*run, "checkpoint.metric=val/env/a/reward", status=2)
    assert "needs prompts to answer" in rlx(*run, *BY_REWARD, "data.validation=null", status=2)
    assert "writes no answers" in rlx(*run, *BY_REWARD, "algorithm=rm", status=2)
    assert "validation.by_reward has no effect" in rlx(*run, *BY_REWARD, "algorithm=grpo")


class Counting(Env):
    """Its reward is the number of episodes that it has begun."""

    def __init__(self):
        self.played = 0

    async def play(self, task, chat):
        self.played += 1
        reward = self.played
        await chat.complete(task.messages)
        return reward

    def state_dict(self):
        return {"played": self.played}

    def load_state_dict(self, state):
        self.played = state["played"]


@matrix
def test_a_resume_has_the_environments_state_of_the_last_validation(rlx, tiny):
    run = [*stage("sft", tiny), "validation.by_reward=true", f"env._target_={__name__}.Counting"]
    run += ["generation.max_new_tokens=2", "checkpoint.every=1", "checkpoint.keep_top_k=null"]
    rlx(*run, "run.steps=2")
    assert "starts afresh" not in rlx(*run, "run.steps=3")
    assert [row["val/reward"] for row in metrics("run") if "val/reward" in row] == [3.5, 9.5, 15.5]
    unvalidated = json.loads(next(Path("run/checkpoints").glob("*1/state.json")).read_text())
    assert list(unvalidated["data"]["envs"].values()) == [{"played": 6}]
