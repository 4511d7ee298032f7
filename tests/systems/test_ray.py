"""The real Ray: one that rlx starts, and a cluster of two nodes on this machine."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from rlx import guardian
from scripts.chaos import run_trial
from tests.support.runs import assert_each_task_once, assert_gone, metrics, named, read_jsonl

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("ray")]

NODES = ("127.0.0.2", "127.0.0.3")


@pytest.fixture(scope="module")
def two_nodes():
    """The address of the cluster, its token, and the process at the root of each node."""
    with socket.create_server((NODES[0], 0)) as probe:
        port = probe.getsockname()[1]
    token, roots = secrets.token_hex(32), []
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {"HOME": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_USAGE_STATS_ENABLED": "0"}
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={home}"]
        try:
            for node, role in zip(NODES, (head, [f"--address={NODES[0]}:{port}"]), strict=True):
                command = [
                    sys.executable,
                    "-P",
                    guardian.__file__,
                    str(Path(sys.executable).with_name("ray")),
                    "start",
                    "--block",
                ]
                command += [f"--node-ip-address={node}", "--num-cpus=1", "--object-store-memory=200000000", *role]
                with (log := Path(home, node)).open("w") as file:
                    streams = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file}
                    roots.append(
                        subprocess.Popen(command, env=os.environ | variables | {"PYTHONUNBUFFERED": "1"}, **streams)
                    )
                deadline = time.monotonic() + 120
                while "Ray runtime started" not in log.read_text():
                    assert roots[-1].poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
            yield f"{NODES[0]}:{port}", token, [root.pid for root in roots]
        finally:
            for root in roots:
                root.stdin.close()
            for root in roots:
                root.wait(60)


@pytest.fixture
def joined(two_nodes, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", two_nodes[1])
    return ["cluster=ray", f"cluster.address={two_nodes[0]}", "cluster.nodes=2"]


def test_one_node_trains_while_the_other_generates_and_a_dead_engine_comes_back(child, small, joined, two_nodes):
    sizes = ["run.steps=40", "algorithm.group_size=8", "optim.lr=1e-2", "policy.workers=2", "data.validation=val.jsonl"]
    run = child(*small, *joined, "algorithm=async_grpo", *sizes)
    run.wait_until(lambda: len(metrics("run")) > 3)
    found = [(named(root, "training rank"), named(root, "engine")) for root in two_nodes[2]]
    assert sorted((len(ranks), len(engines)) for ranks, engines in found) == [(0, 1), (2, 0)]
    [engine] = found[0][1] + found[1][1]
    engine.kill()
    result = run.result()
    assert result.status == 0, result.output
    assert "It is restarted (1 of 3)" in result.output
    rows = metrics("run")
    assert rows[-1]["val/reward"] > rows[0]["val/reward"] + 0.3
    assert max(row["train/staleness_max"] for row in rows[1:]) == 1
    assert_each_task_once("run", tasks=10, count=120)
    assert_gone([process for root in two_nodes[2] for process in named(root, ("training rank", "engine"))])


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("parent", "more"), [("rollout worker", []), ("sandbox host", ["env._target_=tests.support.envs.OwnTools"])]
)
def test_sandboxes_spread_over_the_nodes_within_the_cap_of_each(child, scripted, joined, two_nodes, parent, more):
    run = child(
        *scripted("python"),
        *joined,
        "env=tools",
        "data.train=generated:rlx.envs.word_problems.word_problems",
        "env.sandbox.max_concurrent=2",
        *more,
    )
    most = [0, 0]

    def count():
        for node, root in enumerate(two_nodes[2]):
            with contextlib.suppress(psutil.NoSuchProcess):
                sandboxes = [each for host in named(root, parent) for each in host.children() if each.name() == "bwrap"]
                most[node] = max(most[node], len(sandboxes))
        return len(metrics("run")) == 2

    run.wait_until(count)
    assert run.result().status == 0
    assert most == [2, 2]
    assert all(line["turns"] > 1 for line in read_jsonl("run/rollouts/step_1.jsonl"))


def test_what_cannot_fit_or_cannot_join_is_refused_at_once(rlx, small, joined, monkeypatch):
    assert "do not fit the Ray cluster" in rlx(*small, *joined, "cluster.nodes=3", status=2)
    assert "do not fit the Ray cluster" in rlx(*small, *joined, "cluster.gpus_per_node=1", status=2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "Nothing answers" in rlx(
            *small, *joined, f"cluster.address=127.0.0.1:{closed.getsockname()[1]}", status=2
        )
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    assert "must hold its token" in rlx(*small, *joined, status=2)


@pytest.mark.matrix
def test_a_busy_cluster_is_refused_and_not_waited_for(rlx, child, small, joined):
    first = child(*small, *joined, "run.steps=100000")
    first.wait_until(lambda: metrics("run"))
    assert "The Ray cluster is busy" in rlx(*small, *joined, "run.dir=second", status=2)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("seed", "faults"), [(25, 3), *(pytest.param(n, 7, marks=pytest.mark.matrix) for n in range(4))]
)
def test_a_run_outlives_seeded_kills_and_freezes(chatty, tmp_path, seed, faults):
    _, struck = run_trial(seed, faults, chatty, tmp_path)
    assert len(struck) == faults
