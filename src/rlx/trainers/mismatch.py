"""The gap between sampler and trainer: measured at every step, and enforced at the start of a run."""

import asyncio
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx.config.schema import Config
from rlx.errors import RunError, first_line
from rlx.generation.base import Sampler
from rlx.policy.base import Policy
from rlx.process.concurrency import cancel
from rlx.records import Batch, Floats, Request, Sampling, TokenSequence, TrainingSample

log = logging.getLogger(__name__)

_PROBE_TOKENS, _PROBE_SECONDS = 8, 30
_DIAGNOSED_SAMPLES = 4


class Probe:
    """For a step whose samples are all stale: a few fresh tokens, drawn while the trainer computes its gradient."""

    def __init__(self, sampler: Sampler, like: TokenSequence, temperature: float, seed: int) -> None:
        start = int(like.loss_mask.argmax())
        sampling = Sampling(min(_PROBE_TOKENS, len(like.token_ids) - start), temperature)
        self._request = Request(like.token_ids[:start], sampling, seed, urgent=True)
        self._sampling = asyncio.create_task(sampler.generate(self._request))

    async def samples(self) -> list[TrainingSample]:
        """Empty if the engines are in trouble. That shows again outside the update, where the run can save first."""
        try:
            completion, prompt = await asyncio.wait_for(self._sampling, _PROBE_SECONDS), self._request.prompt_ids
        except (TimeoutError, RunError) as error:
            log.warning("This step has no train/logprob_error, since no engine answered: %s", first_line(error))
            return []
        token_ids = np.concatenate([prompt, completion.token_ids])
        sequence = TokenSequence(token_ids, np.arange(len(token_ids)) >= len(prompt))
        return [TrainingSample([sequence], np.zeros_like(completion.logprobs), completion.logprobs)]

    async def close(self) -> None:
        await cancel([self._sampling])


def mean_gap(samples: Sequence[TrainingSample], scores: Sequence[Floats]) -> float:
    total = sum(float(np.abs(row - sample.sampler_logprobs).sum()) for sample, row in zip(samples, scores, strict=True))
    return total / sum(map(len, scores))


@dataclass(frozen=True)
class Tolerance:
    limit: float
    basis: str

    @classmethod
    def of(cls, config: Config, on_gpus: bool, has_experts: bool) -> "Tolerance":
        generation, dtype = config.generation, config.model.dtype
        if generation.max_logprob_error:
            return cls(generation.max_logprob_error, "generation.max_logprob_error")
        if generation.package and config.algorithm.scoring == "one_pass":
            return cls(math.inf, "an engine that reports other scores than the trainer's")
        if generation.is_quantized or getattr(config.algorithm, "quantized_sampler", False):
            limit, basis = 0.2, "quantisation"
        elif dtype == "bfloat16" or (dtype == "auto" and on_gpus):
            limit, basis = 0.06, "bfloat16"
        else:
            limit, basis = 0.005, "float32"
        return cls(2 * limit, f"{basis} and the routing of experts") if has_experts else cls(limit, basis)

    async def enforce(
        self, policy: Policy, samples: Sequence[TrainingSample], scores: Sequence[Floats], temperature: float
    ) -> None:
        if (gap := mean_gap(samples, scores)) <= self.limit:
            return
        few = list(samples[:_DIAGNOSED_SAMPLES])
        if temperature != 1 and mean_gap(few, (await policy.score(Batch(few, 1.0))).values) < min(self.limit, gap / 2):
            cause = "The engine's values are those of temperature 1: it reports them before the temperature is applied."
        elif mean_gap(samples, [np.roll(row, 1) for row in scores]) < gap / 2:
            cause = "The engine's values are one token late."
        elif mean_gap(samples, [np.roll(row, -1) for row in scores]) < gap / 2:
            cause = "The engine's values are one token early."
        elif gap > 0.5:
            cause = "That is the gap of two models: the engine has other weights, or reads the config otherwise."
        else:
            cause = (
                "That suggests a lower precision, a stale cache, or a sampling default of the checkpoint in the engine."
            )
        raise RunError(
            f"Sampler and trainer disagree: their log-probabilities differ by {gap:.3g} a token, and the limit is "
            f"{self.limit:g} ({self.basis}).\n{cause}\nCheck the engine's version and generation.engine_args, or "
            "compare with generation=torch. To train regardless, raise generation.max_logprob_error."
        )
