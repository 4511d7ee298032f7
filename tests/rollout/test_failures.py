import asyncio
import time

import pytest

from rlx import Task
from rlx.config.sections import RolloutConfig
from rlx.errors import UserError
from rlx.process.pool import KillablePool
from rlx.process.timeouts import fair_timeout
from rlx.records import Group
from rlx.rollout.failures import FailureTracker
from tests.support.runs import read_jsonl
from tests.support.workers import Sleeper


def group(failed, env="one", cause="OSError: gone", left_out=True):
    trajectories = [None] * (10 - failed * left_out)
    return Group(Task("t", env, [], None, {}, "line 3"), 0, "scored", trajectories, [cause] * failed)


def watch(groups, **settings):
    FailureTracker(10, RolloutConfig(**settings)).after(groups)


def test_a_high_rate_of_failures_stops_the_run_although_no_group_fails_whole():
    watch([group(5)] * 7)
    with pytest.raises(UserError, match=r"40 of the last 80 episodes failed.*max_failure_rate=0.4.*line 3: OSError"):
        watch([group(5)] * 8)


def test_the_rate_is_that_of_the_latest_groups_and_of_each_environment():
    with pytest.raises(UserError, match="of the last 640"):
        watch([group(0)] * 5000 + [group(9)] * 40)
    with pytest.raises(UserError, match="in the environment rare"):
        watch(([group(0)] * 20 + [group(6, "rare")]) * 10)


def test_what_is_no_high_rate_of_failures():
    watch([group(3), group(0), group(10), group(1)] * 100)
    watch([group(7, cause="UnscoredError: it does not apply")] * 100)
    watch([group(7, left_out=False)] * 100)  # they are trained, with rollout.failure_reward
    watch([group(9)] * 100, max_failure_rate=1.0)


def test_a_timeout_does_not_count_the_time_in_which_the_driver_stood_still():
    async def main():
        asyncio.get_running_loop().call_soon(time.sleep, 0.5)
        async with fair_timeout(0.2):
            for _ in range(3):  # as an answer that is ready takes some turns of the loop to arrive
                await asyncio.sleep(0.001)
        with pytest.raises(TimeoutError):
            async with fair_timeout(0.01):
                await asyncio.Event().wait()

    asyncio.run(main())


def test_a_graders_time_is_what_it_computes_and_not_what_it_waits_for_a_processor(tmp_path):
    async def main():
        pool = KillablePool("grader", Sleeper, 1, timeout=0.2, by_processor_time=True)
        await pool.start()
        asyncio.get_running_loop().call_later(0.05, time.sleep, 0.3)
        assert await pool.call("work", 0.6, tmp_path)
        with pytest.raises(TimeoutError):
            await pool.call("spin")

    asyncio.run(main())


def test_a_run_looks_at_each_group_once(rlx, small, monkeypatch):
    real, seen = FailureTracker.after, []
    monkeypatch.setattr(FailureTracker, "after", lambda self, groups: seen.extend(groups) or real(self, groups))
    rlx(*small, "run.steps=2")
    assert [each.task.id for each in seen] == [entry["task_id"] for entry in read_jsonl("run/ledger.jsonl")]
