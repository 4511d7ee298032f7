"""Whole runs with ranks and engines in processes of their own."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch

from rlx.generation.torch.engine import TorchEngine
from tests.support.runs import assert_each_task_once, assert_gone, checkpoints, metrics, named, read_jsonl, weights

matrix = partial(pytest.param, marks=pytest.mark.matrix)


@pytest.mark.parametrize(
    "layout",
    [
        "policy.workers=2 generation.replicas=2",
        matrix("policy.workers=2 policy.tensor_parallel=2 cluster.weight_sync=files"),
        matrix("policy.workers=2 policy.context_parallel=2 cluster.weight_sync=collective generation.replicas=2"),
        matrix("policy.cpu_offload=true"),
    ],
)
@pytest.mark.parametrize("extra", ["", matrix("model.lora.rank=2 algorithm.kl_coef=0.1")])
@pytest.mark.system
def test_a_run_on_many_processes_moves_to_one_and_learns_what_one_does(rlx, small, layout, extra):
    small = [*small, "cluster.sync_bucket_mb=0.01", "optim.eps=1e-4", *extra.split()]
    rlx(*small, "run.steps=4", "run.dir=one")
    rlx(*small, "run.steps=1")
    rlx(*small, "run.steps=3", *layout.split())
    rlx(*small, "run.steps=4")
    for found, expected in zip(metrics("run"), metrics("one"), strict=True):
        assert found["train/logprob_error"] < 1e-5
        assert found["train/grad_norm"] == pytest.approx(expected["train/grad_norm"], rel=1e-3)
    torch.testing.assert_close(weights("run"), weights("one"), atol=1e-5, rtol=0)


@pytest.mark.system
@pytest.mark.parametrize("transport", ["shared", "collective", "files"])
def test_each_transport_carries_the_weights_in_buckets_with_requests_in_flight(rlx, small, transport):
    engine = ["generation._target_=tests.support.recording.RecordingEngine", f"generation.python={sys.executable}"]
    settings = [f"cluster.weight_sync={transport}", "cluster.sync_bucket_mb=0.01", "optim.lr=1e-2"]
    rlx(*small, "algorithm=async_grpo", "run.steps=5", *engine, *settings)
    buckets = read_jsonl("buckets.jsonl")
    assert os.getpid() not in {bucket["pid"] for bucket in buckets}
    assert max(bucket["bytes"] for bucket in buckets) <= 0.01 * 2**20
    assert max(bucket["requests"] for bucket in buckets) > 0
    assert any(len(set(completion["versions"])) > 1 for completion in read_jsonl("completions.jsonl"))
    assert all(row["train/logprob_error"] < 1e-5 for row in metrics("run"))  # measured at every step, stale or not
    assert not list(Path("run").rglob("*.unfinished"))


def test_a_sync_that_does_not_take_effect_stops_the_run(rlx, small, monkeypatch):
    real = TorchEngine._copy_weights
    lossy = lambda self, bucket: real(self, {name: self.model.module.get_parameter(name) for name in bucket})  # noqa: E731
    monkeypatch.setattr(TorchEngine, "_copy_weights", lossy)
    assert "The weight sync did not take effect" in rlx(*small, "algorithm=async_grpo", status=1)
    assert checkpoints("run") == [1]


@pytest.mark.system
def test_a_checkpoint_keeps_finished_groups_and_those_in_flight_are_played_again(rlx, small):
    arguments = [*small, "algorithm.max_staleness=2", "run.steps=6", "data.shuffle=false", "run.save_tokens=true"]
    arguments.append("env.reward=tests.support.rewards.stops_the_run_on_row_3")
    rlx(*arguments, status=143)
    first = [row["n"] for row in read_jsonl("graded.jsonl")]
    assert (checkpoints("run"), sorted(set(first))) == ([1], [0, 1, 2, 4, 5, 6, 7, 8, 9])
    rlx(*arguments)
    assert_each_task_once("run", tasks=10, count=18)
    assert len(read_jsonl("graded.jsonl")) == 18 * 4
    assert max(row["train/staleness_max"] for row in metrics("run")) == 2
    kept = read_jsonl("run/rollouts/step_2.jsonl")[4]
    assert (kept["task_id"], sum(kept["sequences"][0]["loss_mask"])) == ("train:4", kept["generated_tokens"])


@pytest.mark.system
def test_a_wait_that_no_other_limit_covers_is_reported(rlx, small):
    settings = ["env._target_=tests.support.envs.Deadlocked", "cluster.stall_timeout=5", "rollout.timeout=0.5"]
    output = rlx(*(setting for setting in small if not setting.startswith("env")), *settings, status=1)
    assert "0 episodes wait for an engine, and 12 for their environment. The oldest is on train.jsonl" in output


@pytest.mark.system
@pytest.mark.parametrize("victim", ["engine", matrix("training rank 1")])
def test_a_frozen_process_is_named_and_replaced(child, small, victim):
    layout = "policy.workers=2" if "rank" in victim else f"generation.python={sys.executable}"
    run = child(*small, "run.steps=30", "checkpoint.every=1", "cluster.stall_timeout=5", layout)
    run.wait_until(lambda: checkpoints("run"))
    [frozen] = named(run.pid, victim)
    frozen.send_signal(signal.SIGSTOP)
    result = run.result()
    assert result.status == 0, result.output
    assert f"(pid {frozen.pid}) stalled" in result.output
    assert "no sign of life" in result.output
    assert_each_task_once("run", tasks=10, count=90)
    assert_gone([frozen])


@pytest.mark.matrix
@pytest.mark.parametrize("victim", ["engine", "training rank 1"])
def test_restarts_are_bounded(child, small, victim):
    run = child(*small, "run.steps=100000", "checkpoint.every=1", "cluster.max_restarts=0", "policy.workers=2")
    run.wait_until(lambda: checkpoints("run"))
    started, [killed] = psutil.Process(run.pid).children(), named(run.pid, victim)
    killed.kill()
    result = run.result()
    assert (result.status, "Traceback" in result.output) == (1, False), result.output
    assert f"(pid {killed.pid}) was killed by signal 9" in result.output
    assert "cluster.max_restarts=0" in result.output
    assert_gone(started)


@pytest.mark.matrix
@pytest.mark.timeout(900)
@pytest.mark.parametrize("layout", ["", "algorithm=async_grpo", "algorithm=async_grpo cluster=ray policy.workers=2"])
def test_the_drivers_memory_and_files_stay_flat_over_500_steps(child, small, layout):
    run = child(*small, "run.steps=520", "data.validation=val.jsonl", *layout.split())
    driver, found = psutil.Process(run.pid), {}
    for step in range(50, 501, 50):
        run.wait_until(lambda step=step: Path(f"run/rollouts/step_{step + 5}.jsonl").exists())
        found[step] = driver.memory_info().rss / 1e6, driver.num_fds()
    print(layout, found)
    assert run.result().status == 0
    assert found[500][0] < found[100][0] + 10
    assert found[500][1] <= found[100][1] + 2
