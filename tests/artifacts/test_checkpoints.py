import asyncio
from pathlib import Path

import pytest

from rlx.artifacts.checkpoints import Checkpoints, RunState
from rlx.config.sections import CheckpointConfig


@pytest.mark.parametrize(
    ("scores", "settings", "kept"),
    [
        ([0.9, 0.5, 0.1], {"keep_top_k": 1}, [1, 3]),
        ([0.9, 0.1, 0.5], {"keep_top_k": 1, "mode": "min"}, [2, 3]),
        ([0.1, 0.5, 0.9], {"keep_top_k": 1}, [3]),
        ([-1.0, None, None, None], {"keep_top_k": 1}, [1, 4]),
        ([None] * 4, {"keep_top_k": 2}, [3, 4]),
        ([0.5, 0.5, 0.1], {"keep_top_k": 1}, [2, 3]),
        ([0.9, 0.5], {"keep_top_k": 0}, [2]),
        ([0.1] * 11, {"keep_top_k": None}, list(range(1, 12))),
    ],
)
def test_the_best_and_the_newest_are_kept(scores, settings, kept):
    checkpoints = Checkpoints(Path("checkpoints"))
    for step, score in enumerate(scores, 1):
        state = RunState(step, {} if score is None else {"val/reward": score})
        asyncio.run(checkpoints.save(state, lambda _: asyncio.sleep(0)))
        checkpoints.prune(CheckpointConfig(metric="val/reward", **settings))
    assert checkpoints.steps() == kept
    assert checkpoints.newest().step == len(scores)


def lacking(reward, floor):
    return {"val/reward": reward, "val/failed_episodes": 3, "val/reward_floor": floor}


@pytest.mark.parametrize(
    ("validations", "kept"),
    [
        ([{"val/reward": 0.3}, lacking(1.0, 0.25), lacking(0.9, 0.3)], [1, 4]),
        ([lacking(1.0, 0.1), lacking(0.6, 0.55), lacking(0.7, 0.4)], [2, 4]),
        ([{"val/reward": 0.3}, lacking(0.8, 0.79), lacking(1.0, 0.2)], [1, 2, 4]),  # the second is surely better
    ],
)
def test_a_validation_with_failures_takes_the_place_of_no_whole_one(validations, kept):
    checkpoints = Checkpoints(Path("checkpoints"))
    for step, metrics in enumerate([*validations, {}], 1):
        asyncio.run(checkpoints.save(RunState(step, metrics), lambda _: asyncio.sleep(0)))
        checkpoints.prune(CheckpointConfig(metric="val/reward", mode="max", keep_top_k=1))
    assert checkpoints.steps() == kept
