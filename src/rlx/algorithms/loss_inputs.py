"""What a user's own loss is given. It is public, and so is imported without torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, slots=True)
class LossInputs:
    """These are the trained tokens of one micro-batch of whole episodes. Each field has the shape [tokens].

    Which episodes share a micro-batch depends on the machine, so take any statistic within an episode.
    """

    logprobs: Tensor  # under the current weights, with a gradient
    old_logprobs: Tensor  # under the weights at the start of the step
    sampler_logprobs: Tensor  # as the engine reported them
    reference_logprobs: Tensor | None  # None without a reference
    advantages: Tensor
    entropy: Tensor  # of the current distribution over the whole vocabulary, with a gradient
    sequence_index: Tensor  # the token's episode, counted from 0; an episode's tokens are adjacent and in order
