"""Uses a model as a judge, behind any URL that speaks OpenAI's chat completions."""

import json
import re
from collections.abc import Sequence
from functools import partial

from rlx.chat.messages import with_inline_reasoning
from rlx.chat.reasoning import final_answer
from rlx.config.rewards import RewardConfig
from rlx.errors import UserError, suggest
from rlx.process.concurrency import gather
from rlx.records import Episode, Message, Reward, Task
from rlx.rewards.base import Grader
from rlx.rewards.judge_client import JudgeClient
from rlx.rewards.ratings import rating_in
from rlx.rollout.scores import RewardResult

_PAUSE_SECONDS = 0.5
_FIELD = re.compile(r"(?<!\\boxed)\{([A-Za-z_]\w*)\}")


class Judge(Grader):
    """This is a grader that asks a model behind an OpenAI-compatible server to rate each episode."""

    def __init__(self, name: str, config: RewardConfig, **_: object) -> None:
        super().__init__(name, config)
        self.config = config
        self._client = JudgeClient(self.key, config)

    def check_columns(self, columns: Sequence[str]) -> None:
        known = list(dict.fromkeys(["prompt", "completion", "answer", *columns]))
        for name in _FIELD.findall(self.config.prompt):
            if name not in known:
                hint = suggest(name, known)
                raise UserError(f"{self.key}.prompt has {{{name}}}, and no row has a value for it. {hint}")

    async def grade(self, task: Task, episodes: Sequence[Episode]) -> list[RewardResult]:
        questions = [self._question(task, episode) for episode in episodes]
        return await gather(
            *(self.with_retries(partial(self._rate, question), _PAUSE_SECONDS) for question in questions)
        )

    async def close(self) -> None:
        await self._client.close()

    def _question(self, task: Task, episode: Episode) -> str:
        """Fill in the prompt in one pass, so that braces in the model's own text stay text."""
        prompt = episode.messages[: episode.first_answer]
        answers = episode.messages[episode.first_answer :]
        values = task.row | {"prompt": _text(prompt), "completion": _text(answers), "answer": task.answer}
        for name in _FIELD.findall(self.config.prompt):
            if values.get(name) is None:
                hint = suggest(name, values)
                raise UserError(f"{self.key}.prompt has {{{name}}}, and {task.origin} has none. {hint}")
        return _FIELD.sub(lambda match: str(values[match[1]]), self.config.prompt)

    async def _rate(self, question: str) -> Reward:
        reply = await self._client.ask(question)
        try:
            rating = rating_in(_without_reasoning(reply), self.config.max_score)
        except ValueError as error:
            raise ValueError(
                f'the judge of {self.key} {error}. Have its prompt ask for a last line such as "Rating: 7". Its reply '
                f"ends: {reply[-200:]!r}"
            ) from None
        return Reward(rating / self.config.max_score, info={"reply": reply})


def _without_reasoning(reply: str) -> str:
    """A judge's own reasoning opens its reply. Further on, it mentions the mark because the response has one."""
    return final_answer(re.sub(r"(?!\A)<think>", "think", reply.strip()))


def _text(messages: Sequence[Message]) -> str:
    def said(message: Message) -> str:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        content = with_inline_reasoning(message)["content"]
        return "\n".join([content, *calls] if content else calls)

    if len(messages) == 1:
        return said(messages[0])
    return "\n\n".join(f"{message['role']}: {said(message)}" for message in messages)
