"""A completion while it grows. Every engine's output ends by these rules, whatever the engine's are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlx.records import Completion, FinishReason, Ints, KeptSets, Request
from rlx.routes import Routes


class PartialCompletion:
    """A `PartialCompletion` is the tokens that have been sampled for a request so far."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.finish_reason: FinishReason | None = None
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self.kept_sets: list[Ints] = []
        self.routes: list[Routes] = []  # end to end, from the request's `known_routes` on

    def append(
        self, token_id: int, logprob: float, version: int, tokenizer: Any, kept_set: Sequence[int] | Ints | None = None
    ) -> None:
        if kept_set is not None:
            self.kept_sets.append(np.array(kept_set, np.int32))
        self.token_ids.append(token_id)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.finish_reason = self._finish_reason(tokenizer)

    def _finish_reason(self, tokenizer: Any) -> FinishReason | None:
        sampling = self.request.sampling
        if self.token_ids[-1] in sampling.stop_token_ids:
            return "stop"
        if sampling.stop:
            # A token is at least a byte, so a new match lies in this tail; one more token keeps a leading space.
            tail = self.token_ids[-max(len(string.encode()) for string in sampling.stop) - 1 :]
            text = tokenizer.decode(tail, clean_up_tokenization_spaces=False)
            if any(string in text for string in sampling.stop):
                return "stop"
        return "length" if len(self.token_ids) >= sampling.max_new_tokens else None

    def finished(self, finish_reason: FinishReason) -> Completion:
        token_ids, versions = np.array(self.token_ids, np.int32), np.array(self.versions, np.int32)
        kept_sets = KeptSets.of(self.kept_sets) if self.kept_sets else None
        routes = np.concatenate(self.routes) if self.routes and self.request.sampling.return_routes else None
        logprobs = np.array(self.logprobs, np.float32)
        return Completion(token_ids, logprobs, versions, finish_reason, kept_sets=kept_sets, routed_experts=routes)
