"""The train/inference mismatch: how far the engines' log-probabilities are from the trainer's for the same weights.

It is measured at every step as train/logprob_error. In the first steps of a launch, too large a one stops the run.
"""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

import numpy as np

from rlx.config.algorithms import GrpoConfig
from rlx.config.schema import Config
from rlx.errors import RunError, first_line
from rlx.generation.base import Sampler
from rlx.policy.base import Policy
from rlx.process.concurrency import cancel
from rlx.records import Batch, Floats, Request, Sampling, TokenSequence, TrainingSample, required
from rlx.routes import RouterStats, routes_of_sequence

log = logging.getLogger(__name__)

_ENFORCED_STEPS = 2  # before and after the first update; later, a mismatch only warns
_EXTRA_SAMPLES = 2  # scored for this alone, if the update itself scores no on-policy sample
_FRESH_TOKENS = 8  # sampled for this alone, if the batch has no on-policy sample
_FRESH_TOKENS_SECONDS = 30
_DIAGNOSED_SAMPLES = 4


@dataclass(frozen=True)
class MismatchLimit:
    """This is the largest mean difference of log-probabilities that a run accepts."""

    value: float
    basis: str  # what it follows from, for the message

    @classmethod
    def of(cls, config: Config, on_gpus: bool, has_experts: bool) -> "MismatchLimit":
        algorithm, generation, dtype = config.algorithm, config.generation, config.model.dtype
        if generation.max_logprob_error:
            return cls(generation.max_logprob_error, "generation.max_logprob_error")
        if generation.package and algorithm.scoring == "one_pass":
            return cls(math.inf, "an engine that reports other scores than the trainer's")
        if generation.is_quantized or (isinstance(algorithm, GrpoConfig) and algorithm.quantized_sampler):
            limit = cls(0.2, "quantisation")
        elif dtype == "bfloat16" or (dtype == "auto" and on_gpus):
            limit = cls(0.06, "bfloat16")
        else:
            limit = cls(0.005, "float32")
        return cls(2 * limit.value, f"{limit.basis} and the routing of experts") if has_experts else limit


@dataclass(frozen=True)
class MismatchCheck:
    """This compares the engines with the policy once in each update."""

    policy: Policy
    engines: Sampler
    sampling: Sampling  # of the training episodes
    limit: MismatchLimit
    first_step: int  # of this launch

    @asynccontextmanager
    async def measurement(self, samples: Sequence[TrainingSample], step: int) -> AsyncIterator["MismatchMeasurement"]:
        """Surround the optimizer steps on a batch with these samples.

        If none of them is on-policy, the engines sample a few fresh tokens while the trainer computes its gradient.
        """
        on_policy = [sample for sample in samples if sample.on_policy]
        fresh = asyncio.create_task(self._fresh_sample(samples[0], step)) if samples and not on_policy else None
        try:
            yield MismatchMeasurement(self, on_policy, fresh, is_enforced=step < self.first_step + _ENFORCED_STEPS)
        finally:
            if fresh:
                await cancel([fresh])

    async def _fresh_sample(self, like: TrainingSample, seed: int) -> TrainingSample:
        """Sample the start of another answer to this sample's prompt."""
        sequence = next(sequence for sequence in like.sequences if sequence.loss_mask.any())
        prompt = sequence.token_ids[: int(sequence.loss_mask.argmax())]
        tokens = min(_FRESH_TOKENS, len(sequence.token_ids) - len(prompt))
        sampling = replace(self.sampling, max_new_tokens=tokens, stop=(), stop_token_ids=frozenset())
        completion = await self.engines.generate(Request(prompt, sampling, seed, urgent=True))
        token_ids = np.concatenate([prompt, completion.token_ids])
        loss_mask = np.arange(len(token_ids)) >= len(prompt)
        routes = routes_of_sequence([completion.routed_experts], len(token_ids))
        sequences = [TokenSequence(token_ids, loss_mask, routed_experts=routes)]
        return TrainingSample(sequences, sampler_logprobs=completion.logprobs, kept_sets=completion.kept_sets)


class MismatchMeasurement:
    """This is the measurement of one update. It must be made before the first optimizer step changes the weights."""

    def __init__(
        self,
        check: MismatchCheck,
        on_policy: Sequence[TrainingSample],
        fresh: asyncio.Task[TrainingSample] | None,
        is_enforced: bool,
    ) -> None:
        self._check = check
        self._on_policy = on_policy
        self._fresh = fresh
        self._is_enforced = is_enforced
        self._is_measured = False
        self.logprob_error: float | None = None
        self.tokens_computed = 0  # of the batch, for this measurement alone
        self.router_stats: RouterStats | None = None  # of any pass that it ran itself, under router replay

    async def measure_once(self, samples: Sequence[TrainingSample]) -> None:
        """Measure, unless that is done, from the old log-probabilities that these samples have by now."""
        if self._is_measured:
            return
        self._is_measured = True
        compared = [sample for sample in samples if sample.on_policy and sample.old_logprobs is not None]
        logprobs = [required(sample.old_logprobs) for sample in compared]
        if not compared:
            compared = await self._fresh_samples() if self._fresh else list(self._on_policy[:_EXTRA_SAMPLES])
            if not compared:
                return
            scores = await self._check.policy.score(Batch(compared, self._check.sampling.temperature))
            logprobs = scores.kept_logprobs or scores.values
            self.tokens_computed = 0 if self._fresh else scores.tokens_computed
            self.router_stats = scores.router_stats
        self.logprob_error = error = _mean_error(compared, logprobs)
        limit = self._check.limit
        if self._is_enforced and not error <= limit.value:  # which also holds if it is NaN
            raise RunError(
                f"Sampler and trainer disagree: their log-probabilities differ by {error:.3g} a token, and the limit "
                f"is {limit.value:g} ({limit.basis}).\n{await self._likely_cause(compared, logprobs, error)}\n"
                "Check the engine's version and generation.engine_args, or compare with generation=torch. To train "
                "regardless, raise generation.max_logprob_error."
            )

    async def _fresh_samples(self) -> list[TrainingSample]:
        """There is none if the engines are in trouble. That shows again after the update, where the run can save."""
        try:
            return [await asyncio.wait_for(required(self._fresh), _FRESH_TOKENS_SECONDS)]
        except (TimeoutError, RunError) as error:
            log.warning("This step has no train/logprob_error, since no engine answered: %s", first_line(error))
            return []

    async def _likely_cause(self, samples: Sequence[TrainingSample], logprobs: Sequence[Floats], error: float) -> str:
        if self._check.sampling.temperature != 1:
            few = [*samples[:_DIAGNOSED_SAMPLES]]
            scores = await self._check.policy.score(Batch([sample.as_sampled() for sample in few], temperature=1.0))
            if _mean_error(few, scores.kept_logprobs or scores.values) < min(self._check.limit.value, error / 2):
                return (
                    "The engine's values are those of temperature 1: it reports them before the temperature is applied."
                )
        if _mean_error(samples, [np.roll(row, 1) for row in logprobs]) < error / 2:
            return "The engine's values are one token late."
        if _mean_error(samples, [np.roll(row, -1) for row in logprobs]) < error / 2:
            return "The engine's values are one token early."
        if error > 0.5:
            return "That is the gap of two models: the engine has other weights, or reads the config otherwise."
        return "That suggests a lower precision, a stale cache, or a sampling default of the checkpoint in the engine."


def _mean_error(samples: Sequence[TrainingSample], trainer_logprobs: Sequence[Floats]) -> float:
    total = sum(
        float(np.abs(logprobs - required(sample.sampler_logprobs)).sum())
        for sample, logprobs in zip(samples, trainer_logprobs, strict=True)
    )
    return total / sum(len(logprobs) for logprobs in trainer_logprobs)
