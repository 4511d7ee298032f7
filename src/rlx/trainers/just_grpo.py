"""`algorithm=just_grpo` is GRPO on a masked model's exact scores. Only its fraction of positions needs code here."""

import math

import numpy as np

from rlx.config.algorithms import JustGrpoConfig
from rlx.config.diffusion import Diffusion
from rlx.records import TokenSequence, TrainingSample
from rlx.trainers.credit import Credit
from rlx.trainers.rl import RLTrainer
from rlx.trainers.update import Update


class JustGrpoTrainer(RLTrainer[JustGrpoConfig]):
    def _update(self, credits: list[Credit], step: int) -> "FractionUpdate":
        return FractionUpdate(self._config, self._policy, self._reference, credits, step)


class FractionUpdate(Update[JustGrpoConfig]):
    def _sample(self, credit: Credit) -> TrainingSample:
        """Of each block, the tokens that the sampler found least likely: those where it had a choice."""
        sample, diffusion = super()._sample(credit), Diffusion.of(self._config)
        assert diffusion is not None
        kept, sequences, start = np.zeros(len(sample.advantages), bool), [], 0
        for sequence in sample.sequences:
            first = start
            for block in (own for span in sequence.answers() for own in diffusion.blocks(span.stop - span.start)):
                order = np.argsort(sample.sampler_logprobs[start : start + len(block)], kind="stable")
                kept[start + order[: math.ceil(self._algorithm.train_fraction * len(block))]] = True
                start += len(block)
            loss_mask = sequence.loss_mask.copy()
            loss_mask[sequence.loss_mask] = kept[first:start]
            sequences.append(TokenSequence(sequence.token_ids, loss_mask, sampled=sequence.loss_mask))
        return TrainingSample(sequences, sample.advantages[kept], sample.sampler_logprobs[kept])
