"""Whole runs in which the real vLLM or SGLang spans the two nodes of a real Ray."""

import psutil
import pytest

from tests.support.engines import SIZES
from tests.support.runs import assert_each_task_once, assert_gone, metrics, named
from tests.systems import test_ray

pytestmark = [pytest.mark.system, pytest.mark.matrix, pytest.mark.xdist_group("ray"), pytest.mark.timeout(1500)]

joined, two_nodes = test_ray.joined, test_ray.two_nodes


def with_children(processes):
    return [member for process in processes for member in (process, *process.children(recursive=True))]


def listening_addresses(processes):
    sockets = [entry for process in processes for entry in process.net_connections("tcp")]
    return {entry.laddr.ip for entry in sockets if entry.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize(("engine", "algorithm"), [("vllm", "grpo"), ("sglang", "async_grpo")])
def test_an_engine_over_two_nodes_trains_and_is_restarted_whole(
    child, small, tiny, joined, two_nodes, engine, algorithm
):
    def parts():
        [first], [second] = (named(root, "engine") for root in two_nodes[2])
        return sorted([first, second], key=lambda process: "follower" in process.cmdline()[-1])

    def train_on():
        done = len(metrics("run"))
        run.wait_until(lambda: len(metrics("run")) > done + 3, seconds=500)

    model, spanning = tiny(**SIZES), ["generation.tensor_parallel=2", "generation.replicas=1", "cluster.colocate=true"]
    settings = [f"generation={engine}", f"algorithm={algorithm}", f"model.name={model}", "run.steps=30"]
    run = child(*small, *joined, *spanning, *settings)
    train_on()
    assert [len(named(root, "rollout worker")) for root in two_nodes[2]] == [1, 1]  # which call the leader directly
    leader, follower = parts()
    processes = with_children([leader, follower])
    assert listening_addresses(processes) <= {"127.0.0.1", "127.0.0.2", "127.0.0.3"}
    follower.kill()
    assert_gone(processes, seconds=60)

    train_on()
    leader, follower = parts()
    processes = with_children([leader, follower])
    innermost = [process for process in follower.children(recursive=True) if not process.children()]
    max(innermost, key=lambda process: process.cpu_times().user).kill()  # its worker
    assert_gone(processes, seconds=90)

    train_on()
    processes = with_children(parts())
    result = run.result(500)
    assert result.status == 0, result.output
    assert "1 engine on nodes 0-1" in result.output
    assert "The engine 0 follower 1" in result.output
    assert "It is restarted (2 of 3)" in result.output
    rows = metrics("run")
    gaps = [row["train/logprob_error"] for row in rows if "train/logprob_error" in row]  # a restart may cost a step's
    print(f"logprob error {max(gaps):.1e}")
    assert max(gaps) < 1e-3 and len(gaps) > 25
    assert rows[-1]["train/reward"] > rows[0]["train/reward"] + 0.3
    assert_each_task_once("run", tasks=10, count=90)
    assert_gone(processes)
