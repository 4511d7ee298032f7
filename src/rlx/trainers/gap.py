"""Measures the gap between sampler and trainer in a step whose samples all come from older weights."""

import asyncio

import numpy as np

from rlx.generation.base import Sampler
from rlx.policy.base import Policy
from rlx.process.together import cancel
from rlx.records import Batch, Floats, Request, Sample, Sampling, TokenSequence

_TOKENS = 8


class Probe:
    """A few fresh tokens after one of the step's prompts, sampled while the trainer computes its gradient."""

    def __init__(self, sampler: Sampler, like: TokenSequence, temperature: float, seed: int) -> None:
        start = int(like.loss_mask.argmax())
        sampling = Sampling(min(_TOKENS, len(like.token_ids) - start), temperature)
        self._request = Request(like.token_ids[:start], sampling, seed, urgent=True)
        self._sampling = asyncio.create_task(sampler.generate(self._request))

    async def gaps(self, policy: Policy) -> Floats:
        """Ask before the policy's weights change."""
        completion, prompt = await self._sampling, self._request.prompt_ids
        token_ids = np.concatenate([prompt, completion.token_ids])
        sequence = TokenSequence(token_ids, np.arange(len(token_ids)) >= len(prompt))
        sample = Sample([sequence], np.zeros_like(completion.logprobs), completion.logprobs)
        [scores] = (await policy.score(Batch([sample], self._request.sampling.temperature))).values
        return np.abs(scores - completion.logprobs)

    async def close(self) -> None:
        await cancel([self._sampling])
