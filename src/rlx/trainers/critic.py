"""PPO's critic, which gives each token an advantage of its own and learns beside the policy."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlx.algorithms.advantages import gae
from rlx.algorithms.losses import ValueLoss
from rlx.config.algorithms import PpoConfig
from rlx.policy.base import Policy
from rlx.policy.vocabulary import restrict_to_vocabulary, score_within_vocabulary
from rlx.records import Batch, Floats, Ints, Metrics, TrainingSample, required


class Critic:
    """The critic is a model with a scalar head that estimates, before each token, the return that is to come."""

    def __init__(self, config: PpoConfig, model: Policy, vocabulary_size: int) -> None:
        self._config = config
        self._model = model
        self._vocabulary_size = vocabulary_size
        self.warmup_steps = config.critic_warmup_steps  # in so many first steps, the policy does not train

    async def with_gae(
        self, samples: Sequence[TrainingSample], kl_penalties: Sequence[Floats] | None, orders: Sequence[Ints | None]
    ) -> list[TrainingSample]:
        """Replace each episode's advantage by those of GAE, and add the values and returns that `train` needs.

        The episode's advantage, which is what the group's baseline left of its reward, is the reward of its last token.
        Where turns were rewarded, each has a reward-to-go, and its last token gets the difference from the next one's.
        `orders` then has the tokens in the order of their requests, since branches of history may alternate.
        """
        if not samples:
            return []
        batch = Batch([sample.tokens_only() for sample in samples])
        scores = await score_within_vocabulary(self._model, batch, self._vocabulary_size)
        estimated = []
        for index, (sample, values) in enumerate(zip(samples, scores.values, strict=True)):
            order = slice(None) if orders[index] is None else orders[index]
            rewards = -kl_penalties[index][order] if kl_penalties else np.zeros_like(values)
            rewards -= np.diff(required(sample.advantages)[order], append=np.float32(0))
            advantages, returns = np.empty_like(values), np.empty_like(values)
            advantages[order], returns[order] = gae(rewards, values[order], self._config.gamma, self._config.gae_lambda)
            estimated.append(replace(sample, advantages=advantages, returns=returns, old_values=values))
        return estimated

    async def train(self, minibatch: Sequence[TrainingSample], lr_scale: float) -> Metrics:
        """Take one optimizer step towards the returns, and give its value_loss and value_grad_norm."""
        samples = []
        for sample in minibatch:
            with_targets = replace(sample.tokens_only(), returns=sample.returns, old_values=sample.old_values)
            samples.append(restrict_to_vocabulary(with_targets, self._vocabulary_size).sample)
        loss = ValueLoss(sum(sample.trained_tokens for sample in samples), self._config.value_clip)
        scores = await self._model.accumulate(Batch(samples), loss)
        return scores.sums | {"value_grad_norm": await self._model.step(self._config.critic_lr * lr_scale)}


def explained_variance(samples: Sequence[TrainingSample]) -> float:
    """Return the share of the returns' variance that the values account for. The samples are those of `with_gae`."""
    if not samples:
        return 0.0
    of_returns = float(np.concatenate([required(sample.returns) for sample in samples]).var())
    of_errors = float(np.concatenate([required(sample.advantages) for sample in samples]).var())
    return 1 - of_errors / of_returns if of_returns else 0.0
