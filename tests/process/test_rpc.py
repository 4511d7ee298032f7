"""Calls of an object in another process: in a child, and through the relay of a real Ray."""

import asyncio
import contextlib
import math
import os
import secrets
import signal
from functools import partial
from pathlib import Path

import pytest

from rlx.cluster.ray import _Relay
from rlx.cluster.ray_gateway import Gateway, NodeLostError
from rlx.errors import RunError, UserError
from rlx.process.link import Child, Launch, SerializationError
from rlx.process.pool import KillablePool
from rlx.process.subprocesses import private_ray, ray_scratch
from rlx.process.worker import Worker, WorkerDiedError
from tests.support.workers import Remote, awkward

AWKWARD = {
    "lock": "could not be pickled: TypeError: cannot pickle '_thread.lock' object",
    "missing module": "could not be unpickled: ModuleNotFoundError: No module named 'only_in_the_other_process'",
    "exit": "could not be unpickled: SystemExit: usage: train.py FILE",
}


@contextlib.asynccontextmanager
async def ray_node(folder):
    """How to start a process on the one node of a private Ray."""
    (folder / "run.json").touch()
    with ray_scratch() as scratch:
        gateway = await Worker.start(Launch("Ray client", variables=private_ray(Path(scratch))), Gateway)

        async def spawn(launch):
            token = secrets.token_hex(8)
            return _Relay(gateway, 0, token, await gateway.call("spawn", 0, token, launch))

        try:
            await gateway.call("connect", None, scratch)
            await gateway.call("reserve", 1, 0, folder)
            yield spawn
            await gateway.call("disconnect")
        finally:
            await gateway.close()


@pytest.fixture(
    scope="module", params=["child", pytest.param("ray", marks=[pytest.mark.system, pytest.mark.xdist_group("ray")])]
)
def with_worker(request, tmp_path_factory):
    """Runs an async function that takes a new worker."""

    async def run(test, factory=Remote, stall_timeout=math.inf):
        async with asyncio.timeout(120):
            worker = await Worker.start(Launch("test worker"), factory, spawn=spawn, stall_timeout=stall_timeout)
            try:
                await test(worker)
            finally:
                await worker.close()

    with asyncio.Runner() as runner:
        stack, spawn = contextlib.AsyncExitStack(), Child.spawn
        if request.param == "ray":
            spawn = runner.run(stack.enter_async_context(ray_node(tmp_path_factory.mktemp("run"))))
        yield lambda *args, **kwargs: runner.run(run(*args, **kwargs))
        runner.run(stack.aclose())


def test_results_come_from_another_process_and_a_slow_call_holds_up_no_other(with_worker):
    async def test(worker):
        assert await worker.call("pid") != os.getpid()
        waiting = asyncio.create_task(worker.call("wait"))
        values = [None, 0, {"a": [1.5]}, os.urandom(2**22)]
        assert await asyncio.gather(*(worker.call("echo", value) for value in values)) == values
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
        for call in [*calls, worker.call("echo", 1)]:
            with pytest.raises(WorkerDiedError, match=rf"The test worker \(pid {pid}\) {ending}"):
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

    with_worker(test, stall_timeout=0.5 if method == "freeze" else 4)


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


def test_a_start_is_tried_again_while_ray_restarts_the_nodes_actor(monkeypatch):
    outcomes = [NodeLostError("the actor is restarting"), "pid 12"]

    async def relay(*_):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    gateway = Gateway()
    monkeypatch.setattr(gateway, "relay", relay)
    assert asyncio.run(gateway.spawn(0, "token", Launch("engine"))) == "pid 12"
    outcomes.append(UserError("it has no such Python"))
    with pytest.raises(UserError, match="no such Python"):
        asyncio.run(gateway.spawn(0, "token", Launch("engine")))
