"""A critic or a reward model: a policy whose score of a token is the value of all that comes before it."""

from typing import Any

import torch

from rlx.models.scalar_lm import ScalarLM
from rlx.policy.fsdp import FsdpPolicy


class ScalarPolicy(FsdpPolicy):
    kind = ScalarLM

    def _adapt(self, module: Any) -> None:
        """No LoRA. A new head starts at zero: the same under every layout, and with no noise in the first values."""
        for name in self._weight_map.added:
            old = module.get_parameter(name)
            zeros = torch.nn.Parameter(torch.zeros(old.shape, device=old.device))
            setattr(module.score, name.removeprefix("score."), zeros)
