"""This module scores episodes with a reward model."""

from collections.abc import Sequence

from rlx.chat.format import ChatFormat
from rlx.chat.targets import tokenize_for_reward_model
from rlx.config.rewards import RewardConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.records import Batch, Episode, Reward, Task, TrainingSample, required
from rlx.rewards.base import Grader, GraderContext
from rlx.rollout.scores import RewardResult, checked_reward


class RewardModel(Grader):
    """This grader scores each episode with a frozen reward model, which runs on the training ranks."""

    scores_whole_group = True  # since each call is a collective of all the ranks

    def __init__(self, name: str, config: RewardConfig, **_: object) -> None:
        super().__init__(name, config)
        self.config = config

    async def start(self, context: GraderContext) -> None:
        model = context.config.model.auxiliary(context.config.rewards[self.name].model)
        if not pretrained.has_architecture(pretrained.load_config(model), "ForSequenceClassification"):
            raise UserError(
                f"{self.key}.model={self.config.model} has no reward head. Name the model/ of a run of algorithm=rm, "
                f"or serve this one and set {self.key}.url to use it as a judge."
            )
        self._chat_format = ChatFormat(model, context.today)
        self._model = await required(context.start_model)(model)

    async def grade(self, task: Task, episodes: Sequence[Episode]) -> list[RewardResult]:
        sequences = [tokenize_for_reward_model(self._chat_format, episode.messages, task.tools) for episode in episodes]
        limit = self._chat_format.tokenizer.max_seq_len
        fitting = [index for index, sequence in enumerate(sequences) if len(sequence.token_ids) <= limit]
        scores = await self._model.score(Batch([TrainingSample([sequences[index]]) for index in fitting]))

        too_long = ValueError(f"the episode is longer than the {limit} tokens of {self.key}.")
        results: list[RewardResult] = [too_long] * len(episodes)
        for index, [score] in zip(fitting, scores.values, strict=True):
            try:
                results[index] = checked_reward(Reward(score))
            except ValueError as not_finite:
                results[index] = not_finite
        return results
