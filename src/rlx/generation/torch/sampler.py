"""Draws one token for each row of logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlx.errors import RunError
from rlx.models.device import to_device
from rlx.records import Ints, Sampling

_BLOCK = 128  # tokens; the usual vocabularies are padded to a multiple of it
_NO_LIMITS = Sampling(max_new_tokens=1)


def sample(logits: Tensor, settings: Sequence[Sampling], uniforms: Sequence[float]) -> tuple[list[int], list[float]]:
    """Returns tokens, and their log-probabilities after temperature and truncation. Greedy rows report those at 1.

    A row that asks for its kept set has been truncated already, by `restrict_to_kept_sets`.
    """
    device = logits.device
    temperatures = [setting.temperature for setting in settings]
    logits = _tempered(logits, settings)
    limits = [_NO_LIMITS if setting.return_kept_sets else setting for setting in settings]
    if any(setting.top_k or setting.top_p < 1 for setting in limits):
        logits = _truncated(logits, limits)
    probabilities = logits.softmax(-1)
    tokens = _invert(probabilities, to_device(uniforms, device, torch.float64)[:, None])
    if not all(temperatures):
        is_greedy = to_device([not temperature for temperature in temperatures], device)[:, None]
        tokens = torch.where(is_greedy, logits.argmax(-1, keepdim=True), tokens)
    logprobs = probabilities.gather(1, tokens)[:, 0].log().tolist()
    if not all(map(math.isfinite, logprobs)):
        raise RunError("The model's logits are not finite. Lower optim.lr, or set model.dtype=float32.")
    return tokens[:, 0].tolist(), logprobs


def restrict_to_kept_sets(logits: Tensor, settings: Sequence[Sampling]) -> tuple[Tensor, list[Ints | None]]:
    """In the rows that ask for their kept set, put minus infinity outside it. Returns the logits and those sets.

    Tokens that tie with the last one kept are cut off too, so that no set is larger than its top-k.
    """
    sets: list[Ints | None] = [None] * len(settings)
    if not (asking := [row for row, setting in enumerate(settings) if setting.return_kept_sets]):
        return logits, sets
    rows, their_settings = to_device(asking, logits.device), [settings[row] for row in asking]
    their_logits = logits[rows]
    _, token_ids, is_kept = _ranked(_tempered(their_logits, their_settings), their_settings)
    kept_logits = their_logits.gather(1, token_ids).masked_fill(~is_kept, -torch.inf)
    logits = logits.index_copy(0, rows, their_logits.fill_(-torch.inf).scatter_(1, token_ids, kept_logits))
    for row, ids in zip(asking, token_ids.int().masked_fill(~is_kept, -1).cpu().numpy(), strict=True):
        sets[row] = ids[ids >= 0]
    return logits, sets


def _tempered(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    if all(setting.temperature in (0, 1) for setting in settings):
        return logits
    return logits / to_device([setting.temperature or 1.0 for setting in settings], logits.device)[:, None]


def _invert(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    """Return the token at which each row's cumulative distribution passes its random number, as [rows, 1].

    It finds a block and then a token in it, since one running sum over the vocabulary takes a GPU longer than the model
    does.
    """
    vocabulary = probabilities.shape[1]
    padded = pad(probabilities, (0, -vocabulary % _BLOCK)) if vocabulary % _BLOCK else probabilities
    blocks = padded.unflatten(1, (-1, _BLOCK))
    block, uniforms = _search(blocks.sum(2), uniforms)
    offset, _ = _search(blocks.take_along_dim(block[:, :, None], 1)[:, 0], uniforms)
    return (block * _BLOCK + offset).clamp_(max=vocabulary - 1)


def _search(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column that holds each row's random number, and its offset there, which is uniform again."""
    cumulative = pad(weights.double().cumsum(1), (1, 0))
    draws = uniforms.clamp(0, 1 - 1e-12) * cumulative[:, -1:]  # below the total, so never in a column without weight
    column = (torch.searchsorted(cumulative, draws, right=True) - 1).clamp_(0, weights.shape[1] - 1)
    return column, (draws - cumulative.gather(1, column)) / weights.gather(1, column)


def _truncated(logits: Tensor, settings: Sequence[Sampling]) -> Tensor:
    """Return the logits with minus infinity outside each row's top-k and top-p."""
    ranked, _, kept = _ranked(logits, settings)
    lowest = ranked.masked_fill(~kept, torch.inf).amin(1, keepdim=True)
    return logits.masked_fill(logits < lowest, -torch.inf)


def _ranked(logits: Tensor, settings: Sequence[Sampling]) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's highest logits in order, their token ids, and whether top-k and then top-p keep each."""
    device, vocabulary = logits.device, logits.shape[1]
    top_ks = [min(setting.top_k or vocabulary, vocabulary) for setting in settings]
    ranked, token_ids = logits.topk(max(top_ks))
    kept = torch.arange(max(top_ks), device=device) < to_device(top_ks, device)[:, None]
    top_ps = to_device([setting.top_p for setting in settings], device)[:, None]
    probabilities = ranked.masked_fill(~kept, -torch.inf).softmax(1)
    kept &= (probabilities.cumsum(1) - probabilities < top_ps) | (top_ps == 1)
    return ranked, token_ids, kept
