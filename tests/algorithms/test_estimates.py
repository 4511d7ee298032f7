import itertools
import random
from collections import Counter
from statistics import fmean

import numpy as np
import pytest
import torch

from rlx.algorithms.advantages import gae
from rlx.algorithms.distillation import top_k_kl
from rlx.algorithms.estimates import cons_at_k, interval, pass_at_k


def test_pass_and_cons_equal_a_count_over_all_subsets():
    rng = random.Random(0)
    for _ in range(150):
        answers = [rng.choice("aabbcde") for _ in range(rng.randint(1, 9))]
        right, k = [answer in "ad" for answer in answers], rng.randint(1, len(answers))
        subsets = [Counter(subset) for subset in itertools.combinations(answers, k)]
        winners = [[answer for answer in votes if votes[answer] == max(votes.values())] for votes in subsets]
        assert pass_at_k(right, k) == pytest.approx(fmean("a" in votes or "d" in votes for votes in subsets))
        assert cons_at_k(answers, right, k) == pytest.approx(fmean(fmean(a in "ad" for a in own) for own in winners))


def test_cons_needs_no_list_of_subsets():
    answers = ["a", "b"] * 128
    assert cons_at_k(answers, [answer == "a" for answer in answers], 64) == pytest.approx(0.5)


def test_intervals():
    assert interval([1] * 15 + [0] * 35, 0.95) == pytest.approx((0.1903, 0.4383), abs=1e-3)  # Agresti and Coull's
    low, high = interval([0] * 30, 0.95)
    assert (low, high) == pytest.approx((0, 0.135), abs=1e-3)
    rng = np.random.default_rng(0)
    assert fmean(low < 3 < high for low, high in (interval(rng.normal(3, 2, 100), 0.95) for _ in range(500))) > 0.93


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (1, 0.95), (0.9, 0.5), (0.9, 0)])
def test_gae_equals_its_definition(gamma, lam):
    rewards, values = np.random.default_rng(0).normal(size=(2, 9)).astype(np.float32)
    deltas = [rewards[t] + gamma * (values[t + 1] if t < 8 else 0) - values[t] for t in range(9)]
    expected = [sum((gamma * lam) ** (u - t) * deltas[u] for u in range(t, 9)) for t in range(9)]
    advantages, returns = gae(rewards, values, gamma, lam)
    assert advantages == pytest.approx(expected, abs=1e-5)
    assert returns == pytest.approx(expected + values, abs=1e-5)


def test_the_top_k_kl_is_the_true_one_for_all_but_one_token_and_below_it_for_fewer():
    student, teacher = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    kl = torch.nn.functional.kl_div
    forward, reverse = (
        kl(*pair, reduction="none", log_target=True).sum(1) for pair in [(student, teacher), (teacher, student)]
    )
    torch.testing.assert_close(top_k_kl(student[:, :7], teacher[:, :7], 0.3), 0.3 * forward + 0.7 * reverse)
    assert (top_k_kl(student[:, :3], teacher[:, :3], 0.0) < reverse).all()
