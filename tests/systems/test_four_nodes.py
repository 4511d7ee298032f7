"""An asynchronous multi-turn run on four nodes of a real Ray, each in a network namespace of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.ray_nodes import RayNodes
from tests.support.runs import ROOT, assert_each_task_once, assert_gone, checkpoints, metrics, named, read_jsonl

pytestmark = [pytest.mark.system, pytest.mark.matrix, pytest.mark.xdist_group("ray"), pytest.mark.timeout(1500)]

STALL_SECONDS = 60
PARTS = ("training rank", "engine", "rollout worker")


@pytest.fixture
def nodes(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/src:{ROOT}")
    with RayNodes(4) as nodes:
        yield nodes


@pytest.fixture
def start(nodes, small):
    started = []

    def start(*more):
        arguments = [argument for argument in small if not argument.startswith("env")]
        arguments += ["env._target_=tests.support.envs.ThreeTurns", "rollout.workers=4", "algorithm=async_grpo"]
        arguments += ["cluster=ray", f"cluster.address={nodes.address}", "cluster.nodes=4", "optim.lr=1e-2"]
        arguments += [f"cluster.stall_timeout={STALL_SECONDS}", "algorithm.prompts_per_step=4", "checkpoint.every=5"]
        with Path("log").open("w") as log:
            command = [*nodes.network.inside(0), sys.executable, "-m", "rlx", *arguments, *more]
            started.append(subprocess.Popen(command, env=os.environ | nodes.variables, stdout=log, stderr=log))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def wait_for_step(run, step):
    while len(metrics("run")) < step:
        assert run.poll() is None, Path("log").read_text()
        time.sleep(0.05)


def test_it_learns_with_a_worker_on_each_node_and_delay_loses_nothing(nodes, start):
    nodes.network.delay = 0.05
    run = start("run.steps=30", "data.validation=val.jsonl")
    wait_for_step(run, 2)
    found = [{part: named(nodes.pid(index), part) for part in PARTS} for index in range(4)]
    assert sorted([len(on_node[part]) for part in PARTS] for on_node in found) == [[0, 1, 1]] * 2 + [[1, 0, 1]] * 2
    assert run.wait() == 0, Path("log").read_text()

    rows = metrics("run")
    print(f"val/reward {rows[0]['val/reward']:.2f} to {rows[-1]['val/reward']:.2f}")
    assert rows[-1]["val/reward"] > rows[0]["val/reward"] + 0.3
    assert all((row["train/turns"], row["train/failed_episodes"]) == (3, 0) for row in rows[1:])
    assert max(row["train/staleness_max"] for row in rows[1:]) == 1
    assert_each_task_once("run", tasks=10, count=120)
    assert {entry["outcome"] for entry in read_jsonl("run/ledger.jsonl")} == {"trained"}
    assert "restart" not in Path("log").read_text()
    assert_gone([process for on_node in found for processes in on_node.values() for process in processes])


@pytest.mark.parametrize("part", ["engine", "training rank"])
def test_with_a_node_cut_off_it_ends_in_time_and_names_the_node_and_then_resumes(nodes, start, part):
    run = start("run.steps=100000")
    wait_for_step(run, 7)
    index = next(index for index in (1, 2, 3) if named(nodes.pid(index), part))
    nodes.network.cut_off.add(address := nodes.network.addresses[index])
    cut = time.monotonic()
    status, output = run.wait(), Path("log").read_text()
    print(f"ended {time.monotonic() - cut:.1f} s after the cut")
    assert status == 1 and f"The node {address} is lost" in output.rpartition("error:")[2], output
    assert time.monotonic() - cut < STALL_SECONDS
    assert_gone([process for other in {0, 1, 2, 3} - {index} for process in named(nodes.pid(other), PARTS)])

    nodes.stop(index)
    steps = max(checkpoints("run")) + 3
    assert start(f"run.steps={steps}", "cluster.nodes=3").wait() == 0, Path("log").read_text()
    assert_each_task_once("run", tasks=10, count=4 * steps)


def test_a_short_cut_is_outlasted(nodes, start):
    run = start("run.steps=20")
    wait_for_step(run, 3)
    nodes.network.cut_off.add(nodes.network.addresses[2])
    time.sleep(8)
    nodes.network.cut_off.clear()
    assert run.wait() == 0, Path("log").read_text()
    assert_each_task_once("run", tasks=10, count=80)
    assert "restart" not in Path("log").read_text()
