"""How far the sampler's log-probabilities of one episode are from the trainer's, as NeMo-RL and verl measure that."""

import numpy as np

from rlx.records import TrainingSample, required

_MAX_LOG_RATIO = 20.0


def sampler_gap(sample: TrainingSample, measure: str) -> float:
    """Return the gap by a choice of `algorithm.seq_logprob_error_measure`. The sample has its old log-probabilities.

    `mult_prob_error` and those of k1 are ratios, and 1 where there is no gap. The others are 0 there.
    """
    log_ratio = required(sample.old_logprobs).astype(np.float64) - required(sample.sampler_logprobs)
    log_ratio = np.nan_to_num(log_ratio, nan=_MAX_LOG_RATIO).clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    if measure == "mult_prob_error":
        return float(np.exp(np.abs(log_ratio)).mean())
    _, reduction, estimator = measure.split("_")
    by_token = {"k1": -log_ratio, "k2": log_ratio**2 / 2, "k3": np.expm1(log_ratio) - log_ratio}[estimator]
    gap = {"sum": by_token.sum(), "mean": by_token.mean(), "max": by_token.max()}[reduction]
    return float(np.exp(min(abs(gap), _MAX_LOG_RATIO)) if estimator == "k1" else gap)
