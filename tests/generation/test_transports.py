"""Buckets of several dtypes arrive bit for bit in another process, by each transport."""

import asyncio
import re
from functools import partial

import pytest
import torch

from rlx.cluster.nodes import LOOPBACK, Machine
from rlx.config.memory.sync import bucket_bytes
from rlx.generation import transports
from rlx.generation.base import checksums, collectives
from rlx.generation.broadcast import BroadcastSender
from rlx.generation.broadcast_group import BroadcastGroup
from rlx.generation.receiving import encode_message
from tests.support.gpus import node_with
from tests.support.receiver import KeepingReceiver

GIB = 2**30


def mixed_bucket(seed, rows, device):
    """No size is a multiple of the next tensor's element, and one tensor is not contiguous."""
    torch.manual_seed(seed)
    bucket = {
        "flags": torch.rand(3) < 0.5,
        "weight": torch.randn(rows, 7).bfloat16(),
        "bias": torch.randn(5),
        "transposed": torch.randn(3, 5).half().T,
        "counter": torch.tensor(2**40 + seed),
        "empty": torch.empty(0, 4),
    }
    return {name: tensor.to(device) for name, tensor in bucket.items()}


@pytest.fixture
def receive_elsewhere(device):
    """Has another process open a bucket, on the sender's GPU or on the one with this number."""
    runner, workers = asyncio.Runner(), {}
    node = node_with(2, device)

    async def receive(sender, bucket, gpu):
        if gpu not in workers:
            workers[gpu] = await node.start(
                "receiver", KeepingReceiver, stall_timeout=120, gpus=[gpu] * (device == "cuda")
            )
        sender.release()
        message = encode_message(sender.pack(bucket), 0)
        receiving = asyncio.create_task(workers[gpu].call("receive", message, device))
        await sender.begin_sending()
        assert await sender.finish_sending() is None
        return await receiving

    yield lambda sender, bucket, gpu=0: runner.run(receive(sender, bucket, gpu))
    for worker in workers.values():
        runner.run(worker.close())
    runner.close()


def test_mixed_buckets_arrive_whole(receive_elsewhere, device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", Machine.here(LOOPBACK, []).interface)
    assert_delivers(transports.SharedMemorySender(), receive_elsewhere, device)
    assert_delivers(transports.FileSender(tmp_path), receive_elsewhere, device)
    assert_delivers(BroadcastSender(LOOPBACK, device), partial(receive_elsewhere, gpu=1), device)
    assert not list(tmp_path.iterdir())


def assert_delivers(sender, receive, device):
    sender.connect(1)
    for seed, rows in enumerate([1001, 3, 300_001, 11]):  # the sender's buffer is reused and outgrown
        bucket = mixed_bucket(seed, rows, device)
        received, sums = receive(sender, bucket)
        torch.testing.assert_close(received, {name: tensor.cpu() for name, tensor in bucket.items()}, rtol=0, atol=0)
        assert sums == checksums(bucket) == checksums(received)
    sender.close()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_cuda_ipc_gives_its_memory_back_after_a_sync(receive_elsewhere, device):
    sender, bucket = transports.SharedMemorySender(), mixed_bucket(0, 1_000_000, device)
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        receive_elsewhere(sender, bucket)
    assert torch.cuda.memory_allocated() >= before + bucket["weight"].nbytes
    sender.release()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.gpu
def test_cuda_ipc_gives_back_the_memory_of_a_bucket_that_was_never_sent():
    sender, bucket = transports.SharedMemorySender(), mixed_bucket(0, 1_000_000, "cuda")
    before = torch.cuda.memory_allocated()
    sender.pack(bucket)
    sender.release()
    assert torch.cuda.memory_allocated() <= before


def test_a_group_is_built_without_a_default_one_and_can_be_left(device):
    bucket = mixed_bucket(0, 1001, device)
    layout = transports.BufferLayout.of(bucket)
    layout.fill(buffer := torch.empty(layout.nbytes, dtype=torch.uint8, device=device), bucket)
    for _ in range(2):  # as after an engine's restart
        group = BroadcastGroup.of_sender(LOOPBACK, 0, torch.device(device))
        group.join()
        group.wait(group.begin([buffer]))
        group.abort()
    torch.testing.assert_close(layout.split(buffer), bucket, rtol=0, atol=0)


@pytest.mark.gpu
def test_the_version_of_nccl_is_read():
    assert re.fullmatch(r"NCCL 2\.\d\d\.\d+", collectives("cuda"))


def test_a_bucket_is_large_on_a_large_gpu_and_small_on_a_full_one():
    assert bucket_bytes(free=40 * GIB, total=80 * GIB) == 1.25 * GIB
    assert bucket_bytes(free=150 * GIB, total=180 * GIB) == 2 * GIB
    assert bucket_bytes(free=2 * GIB, total=80 * GIB) == 0.25 * GIB
    assert bucket_bytes(free=0, total=80 * GIB) == 64 * 2**20
