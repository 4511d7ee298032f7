"""Replay, balancing, freezing and precision of routers under policy=fsdp, against plain computations."""

import asyncio
import functools

import numpy as np
import pytest
import torch

from rlx.config.build import build
from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.records import Batch
from tests.support.forests import random_samples
from tests.support.models import gradient, load_plain, relative_error
from tests.support.policies import weighted_sum
from tests.support.routers import (
    MIXTURES,
    plain_step,
    save_mixture,
    with_forced_routes,
)

COEF, RATE = 30.0, 0.01  # so large a coefficient that the balancing loss is a good part of the gradient
EVERYTHING = {"router_replay": True, "router_balance_coef": COEF}
LAST_GRADIENT = OptimConfig(beta1=0.0, max_grad_norm=None)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return functools.cache(lambda family: save_mixture(tmp_path_factory.mktemp(family), family))


def start(folder, device="cpu", model=None, **settings):
    model = ModelConfig(name=folder, **{"dtype": "float32", **(model or {})})
    policy = build(PolicyConfig(**settings), model=model, optim=OptimConfig(), seed=0, device=device)
    asyncio.run(policy.start())
    return policy


def forced_samples(seed=0, count=4):
    return with_forced_routes(random_samples(np.random.default_rng(seed), count, branch=12))


def accumulate(policy, samples):
    return asyncio.run(policy.accumulate(Batch(samples, 0.7), weighted_sum))


def assert_plain_figures(scores, expected):
    torch.testing.assert_close(torch.from_numpy(np.concatenate(scores.values)), expected.logprobs, atol=1e-4, rtol=1e-4)
    np.testing.assert_array_equal(scores.router_stats.counts, expected.counts)
    metrics = scores.router_stats.metrics()
    assert metrics["train/router_balance_loss"] == pytest.approx(expected.balance / 2, rel=1e-4)
    assert metrics["train/router_mismatch"] == pytest.approx(expected.mismatch, abs=0.03)
    assert metrics["train/router_conflicts"] == 0
    assert metrics["train/expert_load_max"] == pytest.approx(np.mean([max(n) / n.mean() for n in expected.counts]))


def moved(before, counts):
    return [bias + RATE * torch.tensor(np.sign(n.mean() - n)).float() for bias, n in zip(before, counts, strict=True)]


@pytest.mark.parametrize(
    "family", [*list(MIXTURES)[:3], *(pytest.param(name, marks=pytest.mark.matrix) for name in list(MIXTURES)[3:])]
)
def test_with_routes_forced_apart_the_gradient_is_the_plain_one(mixture, device, family):
    plain, samples = load_plain(mixture(family)), forced_samples()
    expected = plain_step(plain, family, samples, COEF)
    assert expected.mismatch > 0.8
    for settings in ({"activation_checkpointing": True}, {"share_prefixes": False, "micro_batch_tokens": 20}):
        policy = start(mixture(family), device, **EVERYTHING, **settings)
        assert_plain_figures(accumulate(policy, samples), expected)
        assert relative_error(gradient(policy.model.module).cpu(), gradient(plain)) < 1e-4
