"""A request while it is being answered."""

import asyncio
import random
from typing import Any

import numpy as np

from rlx.generation.torch.history import History
from rlx.records import Completion, FinishReason, Request


class Answer:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self.random = random.Random(request.seed)  # its own, so that the rest of the batch cannot change its draws
        self.prompt_key = (0, b"")  # equal for answers that may share a prefill
        self.past: tuple[History, int] | None = None  # until its prefill: its episode's, and how much of it applies
        self.history: History | None = None  # once finished: for its episode's next turn
        self.reason: FinishReason | None = None
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []

    def begin(self, version: int, past: tuple[History, int] | None) -> None:
        self.past = past
        self.prompt_key = (version, self.request.prompt_ids.tobytes())

    def append(self, token_id: int, logprob: float, version: int, tokenizer: Any) -> None:
        self.token_ids.append(token_id)
        self.logprobs.append(logprob)
        self.versions.append(version)
        self.reason = self._finish_reason(tokenizer)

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

    def completion(self, reason: FinishReason) -> Completion:
        token_ids, versions = np.array(self.token_ids, np.int32), np.array(self.versions, np.int32)
        return Completion(token_ids, np.array(self.logprobs, np.float32), versions, reason)
