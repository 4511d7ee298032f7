"""The pool of rollout workers over workers that are plain objects, and how many a run has."""

import asyncio
import itertools
import logging
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from rlx.config.workers import WorkerPlace
from rlx.errors import BulkLostError, RunError, UserError
from rlx.generation.idle_time import TimedEngine
from rlx.generation.router import EngineRouter, Replicas
from rlx.process.log_forwarding import LogReceiver
from rlx.process.worker import WorkerDiedError
from rlx.records import Request, Sampling, Task
from rlx.rollout.groups import Assignment
from rlx.rollout.pool import WorkerPool
from tests.generation.test_pool import Fake as FakeEngine


class Fake:
    """Holds each group until `answering` is set. Its state counts the steps that it has heard of."""

    def __init__(self, index):
        self.index, self.groups, self.steps, self.replicas = index, [], 0, None
        self.answering, self.died = asyncio.Event(), asyncio.Event()

    @property
    def alive(self):
        return not self.died.is_set()

    async def call(self, method, *args):
        if method == "play":
            self.groups.append(args[0].epoch)
            await self.answering.wait()
        if method == "next_logs":
            await self.died.wait()
        if not self.alive:
            raise WorkerDiedError(f"worker {self.index} died")
        if method == "restore" and args[0]:
            self.steps = args[0]["env"]
        if method == "use_engines":
            self.replicas = args[0]
        self.steps += method == "on_step"
        state = {"env": self.steps}
        return {"play": self, "restore": state, "close": []}.get(method, ({"by": self.index}, state))

    async def death(self):
        await self.died.wait()
        return WorkerDiedError(f"worker {self.index} died")

    async def close(self):
        self.died.set()
        self.answering.set()


def with_workers(test, count=2, max_restarts=1, env_state=None, early_deaths=0):
    async def main():
        workers, listeners, tries = [], [], itertools.count()

        async def start(index):
            if next(tries) < early_deaths:
                raise WorkerDiedError("it died while it started")
            workers.append(Fake(index))
            return workers[-1]

        async def play(number):
            assignment = Assignment(Task("t", "env", [], None, {}, "here"), number, 1, Sampling(1), 0)
            task = asyncio.create_task(pool.play(assignment))
            await asyncio.sleep(0.01)
            return task

        pool = WorkerPool([partial(start, index) for index in range(count)], env_state, max_restarts=max_restarts)
        await pool.start()
        await pool.connect(SimpleNamespace(version=0, subscribe=listeners.append))
        await asyncio.wait_for(test(SimpleNamespace(pool=pool, workers=workers, play=play, announce=listeners[0])), 10)
        await pool.close()
        assert not any(worker.alive for worker in workers)

    asyncio.run(main())


def test_only_the_groups_of_a_dead_worker_run_again_until_the_restarts_are_used_up():
    async def test(run):
        playing = [await run.play(number) for number in range(4)]
        assert [worker.groups for worker in run.workers] == [[0, 2], [1, 3]]
        await run.workers[0].close()
        await asyncio.sleep(0.01)
        assert sorted(run.workers[1].groups + run.workers[2].groups) == [0, 1, 2, 3]
        run.workers[1].answering.set()
        run.workers[2].answering.set()
        assert all(worker.alive for worker in await asyncio.gather(*playing))
        await run.workers[1].close()
        await asyncio.sleep(0.01)
        with pytest.raises(RunError, match=r"worker 1 died\nThe cluster\.max_restarts=1 restarts of rollout workers"):
            await (await run.play(4))

    with_workers(test)


def test_work_on_bulk_gets_one_more_try_after_a_death():
    async def test(run):
        tried = []

        async def work(worker, deaths):
            tried.append(worker)
            if len(tried) <= deaths:
                await worker.close()
            return await worker.call("restore", None)

        assert await run.pool.with_worker(partial(work, deaths=1)) == {"env": 0}
        assert tried == run.workers
        with pytest.raises(BulkLostError, match="Two rollout workers died"):
            await run.pool.with_worker(partial(work, deaths=4))

    with_workers(test, count=1, max_restarts=3)


def test_a_worker_that_dies_while_it_starts_is_restarted():
    async def test(run):
        assert sorted(worker.index for worker in run.workers) == [0, 1]

    with_workers(test, early_deaths=1)


def test_a_restarted_worker_has_the_latest_state_and_the_latest_engines():
    async def test(run):
        assert await run.pool.on_step(6, {}) == {"by": 0}
        run.announce(replicas := Replicas(number=3))
        await run.workers[0].close()
        await run.pool.on_step(7, {})
        assert (run.workers[1].steps, run.workers[1].replicas) == (7, replicas)
        assert await run.pool.env_state() == {"env": 7}

    with_workers(test, count=1, env_state={"env": 5})


def test_states_that_differ_are_refused():
    async def test(run):
        run.workers[0].steps, run.workers[1].steps = float("nan"), float("nan")
        await run.pool.env_state()
        run.workers[1].steps = 9
        with pytest.raises(UserError, match="copies of env return different values from state_dict"):
            await run.pool.env_state()

    with_workers(test)


@pytest.mark.parametrize(("count", "nodes"), [(1, 1), (3, 1), (2, 4), (5, 2), (16, 16), (17, 4)])
@pytest.mark.parametrize("limit", [1, 8, 33])
def test_the_workers_shares_add_up_to_the_limit_of_the_run_and_of_each_node(count, nodes, limit):
    places = [WorkerPlace(index, count, nodes) for index in range(count)]
    shares = [place.share(limit) for place in places]
    assert sum(shares) == limit and max(shares) - min(shares) <= 1
    for node in range(min(count, nodes)):
        assert sum(place.share_of_node(limit) for place in places if place.node == node) == limit


def test_routers_begin_at_different_replicas_and_ignore_older_news():
    async def main():
        engines = {index: FakeEngine(f"engine {index}") for index in range(4)}
        for worker in range(4):
            engines[worker].answering.set()
            router = EngineRouter(offset=worker / 4)
            router.use(Replicas(engines, number=2))
            router.use(Replicas({0: engines[0]}, number=1))
            await router.generate(Request(np.array([worker]), Sampling(1), 0))
        return [len(engine.requests) for engine in engines.values()]

    assert asyncio.run(main()) == [1, 1, 1, 1]


def test_an_engine_is_busy_while_it_has_any_request(monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0, 1, 2, 4, 7, 10, 11]).__next__)
    monkeypatch.setattr("rlx.generation.idle_time.time", clock)

    async def main():
        engine = TimedEngine(lambda: SimpleNamespace(generate=asyncio.sleep))
        await asyncio.gather(engine.generate(0), engine.generate(0))  # from 1 to 4, and from 2 to 7
        return engine.take_busy_seconds(), engine.take_busy_seconds()

    assert asyncio.run(main()) == (6, 0)


def test_a_kind_of_failure_that_several_workers_log_is_shown_once():
    shown, logger = [], logging.getLogger("a worker's logger")
    logger.addFilter(lambda record: shown.append(record.getMessage()))
    records = [{"name": logger.name, "levelno": logging.WARNING, "msg": f"100% of row {n}"} for n in range(4)]
    LogReceiver("kind").show([records[0] | {"kind": 1}, records[1] | {"kind": 1}, records[2] | {"kind": 2}, records[3]])
    assert shown == ["100% of row 0", "100% of row 2", "100% of row 3"]


RAY = "cluster=ray cluster.nodes=4"
OWN = "env._target_=tests.support.envs.ThreeTurns"
SANDBOX = "env=tools data.train=generated:rlx.envs.word_problems.word_problems env.sandbox.max_concurrent=2"


@pytest.mark.parametrize(
    ("settings", "plan"),
    [
        ("env=math", None),
        ("env=math rollout.workers=1", None),
        ("env=math rollout.workers=3", "in 3 rollout workers"),
        ("env=math cluster=ray", None),
        (f"env=math {RAY}", "in 4 rollout workers"),
        (f"env=math {RAY} rollout.workers=1", "in 1 rollout worker"),
        (f"{OWN} {RAY}", "in the driver; rollout.workers would spread them"),
        (f"{OWN} {RAY} generation.top_p=0.9", "in 1 rollout worker"),
        (f"{OWN} {RAY} rollout.workers=8", "in 8 rollout workers"),
        (f"{SANDBOX} {RAY} env.sandbox.backend=remote env.sandbox.url=http://127.0.0.1:9", "in 2 rollout workers"),
    ],
)
def test_the_plan_says_where_episodes_are_played(rlx, tiny, settings, plan):
    data = "data.train=generated:rlx.envs.word_problems.word_problems"
    output = rlx(f"model.name={tiny()}", *dict.fromkeys([data, *settings.split()]), "dry_run=true")
    lines = [line.removeprefix("episodes").strip() for line in output.splitlines() if line.startswith("episodes")]
    assert lines == ([plan] if plan else [])


def test_more_workers_than_can_share_the_sandboxes_are_refused(rlx, tiny):
    output = rlx(f"model.name={tiny()}", *SANDBOX.split(), "rollout.workers=3", "dry_run=true", status=2)
    assert "rollout.workers=3 is more than the 2 that can share env.sandbox.max_concurrent=2" in output
