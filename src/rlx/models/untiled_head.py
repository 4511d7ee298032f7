"""The head of a family that does more to its logits than `Head` knows."""

from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rlx.models.head import ScoreRequest, TokenScores


@dataclass(frozen=True)
class UntiledHead:
    """This runs what the model's own forward pass does after its body. All the rows' logits are held at once."""

    module: Any
    body_output: type[Any]  # the class of what the body returns

    def logits(self, hidden: Tensor) -> Tensor:
        """Project [rows, hidden] to float32 [rows, vocabulary]."""
        unread = torch.zeros(1, len(hidden), dtype=torch.int64, device=hidden.device)
        output = self.body_output(last_hidden_state=hidden[None])
        narrower = hidden.dtype != self.module.dtype
        with (
            mock.patch.object(self.module.base_model, "forward", lambda *_, **__: output),
            torch.autocast(hidden.device.type, hidden.dtype, enabled=narrower and hidden.dtype != torch.float32),
        ):
            return self.module.forward(input_ids=unread, use_cache=False).logits[0].float()

    def score(self, hidden: Tensor, request: ScoreRequest) -> TokenScores:
        return request.of_logits(self.logits(hidden))
