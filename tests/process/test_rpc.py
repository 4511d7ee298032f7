"""Calls of an object in another process: in a child, in an actor of a real Ray, and in the child of an actor."""

import asyncio
import contextlib
import math
import os
import signal
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import pytest

from rlx.bulk import Stored
from rlx.cluster.nodes import LOOPBACK, LocalNode, Machine
from rlx.config.clusters import RayConfig
from rlx.errors import RunError, UserError
from rlx.process.messages import SerializationError
from rlx.process.pool import KillablePool
from rlx.process.worker import WorkerDiedError
from tests.support.runs import ROOT, assert_gone
from tests.support.workers import Remote, awkward, slow_to_build, stop_this_process

AWKWARD = {
    "lock": "could not be pickled: TypeError: cannot pickle '_thread.lock' object",
    "missing module": "could not be unpickled: ModuleNotFoundError: No module named 'only_in_the_other_process'",
    "exit": "could not be unpickled: SystemExit: usage: train.py FILE",
}


RAY = [pytest.mark.system, pytest.mark.xdist_group("ray")]


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def ray_node(runner, tmp_path_factory):
    """The one node of a private Ray."""
    from rlx.cluster.ray import RayCluster

    folder = tmp_path_factory.mktemp("run")
    (folder / "run.json").touch()
    stack = contextlib.AsyncExitStack()
    [node] = runner.run(
        stack.enter_async_context(RayCluster(RayConfig(gpus_per_node=0, stall_timeout=30)).allocate(folder))
    )
    yield node
    runner.run(stack.aclose())


@pytest.fixture(
    params=["child", pytest.param("actor", marks=RAY), pytest.param("actor's child", marks=[*RAY, pytest.mark.matrix])]
)
def with_worker(request, runner, monkeypatch):
    """Runs an async function that takes a new worker."""
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/src:{ROOT}")
    node = LocalNode(Machine.here(LOOPBACK, [])) if request.param == "child" else request.getfixturevalue("ray_node")

    async def run(test, factory=Remote, stall_timeout=math.inf):
        async with asyncio.timeout(120):
            plain = request.param != "actor"
            worker = await node.start("test worker", factory, stall_timeout=stall_timeout, plain_process=plain)
            try:
                await test(worker)
            finally:
                await worker.close()

    def run_test(*args, **kwargs):
        runner.run(run(*args, **kwargs))

    run_test.kind = request.param
    return run_test


def test_results_come_from_another_process_and_a_slow_call_holds_up_no_other(with_worker):
    async def test(worker):
        assert await worker.call("pid") != os.getpid()
        waiting = asyncio.create_task(worker.call("wait"))
        values = [None, 0, {"a": [1.5]}, os.urandom(2**22)]
        assert await asyncio.gather(*(worker.call("echo", value) for value in values)) == values
        for array in (np.arange(3), np.arange(10**5).reshape(100, -1), np.arange(10**5).reshape(100, -1).T[::2]):
            echoed = await worker.call("echo", array)
            assert np.array_equal(echoed, array) and echoed.flags.writeable
        assert not waiting.done()
        await worker.call("release")
        assert await waiting == "released"

    with_worker(test)


def test_an_error_of_the_run_keeps_its_class_and_any_other_brings_its_traceback(with_worker):
    async def test(worker):
        with pytest.raises(UserError, match=r"^optim\.lr is too high$"):
            await worker.call("fail", "user")
        with pytest.raises(RuntimeError, match=r"(?s)workers\.py.* in fail.*KeyError: 'weights'"):
            await worker.call("fail", "bug")
        with pytest.raises(RuntimeError, match="NoException: a key is missing"):
            await worker.call("fail", "no exception")
        assert await worker.call("echo", 1) == 1

    with_worker(test)


def test_a_cancelled_call_is_cancelled_in_the_worker(with_worker):
    async def test(worker):
        waiting = asyncio.create_task(worker.call("wait"))
        await asyncio.sleep(0)
        waiting.cancel()
        await asyncio.wait([waiting])
        while not (events := await worker.call("events")):
            await asyncio.sleep(0.01)
        assert events == ["cancelled"]

    with_worker(test)


def test_the_calls_of_one_turn_of_the_loop_begin_together_and_in_order(with_worker):
    async def test(worker):
        batches = await asyncio.gather(*(worker.call("join_batch", number) for number in range(200)))
        assert batches == [list(range(200))] * 200

    with_worker(test)


@pytest.mark.parametrize("ending", ["exited with status 3", "was killed by signal 9"])
def test_a_death_fails_the_calls_in_progress_and_all_later_ones(with_worker, ending):
    async def test(worker):
        calls = [asyncio.create_task(worker.call("wait"))]
        pid = await worker.call("pid")
        if "signal" in ending:
            os.kill(pid, signal.SIGKILL)
        else:
            calls.append(asyncio.create_task(worker.call("exit", 3)))
        described = r" on 127\.0\.0\.1\) has died" if with_worker.kind == "actor" else rf"\) {ending}"
        for call in [*calls, worker.call("echo", 1)]:
            with pytest.raises(WorkerDiedError, match=rf"The test worker \(pid {pid}{described}"):
                await call
        assert not worker.alive

    with_worker(test)


@pytest.mark.parametrize(
    ("method", "state"),
    [("freeze", "no sign of life"), pytest.param("wait", "alive but blocked", marks=pytest.mark.system)],
)
def test_a_stalled_worker_is_killed_and_the_error_says_how_it_stalled(with_worker, method, state):
    async def test(worker):
        with pytest.raises(WorkerDiedError, match=f"stalled: .* for its {method}, and it .*{state}"):
            await worker.call(method)

    with_worker(test, stall_timeout=0.5 if (method, with_worker.kind) == ("freeze", "child") else 4)


@pytest.mark.system
def test_a_long_call_that_makes_progress_is_no_stall(with_worker):
    async def test(worker):
        assert await worker.call("work_steadily", 6) == "done"

    with_worker(test, stall_timeout=3)


def test_what_cannot_travel_fails_only_its_call_in_either_direction(with_worker):
    async def test(worker):
        waiting = asyncio.create_task(worker.call("wait"))
        for kind, cause in AWKWARD.items():
            # In one turn of the loop, so that the good messages share a frame with the bad ones.
            calls = [("echo", 1), ("echo", awkward(kind)), ("make", kind), ("echo", 2)]
            first, sent, returned, last = await asyncio.gather(
                *(worker.call(*call) for call in calls), return_exceptions=True
            )
            assert (first, type(sent), type(returned), last) == (1, SerializationError, SerializationError, 2)
            assert str(sent).startswith(f"The arguments of `echo` for the test worker {cause}")
            assert str(returned).startswith(f"The result of `make` in the test worker {cause}")
        await worker.call("release")
        assert await waiting == "released"

    with_worker(test)


def test_an_error_that_cannot_travel_is_quoted(with_worker):
    async def test(worker):
        with pytest.raises(SerializationError, match=r"\(UserError: the device is busy\) could not be pickled"):
            await worker.call("fail", "unpicklable")
        with pytest.raises(SerializationError, match=r"optim\.lr must not be -1\) could not be unpickled: TypeError"):
            await worker.call("fail", "unloadable")
        assert await worker.call("echo", 1) == 1

    with_worker(test)


@pytest.mark.parametrize("kind", ["lock", "missing module"])
def test_a_constructor_that_cannot_travel_is_not_taken_for_a_death(with_worker, kind):
    with pytest.raises(SerializationError, match=f"The constructor for the test worker {AWKWARD[kind]}"):
        with_worker(None, factory=partial(Remote, awkward(kind)))


def test_in_a_pool_it_is_the_failure_of_one_call_and_not_of_the_run():
    async def main():
        pool = KillablePool("grader", Remote, 1, timeout=60)
        try:
            with pytest.raises(RuntimeError, match=AWKWARD["missing module"]) as raised:
                await pool.call("make", "missing module")
            assert not isinstance(raised.value, RunError)
            assert await pool.call("echo", 1) == 1
        finally:
            await pool.close()

    asyncio.run(main())


@pytest.mark.system
@pytest.mark.matrix
def test_the_time_of_a_slow_start_is_not_held_against_the_first_call(with_worker):
    async def test(worker):
        assert await worker.call("work_steadily", 1.5) == "done"

    with_worker(test, factory=slow_to_build, stall_timeout=4)


@pytest.mark.system
@pytest.mark.matrix
def test_a_worker_that_is_stopped_while_it_starts_does_not_get_the_hour_of_one_that_loads(with_worker):
    with pytest.raises(WorkerDiedError, match=r"stalled: the run waited 2 s .* for its <create>"):
        with_worker(None, factory=stop_this_process, stall_timeout=2)


@pytest.mark.system
@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("plain_process", [False, True])
def test_an_actor_sees_only_its_gpus_and_the_drivers_variables(ray_node, runner, monkeypatch, plain_process):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/src:{ROOT}")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setattr(ray_node, "_machine", replace(ray_node.machine, gpus=["4", "5", "6"]))

    async def variables():
        options = {"gpus": [1, 2], "defaults": {"OMP_NUM_THREADS": "3"}, "plain_process": plain_process}
        actor = await ray_node.start("rank", Remote, stall_timeout=math.inf, **options)
        try:
            return [await actor.call("variable", n) for n in ("CUDA_VISIBLE_DEVICES", "NCCL_DEBUG", "OMP_NUM_THREADS")]
        finally:
            await actor.close()

    assert runner.run(variables()) == ["5,6", "INFO", os.environ.get("OMP_NUM_THREADS", "3")]
    assert "RAY_AUTH_TOKEN" not in os.environ


@pytest.fixture
def with_actors(ray_node, runner, monkeypatch):
    """Runs an async function that takes three new actors."""
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/src:{ROOT}")

    async def run(test, stall_timeout):
        async with asyncio.timeout(120):
            starts = (ray_node.start(f"actor {index}", Remote, stall_timeout=stall_timeout) for index in range(3))
            actors = await asyncio.gather(*starts)
            try:
                await test(*actors)
            finally:
                await asyncio.gather(*(actor.close() for actor in actors))

    return lambda test, stall_timeout=math.inf: runner.run(run(test, stall_timeout))


@pytest.mark.system
@pytest.mark.xdist_group("ray")
def test_bulk_goes_from_actor_to_actor_without_the_caller_and_outlives_its_maker(with_actors):
    async def test(maker, first, second):
        result = await maker.call("with_bulk", 10**6)
        assert result["small"] == 10**6 and isinstance(result["large"], Stored)
        await maker.close()
        shared = await first.share({"nested": [result["large"]]})
        for actor in (first, second):
            array = (await actor.call("echo", shared))["nested"][0]
            assert array.flags.writeable and np.array_equal(array, np.arange(10**6))

    with_actors(test)


@pytest.mark.system
@pytest.mark.xdist_group("ray")
def test_an_actor_calls_another_directly_and_the_owner_ends_that_when_it_freezes(with_actors):
    async def test(caller, called, idle):
        pid = await called.call("pid")
        assert await caller.call("call_other", called, "pid") == pid
        caller.excused = ("call_other",)
        (process := psutil.Process(pid)).suspend()
        with pytest.raises(RunError, match=rf"The actor 1 \(pid {pid} .* has died") as raised:
            await caller.call("call_other", called, "pid")
        assert not isinstance(raised.value, WorkerDiedError)  # which would pass for the caller's own death
        assert "stalled" in str(await called.death())
        assert_gone([process], seconds=0)
        assert caller.alive and idle.alive

    with_actors(test, stall_timeout=4)


@pytest.mark.system
@pytest.mark.matrix
@pytest.mark.xdist_group("ray")
def test_a_suspended_driver_loses_no_actor_and_no_answer(with_actors):
    """Ray's servers drop the connection of a peer that has been silent for 30 s."""

    async def test(working, idle, _):
        calls = asyncio.gather(working.call("work_steadily", 40), working.call("join_batch", 1))
        await working.call("pid")
        suspend = f"kill -STOP {os.getpid()}; sleep 50; kill -CONT {os.getpid()}"
        await (await asyncio.create_subprocess_shell(suspend)).wait()
        assert await calls == ["done", [1]]
        assert await working.call("events") == [1] and await idle.call("echo", 2) == 2

    with_actors(test, stall_timeout=30)


@pytest.mark.system
def test_an_actor_that_ray_ends_for_its_memory_is_said_to_have_ended_so():
    from ray.exceptions import OutOfMemoryError

    from rlx.cluster.ray.client import cause_of_death

    usage = "Memory on the node (IP: 10.0.0.2, ID: 5a96) was 22.52GB used / 23.54GB limit (0.956)"
    error = OutOfMemoryError(
        f"1 worker(s) were killed due to the node running low on memory. {usage}\nRefer to a page."
    )
    assert cause_of_death(error) == f"Ray ended it, because its node ran out of host memory. {usage}."
