import math
from collections import Counter

import pytest
import torch

from rlx.errors import RunError
from rlx.generation.torch.sampler import restrict_to_kept_sets, sample
from rlx.records import Sampling


@pytest.mark.parametrize(
    ("probabilities", "settings", "expected"),
    [
        ([1 / 3, 2 / 3], {"temperature": 0.5}, [0.2, 0.8]),
        ([0.5, 0.0, 0.3, 0.2], {}, [0.5, 0.0, 0.3, 0.2]),
        ([0.2, 0.5, 0.3], {"top_k": 2}, [0.0, 0.625, 0.375]),
        ([0.2, 0.5, 0.3], {"top_p": 0.6}, [0.0, 0.625, 0.375]),
        ([0.2, 0.5, 0.3], {"top_p": 0.01}, [0.0, 1.0, 0.0]),
    ],
)
def test_tokens_and_logprobs_follow_the_sampling_distribution(probabilities, settings, expected):
    count = 1000
    logits = torch.tensor(probabilities).log().repeat(count, 1)
    tokens, logprobs = sample(logits, [Sampling(1, **settings)] * count, [index / count for index in range(count)])
    assert [Counter(tokens)[token] / count for token in range(len(expected))] == pytest.approx(expected, abs=2e-3)
    assert logprobs == pytest.approx([math.log(expected[token]) for token in tokens], abs=1e-6)


def test_the_rows_that_ask_get_their_kept_set_and_draw_from_just_that(device):
    logits = torch.tensor([[0.15, 0.5, 0.05, 0.3]] * 3 + [[0.25] * 4], device=device).log()
    settings = [
        Sampling(1, top_p=0.75, top_k=1024, return_kept_sets=True),
        Sampling(1, top_k=3),
        Sampling(1, 0.5, top_p=0.6, top_k=1024, return_kept_sets=True),
        Sampling(1, top_k=2, return_kept_sets=True),
    ]
    logits, sets = restrict_to_kept_sets(logits, settings)
    assert (sets[0].tolist(), sets[1], sets[2].tolist(), len(sets[3])) == ([1, 3], None, [1], 2)  # ties are cut
    tokens, logprobs = sample(logits, settings, [0.99] * 4)
    assert tokens == [3, 3, 1, max(sets[3])]
    assert logprobs == pytest.approx([math.log(p) for p in (0.375, 0.3 / 0.95, 1, 0.5)], abs=1e-6)


def test_greedy_rows_mix_with_sampled_ones():
    logits = torch.tensor([[0.0, 1.0]] * 2)
    assert sample(logits, [Sampling(1, 0.0), Sampling(1, 1.0)], [0.0, 0.0])[0] == [1, 0]


@pytest.mark.parametrize("vocabulary", [1000, 1024])
def test_each_row_draws_by_its_own_settings_as_one_running_sum_would(device, vocabulary):
    torch.manual_seed(0)
    logits, uniforms = 2 * torch.randn(60, vocabulary), [0.0, 1 - 2**-53, *torch.rand(58, dtype=torch.float64).tolist()]
    logits[:, -200:], logits[:, :130] = -torch.inf, -torch.inf  # whole blocks without weight, at both ends
    settings = [
        Sampling(1),
        Sampling(1, 0.7, top_k=50),
        Sampling(1, 1.3, top_p=0.8),
        Sampling(1, top_p=0.9, top_k=9),
    ] * 15
    tokens, logprobs = sample(logits.to(device), settings, uniforms)
    for row, setting, uniform, token, logprob in zip(logits, settings, uniforms, tokens, logprobs, strict=True):
        weights, order = (row.double() / setting.temperature).softmax(0).sort(descending=True)
        weights = weights[: setting.top_k] / weights[: setting.top_k].sum()
        kept = weights[weights.cumsum(0) - weights < setting.top_p] if setting.top_p < 1 else weights
        expected = torch.zeros(vocabulary, dtype=torch.float64).index_put((order[: len(kept)],), kept / kept.sum())
        assert expected[:token].sum() - 1e-6 <= uniform <= expected[: token + 1].sum() + 1e-6
        assert logprob == pytest.approx(float(expected[token].log()), abs=1e-4)


@pytest.mark.parametrize("setting", [Sampling(1), Sampling(1, 0.0), Sampling(1, top_p=0.5)])
def test_logits_that_are_not_finite_are_refused(device, setting):
    with pytest.raises(RunError, match="not finite"):
        sample(torch.tensor([[0.0, 1.0], [torch.nan, 1.0]], device=device), [setting] * 2, [0.5] * 2)
