"""A critic or a reward model: a policy whose score of a token is the value of all that comes before it."""

from typing import Any

import torch

from rlx.models import pretrained
from rlx.models.scalar_lm import SAVED_AS, ScalarLM
from rlx.policy.fsdp import FsdpPolicy


class ScalarPolicy(FsdpPolicy):
    kind = ScalarLM

    def _adapt(self, module: Any) -> None:
        """No LoRA. A new head starts at zero: the same under every layout, and with no noise in the first values."""
        if not pretrained.saved_as(module.config, SAVED_AS):
            for name, tensor in list(module.score.named_parameters()):
                setattr(module.score, name, torch.nn.Parameter(torch.zeros(tensor.shape, device=tensor.device)))
