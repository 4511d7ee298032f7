"""Decoding for models that rlx cannot decode in batches: one completion at a time, through transformers' cache."""

import copy
import inspect
import logging
from collections.abc import Sequence
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rlx.generation.torch.routes import RouteLog
from rlx.generation.torch.running_completion import RunningCompletion
from rlx.models.base import probe_tokens
from rlx.models.causal_lm import CausalLM

log = logging.getLogger(__name__)

Caching = Literal["with positions", "as it is", "none"]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_caching: WeakKeyDictionary[CausalLM, Caching] = WeakKeyDictionary()  # a model outlives many decoders


class PlainDecoder:
    """This is the `Decoder` that works for any model. It keeps a cache of transformers for each completion."""

    def __init__(self, model: CausalLM, reports_routes: bool = False) -> None:
        self._model = model
        self._routes = RouteLog(model, reports_routes)
        self._caches: dict[RunningCompletion, dict[str, Any]] = {}

    def next_logits(self, completions: Sequence[RunningCompletion]) -> Tensor:
        with self._model.native_attention():
            if self._model not in _caching:
                _caching[self._model] = self._choose_caching()
            return self._next_logits(completions, _caching[self._model])

    def history(self, completion: RunningCompletion) -> None:
        """Returns None: transformers' caches cannot always be cut back to a prefix, so each turn is prefilled."""

    def _next_logits(self, completions: Sequence[RunningCompletion], caching: Caching) -> Tensor:
        prefills: dict[tuple[int, bytes], tuple[Tensor, dict[str, Any]]] = {}
        caches, rows = {}, []
        for completion in completions:
            token_ids = completion.request.prompt_ids.tolist() + completion.token_ids
            if not completion.token_ids:
                if completion.prompt_key not in prefills:
                    with self._routes.prefill([completion.prompt_key], [np.arange(len(token_ids))]):
                        prefills[completion.prompt_key] = self._forward(token_ids, {}, caching)
                logits, caches[completion] = copy.deepcopy(prefills[completion.prompt_key])
            else:
                with self._routes.decoding([completion]):
                    logits, caches[completion] = self._forward(token_ids, self._caches[completion], caching)
            rows.append(logits)
        self._caches = caches
        self._routes.end_step(completions)
        return torch.cat(rows)

    def _forward(self, token_ids: list[int], cache: dict[str, Any], caching: Caching) -> tuple[Tensor, dict[str, Any]]:
        """Return the last token's logits, and the cache. Without one, the model reads the whole sequence."""
        model = self._model
        first = len(token_ids) - 1 if cache else 0
        if caching == "with positions":
            cache = cache | {"position_ids": model.tensor([range(first, len(token_ids))])}
        unseen = model.tensor(token_ids[first:])
        logits, output = model.forward_sequence(
            unseen, model.tensor([len(unseen) - 1]), use_cache=caching != "none", **cache
        )
        return logits, {name: value for name, value in output.items() if name in _CACHE_NAMES and caching != "none"}

    def _choose_caching(self) -> Caching:
        """Return the way in which a few cached steps come closest to passes over the whole sequence.

        Some families take a cached token for the first unless they are told its position. Others count their positions
        from another number than 0.
        """
        token_ids = probe_tokens(self._model.module)[0].tolist()

        def decode(caching: Caching) -> Tensor:
            cache: dict[str, Any] = {}
            rows = []
            for length in range(len(token_ids) - 4, len(token_ids)):
                logits, cache = self._forward(token_ids[:length], cache, caching)
                rows.append(logits)
            return torch.cat(rows[1:])

        ways: list[Caching] = ["as it is"]
        if "position_ids" in inspect.signature(self._model.module.forward).parameters:
            ways.insert(0, "with positions")
        expected = decode("none")
        errors = {way: float(((decode(way) - expected).norm(dim=1) / expected.norm(dim=1)).median()) for way in ways}
        best = min(ways, key=errors.__getitem__)
        if errors[best] < (1e-3 if self._model.dtype == torch.float32 else 0.1):
            return best
        log.warning(
            "With its cache, %s gives other logits than without. It reads the whole sequence again for each token, "
            "which is slow.",
            type(self._model.module).__name__,
        )
        return "none"
