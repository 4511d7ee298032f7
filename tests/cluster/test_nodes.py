"""What a process on another node is given, and when a node of a Slurm job takes the run to be over."""

import asyncio
import errno
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlx import node
from rlx.cluster import nodes
from rlx.errors import RunError


def test_the_variables_of_gpu_libraries_reach_another_node(monkeypatch):
    wanted = ["NVTE_FUSED_ATTN", "CUDA_DEVICE_MAX_CONNECTIONS", "FI_PROVIDER", "UCX_TLS", "TRITON_CACHE_DIR"]
    for name in [*wanted, "CUDA_VISIBLE_DEVICES", "UNRELATED"]:
        monkeypatch.setenv(name, "1")

    async def start(launch, *_, **__):
        return launch.variables

    monkeypatch.setattr(nodes.Worker, "start", start)
    other = nodes.LocalNode(nodes.Machine(nodes.LOOPBACK, None, 1, ["4", "5"]), spawn=None)
    variables = asyncio.run(other.start("rank", dict, stall_timeout=1, gpus=[1]))
    assert {name: variables.get(name) for name in wanted} == dict.fromkeys(wanted, "1")
    assert (variables["CUDA_VISIBLE_DEVICES"], "UNRELATED" in variables) == ("5", False)


@pytest.fixture
def head(monkeypatch):
    """Ray's head, as the outcomes of the next connections to it. After those it refuses."""
    outcomes = []

    def connect(*_, **__):
        if error := outcomes.pop(0) if outcomes else errno.ECONNREFUSED:
            raise OSError(error, os.strerror(error))
        return SimpleNamespace(close=lambda: None)

    monkeypatch.setenv(node.HEAD, "127.0.0.1:1")
    monkeypatch.setattr(socket, "create_connection", connect)
    monkeypatch.setattr(node, "_POLL_SECONDS", 0)
    Path("ray.log").write_text("its last words")
    return outcomes


@pytest.mark.parametrize(
    "failures", [[errno.ECONNREFUSED] * 2, [errno.ETIMEDOUT] * 50, [errno.EHOSTUNREACH] * 50, [errno.EMFILE] * 50]
)
def test_a_node_stays_through_failed_connections_until_the_head_is_gone(head, failures):
    head += [0, *failures, 0] * 5
    node.wait_for_the_run(SimpleNamespace(poll=lambda: None), Path("ray.log"))
    assert not head


def test_a_node_that_has_lost_ray_fails_unless_the_run_is_over(head):
    ended = SimpleNamespace(poll=lambda: 1)
    node.wait_for_the_run(ended, Path("ray.log"))
    head.append(errno.EHOSTUNREACH)
    with pytest.raises(RunError, match="its last words"):
        node.wait_for_the_run(ended, Path("ray.log"))
