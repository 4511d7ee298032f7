import random

import pytest

from rlx.records import Group
from rlx.rollout.scheduler import Scheduler


@pytest.mark.parametrize("staleness", [0, 1, 3])
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("skips", [0, 8])
def test_each_place_ends_once_in_order_and_within_the_bound_through_restarts(seed, staleness, skips):
    def keeps_place(group):
        return group.outcome == "skipped"

    rng, size, steps = random.Random(seed), 4, 12
    scheduler, running, started_at, ended = Scheduler(size, staleness, 0, keeps_place), [], {}, []

    def start_round(version):
        if scheduler.may_start_round:
            while (place := scheduler.admit()) is not None:
                running.append(place)
                started_at[place] = version
        assert len(running) <= (staleness + 1) * size

    def finish_one(version):
        place = running.pop(rng.randrange(len(running)))
        scheduler.finish(
            place, Group(place, 0, rng.choice(["scored", "scored", "filtered", "failed", *["skipped"] * skips]))
        )
        start_round(version)

    for version in range(steps):
        if rng.random() < 0.3:  # a kill: only the cursor survives
            scheduler = Scheduler(size, staleness, scheduler.cursor, keeps_place)
            running.clear()
        scheduler.open(steps - version)
        start_round(version)
        while (groups := scheduler.take()) is None:
            finish_one(version)
        trained = [group.task for group in groups if group.outcome == "scored"]
        places = [group.outcome for group in groups if group.outcome in ("scored", "skipped")]
        assert len(places) % size == 0
        assert set(places[:-size]) <= {"skipped"}
        assert trained
        assert max(version - started_at[place] for place in trained) <= staleness
        ended += [group.task for group in groups]
        while running and rng.random() < 0.8:  # sampling goes on during the update
            finish_one(version)
    assert ended == list(range(scheduler.cursor))
    assert not running


def test_a_synchronous_run_replaces_groups_only_between_rounds():
    scheduler = Scheduler(2, 0)
    scheduler.open(5)
    assert [scheduler.admit() for _ in range(3)] == [0, 1, None]
    scheduler.finish(1, Group(1, 0, "filtered"))
    assert not scheduler.may_start_round
    scheduler.finish(0, Group(0, 0, "scored"))
    assert scheduler.may_start_round
    assert [scheduler.admit(), scheduler.admit()] == [2, None]
