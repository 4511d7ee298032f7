"""The sampled KL terms under top-k, by their exact expectation over a small vocabulary."""

import numpy as np
import pytest
import torch

from rlx.algorithms.distillation import DistillLoss
from rlx.algorithms.losses import PolicyLoss
from rlx.algorithms.samples import kl_to_reference, subtract_penalties
from rlx.records import KeptSets, TrainingSample
from tests.support.stages import stage

KEPT = 3  # the first ids


def expectation(term, logits, reference):
    """Return the mean of the logged KL and that of the loss, over the token that the sampler draws."""
    full, kept = logits.log_softmax(0), logits[:KEPT].log_softmax(0)
    logged = total = 0
    for token in range(KEPT):
        at = slice(token, token + 1)
        sample = TrainingSample(
            [],
            advantages=np.zeros(1, np.float32),
            old_logprobs=kept[at].detach().numpy(),
            old_full_logprobs=full[at].detach().numpy(),
            reference_logprobs=reference[at].numpy(),
            teacher_logprobs=reference[at].numpy(),
            kept_sets=KeptSets.of([np.arange(KEPT, dtype=np.int32)]),
        )
        if term == "reward":
            penalty = kl_to_reference(sample, "k1")
            loss, _ = PolicyLoss(1)([full[at]], subtract_penalties([sample], [penalty]), kept_logprobs=kept[at])
            kl = penalty.item()
        elif term == "teacher":
            loss, sums = DistillLoss(PolicyLoss(1), 0)([full[at]], [sample], kept_logprobs=kept[at])
            kl = sums["teacher_kl"].item()
        else:
            loss, sums = PolicyLoss(1, kl_coef=1, kl_estimator=term)([full[at]], [sample], kept_logprobs=kept[at])
            kl = sums["kl"].item()
        chance = kept[token].exp().item()
        logged, total = logged + chance * kl, total + chance * loss
    return logged, total


@pytest.mark.parametrize("shift", [0, 0.5])
@pytest.mark.parametrize("term", ["k2", "k3", "reward", "teacher"])
def test_each_term_descends_a_divergence_on_the_kept_set(term, shift):
    logits = torch.tensor([1.0, 0.7, 0.2, 0.0, -0.3, -1.0], requires_grad=True)
    reference = (logits.detach() + shift * torch.tensor([-1.0, 1.0, 0.3, 2.0, -1.0, 0.5])).log_softmax(0)
    p, r = logits.softmax(0)[:KEPT], reference.exp()[:KEPT]
    if term in ("k2", "k3"):
        by_token = p * (p / r).log() - p + r if term == "k3" else p * (p / r).log() ** 2 / 2
        divergence = value = by_token.sum() / p.sum().detach()
    else:
        q = p / p.sum()
        divergence = (q * (q / (r / r.sum())).log()).sum()
        value = divergence + (p.sum() / r.sum()).log()

    logged, loss = expectation(term, logits, reference)
    [found], [expected] = torch.autograd.grad(loss, logits), torch.autograd.grad(divergence, logits)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-4)
    assert logged == pytest.approx(value.item(), abs=1e-6)
    assert found.any() == bool(shift)


@pytest.mark.parametrize(("estimator", "in_reward", "remedy"), [("k1", False, "k3"), ("k3", True, "k1")])
def test_an_estimator_that_can_push_the_policy_away_is_refused(rlx, tiny, estimator, in_reward, remedy):
    run = [*stage("ppo", tiny), "generation.top_k=5", "algorithm.kl_coef=1", f"algorithm.kl_in_reward={in_reward}"]
    output = rlx(*run, f"algorithm.kl_estimator={estimator}", "dry_run=true", status=2)
    assert f"Set algorithm.kl_estimator={remedy}." in output
