"""A request while it is being answered."""

import asyncio
import random

from rlx.generation.partial_completion import PartialCompletion
from rlx.generation.torch.history import History
from rlx.records import Completion, Request


class RunningCompletion(PartialCompletion):
    """A `RunningCompletion` is a request's state in the engine, from its arrival until its last token."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.result: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self.random = random.Random(request.seed)  # one for each, so that the rest of the batch cannot change its draws
        self.prompt_key = (0, b"")  # equal for completions that may share a prefill
        self.past: tuple[History, int] | None = None  # until its prefill: its episode's, and how much of it applies
        self.history: History | None = None  # once finished: for its episode's next turn

    def restart(self) -> None:
        """Forget all that has been drawn."""
        super().__init__(self.request)
        self.random.seed(self.request.seed)
        self.past = self.history = None

    def begin(self, version: int, past: tuple[History, int] | None) -> None:
        self.past = past
        self.prompt_key = (version, self.request.prompt_ids.tobytes())
