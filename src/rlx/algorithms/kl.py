"""Estimates of KL(policy || reference) from sampled tokens."""

import torch
from torch import Tensor

_MAX_LOG_RATIO = 20.0
_MAX_ESTIMATE = 10.0


def kl_estimate(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """Return one estimate for each token, bounded so that a single outlier cannot take over a step."""
    log_ratio = reference - logprobs
    bounded = log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    estimate = {"k1": -bounded, "k2": bounded.square() / 2, "k3": bounded.expm1() - bounded}[estimator]
    # This factor is 1, but its gradient accounts for the tokens having been drawn from the policy. Without it
    # the gradient would not be that of the KL: k1's would be 0 in expectation.
    drawn = torch.where(bounded == log_ratio, (logprobs - logprobs.detach()).exp(), 1.0)
    return (drawn * estimate).clamp(-_MAX_ESTIMATE, _MAX_ESTIMATE)
