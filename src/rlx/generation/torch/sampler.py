"""Draws one token for each row of logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rlx.errors import RunError
from rlx.records import Sampling


def sample(logits: Tensor, settings: Sequence[Sampling], uniforms: Sequence[float]) -> tuple[list[int], list[float]]:
    """The tokens, and their log-probabilities after temperature and truncation. Greedy rows report those at 1."""
    device = logits.device
    temperatures = torch.tensor([setting.temperature for setting in settings], device=device)[:, None]
    logits = logits / torch.where(temperatures > 0, temperatures, 1.0)
    for row, setting in enumerate(settings):
        if setting.top_k or setting.top_p < 1:
            logits[row] = _truncate(logits[row], setting)
    logprobs = logits.log_softmax(-1)
    # A search in the cumulative distribution takes one random number a token, which each request supplies.
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    if not cumulative[:, -1].isfinite().all():
        raise RunError("The model's logits are not finite. Lower optim.lr, or set model.dtype=float32.")
    draws = torch.tensor(uniforms, dtype=torch.float64, device=device)[:, None] * cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, draws, right=True).clamp_(max=logits.shape[1] - 1)
    if not all(setting.temperature for setting in settings):
        tokens = torch.where(temperatures > 0, tokens, logits.argmax(-1, keepdim=True))
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


def _truncate(logits: Tensor, setting: Sampling) -> Tensor:
    ranked = logits.topk(min(setting.top_k or len(logits), len(logits))).values
    if setting.top_p < 1:
        probabilities = ranked.softmax(0)
        ranked = ranked[probabilities.cumsum(0) - probabilities < setting.top_p]
    return logits.masked_fill(logits < ranked[-1], -torch.inf)
