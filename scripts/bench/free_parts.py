"""An environment, an engine and a policy that cost nothing, for the benchmark of the driver."""

from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from rlx import Chat, Env, Task
from rlx.generation.base import EngineCapabilities, collectives
from rlx.records import Batch, Completion, MicroBatching, Request, Scores

OBSERVATION_TOKENS, ANSWER_TOKENS = 128, 32
_TEMPLATE_TOKENS = 10  # that SmolLM2's template puts around an observation
# Each of these is one token of SmolLM2's, with the space before it.
_WORDS = ["the", "file", "test", "error", "line", "value", "function", "returns", "module", "path", "missing", "passed"]


class Observations(Env):
    """This environment answers each turn with random words."""

    def __init__(self, turns: int) -> None:
        self._turns = turns

    async def play(self, task: Task, chat: Chat) -> float:
        rng = np.random.default_rng([task.row["n"], chat._member.index])
        messages = list(task.messages)
        for _ in range(self._turns):
            reply = await chat.complete(messages)
            words = rng.integers(len(_WORDS), size=OBSERVATION_TOKENS - _TEMPLATE_TOKENS)
            messages += [reply.message, {"role": "user", "content": " ".join(_WORDS[word] for word in words)}]
        return float(rng.random())


class Free:
    """This is the base of the stand-ins. It answers every call that it does not define with nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        async def nothing(*_: Any) -> None:
            pass

        return nothing


class Engine(Free):
    """This engine returns random tokens at once."""

    _version = 0

    async def start(self) -> EngineCapabilities:
        return EngineCapabilities(collectives("cpu"))

    async def resume(self, version: int) -> None:
        self._version = version

    async def generate(self, request: Request) -> Completion:
        token_ids = np.random.default_rng(request.seed).integers(300, 30_000, ANSWER_TOKENS, np.int32)
        token_ids[-1] = max(request.sampling.stop_token_ids)
        logprobs, versions = np.full(ANSWER_TOKENS, -1, np.float32), np.full(ANSWER_TOKENS, self._version, np.int32)
        return Completion(token_ids, logprobs, versions, "stop")


class Policy(Free):
    """This policy has no model. All its ranks work on one part of the batch, as under tensor parallelism."""

    async def start(self) -> Any:
        from rlx.policy.base import RankInfo  # it imports torch, which the workers and the engine do without

        return RankInfo(0, 1, 4096, True, MicroBatching(32768, 32768), can_retry=False, can_offload=False)

    async def accumulate(self, batch: Batch, _: Any) -> Scores:
        tokens = sum(len(sequence.token_ids) for sample in batch.samples for sequence in sample.sequences)
        return Scores([sample.sampler_logprobs for sample in batch.samples], tokens)

    async def step(self, lr: float) -> float:
        return 1.0

    async def weights(self, *_: Any) -> AsyncIterator[dict[str, Any]]:
        for bucket in ():
            yield bucket
