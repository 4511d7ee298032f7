"""Any wait in a broadcast's group can be ended. The members here are threads, over the real gloo or NCCL."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rlx.cluster.nodes import LOOPBACK, Machine
from rlx.errors import BroadcastError
from rlx.generation.broadcast_group import BroadcastGroup

CPU = torch.device("cpu")


@pytest.fixture
def members(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", Machine.here(LOOPBACK, []).interface)
    sender = BroadcastGroup.of_sender(LOOPBACK, 2, CPU)
    members = [sender, *(BroadcastGroup(LOOPBACK, sender.port, member, 3, CPU) for member in (1, 2))]
    yield members
    for member in members:
        member.abort()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(3) as pool:
        yield pool


def test_an_abort_ends_the_wait_for_a_member_that_never_joins(threads, members):
    joining = [threads.submit(member.join) for member in members[:2]]
    members[0].abort()
    for wait in joining:
        assert isinstance(wait.exception(30), BroadcastError)


def test_the_senders_abort_ends_a_broadcast_that_it_never_began(threads, members):
    """This fails if a receive that times out no longer makes gloo close its connections."""
    list(threads.map(BroadcastGroup.join, members))
    broadcasts = [member.begin([torch.zeros(8)]) for member in members[1:]]
    waits = [threads.submit(member.wait, begun) for member, begun in zip(members[1:], broadcasts, strict=True)]
    members[0].abort()
    for wait in waits:
        assert isinstance(wait.exception(30), BroadcastError)
    assert all(begun[0].is_completed() for begun in broadcasts)  # so none can write into its buffer later


def test_an_abort_ends_the_senders_wait_for_a_receiver(threads, members):
    list(threads.map(BroadcastGroup.join, members))
    wait = threads.submit(members[0].wait, members[0].begin([torch.ones(8)]))
    members[0].abort()
    assert isinstance(wait.exception(30), BroadcastError)


def test_nccl_gets_no_watchdog_and_a_broadcast_that_it_aborts_counts_as_failed(monkeypatch):
    """A rehearsal of the GPU's branch, in which a mock stands for NCCL."""
    backend, seen, zeros = mock.Mock(), [], torch.zeros
    monkeypatch.delenv("TORCH_NCCL_BLOCKING_WAIT", raising=False)

    def nccl(*_):
        seen.append(os.environ.get("TORCH_NCCL_BLOCKING_WAIT"))
        return backend

    monkeypatch.setattr(dist, "ProcessGroupNCCL", nccl, raising=False)
    monkeypatch.setattr(torch, "zeros", lambda size, dtype, device: zeros(size, dtype=dtype))
    group = BroadcastGroup.of_sender(LOOPBACK, 1, torch.device("cuda"))
    group.join()
    assert (seen, os.environ.get("TORCH_NCCL_BLOCKING_WAIT"), backend.broadcast.call_count) == (["1"], None, 1)
    broadcasts = group.begin([torch.ones(1)])
    group.abort()
    backend.abort.assert_called_once()
    with pytest.raises(BroadcastError):
        group.wait(broadcasts)
