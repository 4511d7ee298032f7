import math

import numpy as np
import pytest

from rlx.algorithms.advantages import decoupled_advantages, group_advantages, whiten
from rlx.algorithms.rewards import overlong_share, rescale
from rlx.algorithms.schedules import lr_factor


@pytest.mark.parametrize(
    ("rewards", "baseline", "normalize", "expected"),
    [
        ([1, 0, 0, 0], "mean", True, [1.5, -0.5, -0.5, -0.5]),
        ([1, 1, 0, 0], "mean", True, [0.86602, 0.86602, -0.86602, -0.86602]),
        ([1, 0], "mean", False, [0.5, -0.5]),
        ([1, 0, 0, 0], "leave_one_out", False, [1, -1 / 3, -1 / 3, -1 / 3]),
        ([1, 0, 0, 0], "leave_one_out", True, [2, -2 / 3, -2 / 3, -2 / 3]),
        ([0.95] + [0.35] * 7, "leave_one_out", True, [2.82841] + [-0.40406] * 7),
        ([2, 2], "none", False, [2, 2]),
    ],
)
def test_worked_advantages(rewards, baseline, normalize, expected):
    assert group_advantages(rewards, baseline, normalize) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
@pytest.mark.parametrize("rewards", [[1] * 4, [0.35] * 8, [0.1] * 3, [0.7], []])
def test_equal_rewards_give_exact_zeros(baseline, rewards):
    assert group_advantages(rewards, baseline, True) == [0.0] * len(rewards)


def test_whitening_is_over_tokens():
    long, short = whiten([np.float32([1, 1, 1]), np.float32([-1])])
    assert [*long, *short] == pytest.approx([1 / math.sqrt(3)] * 3 + [-math.sqrt(3)])
    assert not whiten([np.float32([0.35] * 7)])[0].any()
    assert whiten([]) == []


def test_rescaling_clamps_and_maps():
    assert [rescale(reward, (0, 1), (-1, 1)) for reward in (-3, 0, 0.75, 9)] == [-1, -1, 0.5, 1]


def test_the_overlong_penalty_ramps_and_has_a_floor():
    assert [overlong_share(length, 100, 0.2) for length in (10, 80, 90, 100, 500)] == [0, 0, 0.5, 1, 1]
    assert overlong_share(100, 100, 0.0) == 0


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine", [0.5, 1, 1, 0.8828, 0.6, 0.3172]),
    ],
)
def test_warm_up_and_decay(schedule, expected):
    assert [lr_factor(update, 6, 2, schedule, 0.2) for update in range(6)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "rewards",
    [
        [0.1 * 3, 0.3],
        [0.0, 0.7 + 0.1 - 0.8],
        [float(np.float32(0.6) + np.float32(0.1)), 0.7],
        [1e9 * 1.1, 1.1e9],
    ],
)
def test_rewards_that_differ_only_by_rounding_have_no_advantage(rewards):
    assert rewards[0] != rewards[1] or abs(rewards[0]) > 1
    assert group_advantages(rewards, "mean", normalize=True) == [0, 0]
    assert decoupled_advantages([{"a": value} for value in rewards], {"a": 1}, "mean", normalize=True) == [0, 0]


@pytest.mark.parametrize("rewards", [[1.0, 1.00001], [1e-9, 2e-9], [1e9, 1e9 + 1], [-1e-7, 0.0]])
def test_small_real_differences_still_count(rewards):
    worse, better = group_advantages(rewards, "mean", normalize=False)
    assert worse < 0 < better


def test_parts_that_cancel_leave_no_advantage():
    parts = [{"short": 1.0, "long": 0.0}, {"short": 0.0, "long": 7.0}]
    assert decoupled_advantages(parts, {"short": 1, "long": 1}, "mean", normalize=True) == [0, 0]
