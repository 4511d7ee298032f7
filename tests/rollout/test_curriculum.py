"""The shipped curriculum and the limit on skips, without a run."""

import random
from statistics import fmean

import numpy as np
import pytest

from rlx.config.algorithms import GrpoConfig
from rlx.errors import UserError
from rlx.records import Group, Reward, Task, Trajectory
from rlx.rollout.curriculum import PassRateCurriculum
from rlx.rollout.skips import BY_CURRICULUM, SkipLimit

TASK = Task("t", "test", [], None, {}, "here")


def group(rewards, epoch=0):
    tokens = np.zeros(1, np.float32)
    return Group(TASK, epoch, "scored", [Trajectory([], tokens, tokens, [], 1, "stop", Reward(r)) for r in rewards])


def share_played(curriculum):
    return fmean(curriculum.admits(epoch, TASK) for epoch in range(3000))


@pytest.mark.parametrize("group_size", [1, 8])
@pytest.mark.parametrize(
    ("history", "rate"),
    [([[0, 0]] * 3, 1 / 16), ([[1, 2]] * 3, 15 / 16), ([[0, 0]] * 3 + [[0.9, 1]], 9 / 32), ([[0, 0]] * 9, 1 / 1024)],
)
def test_a_task_is_played_as_often_as_a_group_of_it_would_be_mixed(history, rate, group_size):
    config = GrpoConfig(group_size=group_size, curriculum_decay=0.5, curriculum_min_probability=0.1)
    curriculum = PassRateCurriculum(config, 0, "data", None)
    assert share_played(curriculum) == 1
    for rewards in history:
        curriculum.update([group(rewards)])
    assert curriculum.state()["rates"] == {"t": rate}
    rng = random.Random(0)
    mixed = fmean(len({rng.random() < rate for _ in range(8)}) == 2 for _ in range(3000))
    assert share_played(curriculum) == pytest.approx(max(mixed, 0.1), abs=0.035)
    assert share_played(PassRateCurriculum(config, 0, "data", curriculum.state())) == share_played(curriculum)
    assert share_played(PassRateCurriculum(config, 0, "other data", curriculum.state())) == 1


def test_a_reward_that_never_passes_is_named(caplog):
    curriculum = PassRateCurriculum(GrpoConfig(), 0, "data", None)
    curriculum.update([group([0.1, 0.7])])
    assert not caplog.text
    curriculum.update([group([0.1, 0.7], epoch=1)])
    assert "algorithm.curriculum_pass_reward=1" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_skips_count_in_the_order_of_the_data_whichever_finishes_first(seed):
    kinds = {
        "s": Group(TASK, 0, "skipped"),
        "c": Group(TASK, 0, "skipped", skip_reason=BY_CURRICULUM),
        "l": Group(TASK, 0, "too_long"),
        "p": Group(TASK, 0, "scored"),
    }
    rng = random.Random(seed)
    outcomes = "".join(rng.choices("sssclp", k=30))
    longest = max(streak.count("s") for streak in outcomes.split("p"))

    def note_all(limit):
        for index in rng.sample(range(30), 30):
            limit.note(index, kinds[outcomes[index]])

    note_all(SkipLimit(longest + 1))
    with pytest.raises(UserError, match=f"{longest} tasks in a row"):
        note_all(SkipLimit(longest))
