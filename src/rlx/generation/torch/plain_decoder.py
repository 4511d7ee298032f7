"""Decoding for models that cannot take rlx's attention: one answer at a time, through the model's own cache."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlx.generation.torch.answer import Answer
from rlx.models.causal_lm import CausalLM

_CACHE_NAMES = ("past_key_values", "cache_params", "state")


class PlainDecoder:
    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._caches: dict[Answer, dict[str, Any]] = {}

    def next_logits(self, answers: Sequence[Answer]) -> Tensor:
        prefills: dict[tuple[int, bytes], tuple[Tensor, dict[str, Any]]] = {}
        caches, rows = {}, []
        for answer in answers:
            prompt = answer.request.prompt_ids.tolist()
            if not answer.token_ids:
                if answer.prompt_key not in prefills:
                    prefills[answer.prompt_key] = self._forward(prompt, {})
                logits, caches[answer] = copy.deepcopy(prefills[answer.prompt_key])
            else:  # a model that returns no cache sees the whole sequence again
                cache = self._caches[answer]
                unseen = answer.token_ids[-1:] if cache else prompt + answer.token_ids
                logits, caches[answer] = self._forward(unseen, cache)
            rows.append(logits)
        self._caches = caches
        return torch.cat(rows)

    def history(self, answer: Answer) -> None:
        """A model's own cache cannot in general be cut back to a common prefix, so each turn is prefilled whole."""

    def _forward(self, token_ids: list[int], cache: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        model = self._model
        logits, output = model.plain(
            model.tensor(token_ids), model.tensor([len(token_ids) - 1]), use_cache=True, **cache
        )
        return logits, {name: output[name] for name in _CACHE_NAMES if name in output}
