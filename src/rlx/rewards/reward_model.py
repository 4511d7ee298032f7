"""A reward model as a grader. It is a frozen policy on the training ranks."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from rlx.chat.format import ChatFormat
from rlx.chat.targets import judged_sequence
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.records import Batch, Reward, Task, TokenSequence, TrainingSample, Trajectory
from rlx.rewards.base import Grader
from rlx.rollout.scores import Verdict, checked_reward

if TYPE_CHECKING:
    from rlx.policy.base import Policy

StartModel = Callable[[ModelConfig], Awaitable["Policy"]]


class RewardModel(Grader):
    needs_group = True  # since each call is a collective of all the ranks

    async def start(self, model: ModelConfig, today: datetime, start_model: StartModel) -> None:
        if not pretrained.saved_as(pretrained.load_config(model), "ForSequenceClassification"):
            raise UserError(
                f"{self.key}.model={self.config.model} has no reward head. Name the model/ of a run of algorithm=rm, "
                f"or serve this one and set {self.key}.url to use it as a judge."
            )
        self._chat_format, self._policy = ChatFormat(model, today), await start_model(model)

    async def grade(self, task: Task, trajectories: Sequence[Trajectory]) -> list[Verdict]:
        sequences = [judged_sequence(self._chat_format, trajectory.messages, task.tools) for trajectory in trajectories]
        samples = [TrainingSample([own]) for own in sequences if self._fits(own)]
        scores = iter((await self._policy.score(Batch(samples))).values)
        verdicts: list[Verdict] = []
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
        return len(sequence.token_ids) - 1 <= self._chat_format.tokenizer.max_seq_len
