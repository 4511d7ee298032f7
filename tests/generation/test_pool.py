"""Routing and restarts, over engines that are plain objects."""

import asyncio
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from rlx.errors import RunError, UserError
from rlx.generation.pool import EnginePool
from rlx.process.worker import WorkerDiedError
from rlx.records import Completion, Request, Sampling
from tests.support.failing_start import FailingAtItsStart
from tests.support.gpus import node_with


class Fake:
    """Holds each request until `answering` is set."""

    def __init__(self, name):
        self.name, self.requests, self.version, self.deaf = name, [], 0, False
        self.answering, self.died = asyncio.Event(), asyncio.Event()

    @property
    def alive(self):
        return not self.died.is_set()

    async def call(self, method, *args):
        self.last_call = method
        if method == "resume" and not self.deaf:
            self.version = args[0]
        if method == "generate":
            self.requests.append(args[0])
            await self.answering.wait()
        if not self.alive:
            raise WorkerDiedError(self.name)
        return Completion(np.ones(1), np.ones(1), np.array([self.version]), "stop")

    async def death(self):
        await self.died.wait()
        return WorkerDiedError(f"{self.name} died")

    async def close(self):
        self.died.set()
        self.answering.set()


def with_replicas(test, count=2, max_restarts=1, affinity=1):
    async def main():
        engines = []

        async def start(index):
            engines.append(Fake(f"engine {index}"))
            return engines[-1]

        replicas = EnginePool([partial(start, n) for n in range(count)], max_restarts=max_restarts, affinity=affinity)
        await replicas.start()

        async def ask(prompt, episode=None):
            task = asyncio.create_task(replicas.generate(Request(np.array([prompt]), Sampling(1), 0, episode)))
            await asyncio.sleep(0.01)
            return task

        await asyncio.wait_for(test(replicas, engines, ask), 10)
        await replicas.close()

    asyncio.run(main())


def prompts(engines):
    return [[int(request.prompt_ids[0]) for request in engine.requests] for engine in engines]


def test_a_request_goes_to_the_least_loaded_and_an_episode_stays_where_it_began():
    async def test(replicas, engines, ask):
        for prompt, episode in [(1, 7), (2, 8), (3, 7), (4, 7), (5, 9), (6, None)]:
            await ask(prompt, episode)
        await replicas.release(7)
        await ask(7, 8)
        await ask(8, 7)
        assert prompts(engines) == [[1, 3, 4, 8], [2, 5, 6, 7]]

    with_replicas(test)


def test_a_group_shares_a_replica_as_far_as_the_balance_allows():
    async def test(replicas, engines, ask):
        for prompt in [1] * 4 + [2] * 4:
            await ask(prompt)
        assert prompts(engines) == [[1] * 4, [2] * 4]

    with_replicas(test, affinity=4)


def test_a_dead_engine_gets_the_current_weights_and_its_requests_again_until_the_restarts_are_used_up():
    async def test(replicas, engines, ask):
        async def send(to, frozen_too):
            sent.extend(to.values())

        sent = []
        await replicas.update(5, send)
        asked = await ask(1)
        await engines[0].close()
        await asyncio.sleep(0.01)
        engines[1].answering.set()
        assert ((await asked).versions.tolist(), sent, prompts(engines)) == ([5], engines, [[1], [1]])
        await engines[1].close()
        with pytest.raises(RunError, match=r"engine 0 died\nThe cluster\.max_restarts=1"):
            await (await ask(2))

    with_replicas(test, count=1)


def test_an_engine_that_stays_at_an_old_version_stops_the_run():
    async def test(replicas, engines, ask):
        engines[0].deaf = True
        engines[0].answering.set()
        await replicas.update(1)
        with pytest.raises(RunError, match="did not take effect"):
            await (await ask(1))

    with_replicas(test, count=1)


def test_an_engine_that_is_being_restarted_sleeps_with_the_others():
    async def test(replicas, engines, ask):
        async def send(to, frozen_too):
            await loaded.wait()

        loaded = asyncio.Event()
        loaded.set()
        await replicas.update(0, send)
        loaded.clear()
        await engines[0].close()
        await asyncio.sleep(0.01)
        sleeping = asyncio.create_task(replicas.sleep())
        await asyncio.sleep(0.01)
        assert not sleeping.done()
        loaded.set()
        await sleeping
        assert [engine.last_call for engine in engines[1:]] == ["sleep", "sleep"]

    with_replicas(test)


def start_after(endings, max_restarts):
    """Start a pool of one real process, whose starts end in these ways."""

    async def main():
        start = partial(node_with(0, "cpu").start, "engine", partial(FailingAtItsStart, "endings"), stall_timeout=60)
        pool = EnginePool([start], max_restarts=max_restarts, affinity=1)
        try:
            return await pool.start()
        finally:
            await pool.close()

    Path("endings").write_text("\n".join(endings))
    return asyncio.run(main())


def test_an_engine_that_dies_while_it_starts_is_started_again():
    assert start_after(["dies in its constructor", "dies", "lives"], max_restarts=2) == "capabilities"


def test_deaths_at_the_start_use_up_the_restarts():
    with pytest.raises(RunError, match=r"(?s)killed by signal 9.*cluster\.max_restarts=1"):
        start_after(["dies", "dies", "lives"], max_restarts=1)


def test_an_engine_that_raises_at_its_start_is_not_started_again():
    with pytest.raises(UserError, match="no such option"):
        start_after(["raises", "lives"], max_restarts=3)
    assert Path("endings").read_text() == "lives"
