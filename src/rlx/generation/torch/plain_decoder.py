"""Decoding for models that cannot take rlx's attention: one completion at a time, through transformers' cache."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlx.generation.torch.running_completion import RunningCompletion
from rlx.models.causal_lm import CausalLM

_CACHE_NAMES = ("past_key_values", "cache_params", "state")


class PlainDecoder:
    """This is the `Decoder` that works for any model. It keeps a cache of transformers for each completion."""

    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._caches: dict[RunningCompletion, dict[str, Any]] = {}

    def next_logits(self, completions: Sequence[RunningCompletion]) -> Tensor:
        prefills: dict[tuple[int, bytes], tuple[Tensor, dict[str, Any]]] = {}
        caches, rows = {}, []
        for completion in completions:
            prompt = completion.request.prompt_ids.tolist()
            if not completion.token_ids:
                if completion.prompt_key not in prefills:
                    prefills[completion.prompt_key] = self._forward(prompt, {})
                logits, caches[completion] = copy.deepcopy(prefills[completion.prompt_key])
            else:  # a model that returns no cache sees the whole sequence again
                cache = self._caches[completion]
                unseen = completion.token_ids[-1:] if cache else prompt + completion.token_ids
                logits, caches[completion] = self._forward(unseen, cache)
            rows.append(logits)
        self._caches = caches
        return torch.cat(rows)

    def history(self, completion: RunningCompletion) -> None:
        """Returns None: transformers' caches cannot always be cut back to a prefix, so each turn is prefilled."""

    def _forward(self, token_ids: list[int], cache: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
        model = self._model
        logits, output = model.forward_sequence(
            model.tensor(token_ids), model.tensor([len(token_ids) - 1]), use_cache=True, **cache
        )
        return logits, {name: output[name] for name in _CACHE_NAMES if name in output}
