"""Rollout workers, as actors of a real Ray that rlx starts."""

import os
import signal
from collections import Counter
from pathlib import Path

import pytest

import rlx as package
from tests.support.judges import MockJudge, reply
from tests.support.runs import assert_each_task_once, assert_same_run, metrics, read_jsonl

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("ray"), pytest.mark.timeout(600)]


@pytest.fixture
def noting(small, monkeypatch):
    monkeypatch.setenv("A_USERS_VARIABLE", "here")
    arguments = [argument for argument in small if not argument.startswith(("env", "data.train"))]
    return [*arguments, "env._target_=tests.support.envs.Noting", "data.shuffle=false"]


def episodes():
    """The pid, the step, the level and the row of each episode that `Noting` played."""
    return [tuple(map(int, line.split())) for line in Path("episodes").read_text().splitlines()]


def test_a_synchronous_run_under_ray_is_the_local_one_bit_for_bit_also_after_a_stop(rlx, child, small, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    common = [*small, "run.steps=8", "policy.workers=2", "data.validation=val.jsonl", "checkpoint.every=0"]
    rlx(*common, "run.dir=local")
    on_ray = [*common, "cluster=ray", "rollout.workers=1"]
    run = child(*on_ray)
    run.wait_until(lambda: len(metrics("run")) > 2, seconds=300)
    run.signal(signal.SIGTERM)
    assert "Stopped by a signal" in run.result().output
    output = rlx(*on_ray)
    assert "from step" in output and "raylet" not in output
    assert_same_run("run", "local")


@pytest.mark.parametrize("fault", ["SIGKILL", pytest.param("SIGSTOP", marks=pytest.mark.matrix)])
def test_a_lost_worker_costs_only_its_groups_in_play_and_comes_back_with_the_state(rlx, noting, fault):
    Path("fault").write_text(f"{fault} 4")
    output = rlx(*noting, "rollout.workers=2", "cluster.stall_timeout=20")
    assert "The rollout worker 1 (pid" in output and "It is restarted (1 of 3)" in output
    assert_each_task_once("run", tasks=10, count=9)
    assert [row["env/level"] for row in metrics("run")] == [3, 6, 9]
    assert all(level == 3 * step for _, step, level, _ in episodes())
    played = Counter(n for *_, n in episodes())
    assert played.pop(4) > 4 and set(played.values()) == {4}
    assert len({pid for pid, step, *_ in episodes() if step == 0}) == 2


@pytest.mark.matrix
def test_the_only_worker_comes_back_with_the_state_and_a_resume_restores_it(rlx, noting):
    Path("fault").write_text("SIGKILL 4")
    rlx(*noting, "cluster=ray", "rollout.workers=1", "run.steps=2")
    rlx(*noting, "rollout.workers=2")
    assert all(level == 3 * step for _, step, level, _ in episodes())
    assert len({pid for pid, *_ in episodes()}) == 4


@pytest.mark.matrix
def test_state_that_differs_between_workers_is_refused_and_not_lost(rlx, small):
    arguments = [argument for argument in small if not argument.startswith("env")]
    output = rlx(*arguments, "env._target_=tests.support.curricula.Levels", "rollout.workers=2", status=2)
    assert "return different values from state_dict" in output and "rollout.workers=1" in output


@pytest.mark.matrix
def test_functions_judges_and_given_objects_all_score_within_the_limits_of_the_run(tiny):
    class Given(package.Env):
        async def play(self, task, chat):
            await chat.complete(task.messages)
            if task.row["n"] == 5:
                raise KeyError("no such tool")
            return task.row["n"]

    calls, judge = [], MockJudge(lambda _: reply("Rating: 5"))
    overrides = {
        "rollout.workers": 2,
        "algorithm.prompts_per_step": 5,
        "algorithm.group_size": 2,
        "generation.max_new_tokens": 4,
        "run.steps": 1,
        "run.dir": "run",
        "cluster.gpus_per_node": 0,
        "data.shuffle": False,
        "rewards.given.function": lambda completion, row: calls.append(row["n"]) or 100,
        "rewards.named.function": "tests.support.rewards.scaled",
        "rewards.named.args": {"scale": 0, "offset": 1000},
        "rewards.judge.url": judge.url,
        "rewards.judge.model": "judge",
        "rewards.judge.max_concurrent": 1,
    }
    with judge:
        rows = [{"prompt": f"say {n}", "n": n} for n in (1, 2, 5, 3, 4, 6)]
        package.train(overrides=overrides, model=tiny(), data=rows, env=Given())
    rewards = [line["reward"] for line in read_jsonl("run/rollouts/step_1.jsonl")]
    assert rewards == [1100.5 + n for n in (1, 2, 3, 4, 6) for _ in range(2)]
    assert sorted(calls) == [1, 1, 2, 2, 3, 3, 4, 4, 6, 6] and judge.most_at_once == 1
    [failed] = [entry for entry in read_jsonl("run/ledger.jsonl") if entry["outcome"] == "failed"]
    assert failed["failures"] == ["KeyError: 'no such tool'"] * 2


@pytest.mark.matrix
def test_a_given_tool_reaches_the_workers(chatty):
    def count(text: str) -> str:
        """Count the letters."""
        return f"counted in {os.getpid()}"

    overrides = {
        "env": "tools",
        "env.tools": [count],
        "env.python_tool": False,
        "env.reward": "tests.support.rewards.vowels",
        "generation._target_": "tests.support.scripted.ScriptedEngine",
        "generation.script": "anything",
        "generation.max_new_tokens": 200,
        "algorithm.prompts_per_step": 2,
        "algorithm.group_size": 2,
        "rollout.workers": 2,
        "cluster.gpus_per_node": 0,
        "run.steps": 1,
        "run.dir": "run",
    }
    package.train(overrides=overrides, model=chatty, data=[{"prompt": "a"}, {"prompt": "b"}])
    messages = [message for line in read_jsonl("run/rollouts/step_1.jsonl") for message in line["messages"]]
    results = {message["content"] for message in messages if message["role"] == "tool"}
    assert len(results) == 2 and f"counted in {os.getpid()}" not in results


@pytest.mark.matrix
def test_each_kind_of_failure_is_shown_once_for_all_workers(rlx, small):
    output = rlx(*small, "env.reward=tests.support.rewards.always_raises", "rollout.workers=2", status=2)
    assert output.count("An episode failed on") == 1 and "in always_raises" in output


@pytest.mark.gpu
def test_actors_share_a_gpu_and_send_weights_to_an_engines_child(rlx, small):
    pytest.importorskip("ray", reason="the GPU kit has no room for Ray, so the machine must bring it")
    rlx(*small, "cluster.gpus_per_node=1", "rollout.workers=2", "optim.lr=1e-2", "model.dtype=float32")
    assert all(row["train/logprob_error"] < 5e-3 < row["train/grad_norm"] for row in metrics("run"))
