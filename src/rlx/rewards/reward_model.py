"""Uses a reward model as a grader. It is a frozen policy on the training ranks."""

from collections.abc import Sequence

from rlx.chat.format import ChatFormat
from rlx.chat.targets import tokenize_for_reward_model
from rlx.config.rewards import RewardConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.records import Batch, Episode, Reward, Task, TokenSequence, TrainingSample
from rlx.rewards.base import Grader, GraderContext
from rlx.rollout.scores import RewardResult, checked_reward


class RewardModel(Grader):
    """This is a grader that has a frozen scalar model on the training ranks score each episode."""

    needs_group = True  # since each call is a collective of all the ranks

    def __init__(self, name: str, config: RewardConfig, **_: object) -> None:
        super().__init__(name, config)
        self.config = config

    async def start(self, context: GraderContext) -> None:
        model = context.config.model.auxiliary(context.config.rewards[self.name].model)
        if not pretrained.saved_as(pretrained.load_config(model), "ForSequenceClassification"):
            raise UserError(
                f"{self.key}.model={self.config.model} has no reward head. Name the model/ of a run of algorithm=rm, "
                f"or serve this one and set {self.key}.url to use it as a judge."
            )
        self._chat_format = ChatFormat(model, context.today)
        self._policy = await context.start_model(model)

    async def grade(self, task: Task, episodes: Sequence[Episode]) -> list[RewardResult]:
        sequences = [tokenize_for_reward_model(self._chat_format, episode.messages, task.tools) for episode in episodes]
        samples = [TrainingSample([sequence]) for sequence in sequences if self._fits(sequence)]
        scores = iter((await self._policy.score(Batch(samples))).values)
        verdicts: list[RewardResult] = []
        for sequence in sequences:
            try:
                if not self._fits(sequence):
                    limit = self._chat_format.tokenizer.max_seq_len
                    raise ValueError(f"the episode is longer than the {limit} tokens of {self.key}.")
                verdicts.append(checked_reward(Reward(next(scores)[0])))
            except ValueError as error:
                verdicts.append(error)
        return verdicts

    def _fits(self, sequence: TokenSequence) -> bool:
        return len(sequence.token_ids) <= self._chat_format.tokenizer.max_seq_len
