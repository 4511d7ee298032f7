"""Weights that correct for the gap between the sampler and the trainer."""

import torch
from torch import Tensor


def importance_weights(
    log_ratio: Tensor, sequence_mean: Tensor, correction: str, bounds: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """Return the weight of each token, and whether it lay out of bounds.

    Both tensors are [tokens]: trainer minus sampler log-probability, and the mean of that over the token's sequence.
    """
    weights = log_ratio.exp()
    judged = sequence_mean.exp() if correction == "sequence_mask" else weights
    outside = (judged < bounds[0]) | (judged > bounds[1])
    weights = weights.clamp(*bounds) if correction == "tis" else torch.where(outside, 0.0, weights)
    return weights.nan_to_num(nan=0.0, posinf=0.0), outside
