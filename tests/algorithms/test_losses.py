import numpy as np
import pytest
import torch

from rlx.algorithms.kl import kl_estimate
from rlx.algorithms.losses import PolicyLoss, denominator
from rlx.records import TokenSequence, TrainingSample
from tests.support.objective import plain_loss

SETTINGS = [
    {},
    {"clip_low": 0.1, "clip_high": 0.28, "dual_clip": 1.5},
    {"normalization": "sequence"},
    {"normalization": "constant"},
    {"kind": "gspo", "normalization": "sequence"},
    {"kind": "gspo", "normalization": "sequence", "correction": "tis"},
    {"kind": "cispo", "clip_low": 0.3, "clip_high": 0.5},
    {"kind": "reinforce"},
    *({"kl_coef": 0.3, "kl_estimator": name, "correction": "tis"} for name in ("k1", "k2", "k3")),
    *({"correction": name, "importance_bounds": (0.8, 1.25)} for name in ("tis", "icepop", "sequence_mask")),
]


def sample_of(advantages, *columns):
    tokens = 1 + len(advantages)
    return TrainingSample([TokenSequence(np.zeros(tokens, np.int32), np.arange(tokens) > 0)], advantages, *columns)


def test_a_plugins_loss_takes_the_importance_weights_and_the_entropy_bonus_does_not():
    logprobs, entropy = torch.tensor([-1.0, -2.0]), torch.tensor([0.5, 1.5])
    sample = sample_of(np.float32([0, 0]), logprobs.numpy() - np.log(np.float32([0.5, 8])))
    loss = PolicyLoss(2, correction="tis", entropy_coef=0.1, plugin=lambda inputs: (-inputs.logprobs, {}))
    assert loss.has_gradient(sample) and not loss.splittable
    assert float(loss([logprobs], [sample], entropy)[0]) == pytest.approx((0.5 * 1 + 2 * 2 - 0.1 * 2) / 2)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("on_policy", [False, True])
def test_loss_and_gradient_equal_the_plain_ones_however_the_batch_is_split(settings, on_policy):
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length in (1, 9, 4, 2, 7, 3):
        current, old, sampler, reference = -2 + 0.5 * torch.randn(4, length, generator=generator)
        advantages = torch.randn(length, generator=generator)
        rows.append((current.clone().requires_grad_(), current if on_policy else old, sampler, reference, advantages))
    scores = [row[0] for row in rows]
    samples = [
        sample_of(advantages.numpy(), sampler.numpy(), None if on_policy else old.numpy(), reference.numpy())
        for _, old, sampler, reference, advantages in rows
    ]
    expected = plain_loss(rows, max_new_tokens=16, **settings)
    gradient = torch.autograd.grad(expected, scores, allow_unused=True, materialize_grads=True)

    loss = PolicyLoss(denominator(samples, settings.get("normalization", "token"), 16), **settings)
    for size in (1, 4, 6):
        found = sum(loss(scores[start : start + size], samples[start : start + size])[0] for start in range(0, 6, size))
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found, scores), gradient)


def test_the_token_mean_is_over_the_step_and_not_over_micro_batches():
    samples = [sample_of(row, row) for row in (np.float32([-1]), np.zeros(9, np.float32), np.float32([]))]
    loss = PolicyLoss(denominator(samples, "token", 16))
    parts = [loss([torch.zeros(len(sample.advantages))], [sample])[0] for sample in samples]
    assert float(sum(parts)) == pytest.approx(0.1)


def test_clipped_tokens_are_counted():
    sample = sample_of(np.float32([1, 1, -1, -1]), np.zeros(4, np.float32), np.zeros(4, np.float32))
    assert PolicyLoss(4)([torch.tensor([1.0, -1.0, 1.0, -1.0])], [sample])[1]["clipped"] == 2


@pytest.mark.parametrize("estimator", ["k1", "k3"])
def test_the_expected_kl_estimate_and_its_gradient_are_the_true_ones(estimator):
    logits = torch.tensor([0.3, -0.5, 1.0], requires_grad=True)
    logprobs, reference = logits.log_softmax(0), torch.tensor([0.2, 0.5, 0.3]).log()
    true = (logprobs.exp() * (logprobs - reference)).sum()
    expectation = (logprobs.detach().exp() * kl_estimate(logprobs, reference, estimator)).sum()
    torch.testing.assert_close(expectation, true)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, retain_graph=True) for x in (expectation, true)))


@pytest.mark.parametrize("correction", ["none", "tis", "icepop", "sequence_mask"])
def test_wild_ratios_leave_the_gradient_finite(correction):
    scores = torch.tensor([-0.1, -200.0, -0.1], requires_grad=True)
    far = np.float32([-200, -0.1, -200])
    sample = sample_of(np.float32([1, -1, 0]), np.roll(far, 1), far, far)
    PolicyLoss(3, kl_coef=0.1, correction=correction)([scores], [sample])[0].backward()
    assert scores.grad.isfinite().all()
