import math
from collections import Counter

import pytest
import torch

from rlx.generation.torch.sampler import sample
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


def test_greedy_rows_mix_with_sampled_ones():
    logits = torch.tensor([[0.0, 1.0]] * 2)
    assert sample(logits, [Sampling(1, 0.0), Sampling(1, 1.0)], [0.0, 0.0])[0] == [1, 0]
