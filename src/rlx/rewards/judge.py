"""A model as judge, behind any URL that speaks OpenAI's chat completions."""

import json
import os
import re
from functools import partial

import aiohttp

from rlx.config.rewards import RewardConfig
from rlx.config.secrets import concealed
from rlx.errors import UserError, suggest
from rlx.process.together import gather
from rlx.records import Message, Reward, Task, Trajectory
from rlx.rewards.base import Grader, Verdict
from rlx.rollout.tool_calls import split_reasoning

_PAUSE_SECONDS = 0.5
_FIELD = re.compile(r"(?<!\\boxed)\{([A-Za-z_]\w*)\}")
_RATING = re.compile(r"((?<!\d)-?\d+(?:\.\d+)?)(?:\W*(?:/|out of)\W*\d+(?:\.\d+)?)?")


class Judge(Grader):
    def __init__(self, name: str, config: RewardConfig) -> None:
        super().__init__(name, config)
        self._session: aiohttp.ClientSession | None = None
        self._url = f"{str(config.url).rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._headers = {}
        if variable := config.api_key_env:
            if not os.environ.get(variable):
                raise UserError(f"{self.key}.api_key_env names a variable that is not set. Export the key in it.")
            self._headers["Authorization"] = f"Bearer {os.environ[variable]}"

    async def grade(self, task: Task, trajectories: list[Trajectory]) -> list[Verdict]:
        questions = [self._question(task, trajectory) for trajectory in trajectories]
        return await gather(*(self.tried(partial(self._ask, question), _PAUSE_SECONDS) for question in questions))

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _question(self, task: Task, trajectory: Trajectory) -> str:
        """In one pass, so that braces in the model's own text stay text."""
        prompt, answers = trajectory.messages[: trajectory.first_answer], trajectory.messages[trajectory.first_answer :]
        values = task.row | {"prompt": _text(prompt), "completion": _text(answers), "answer": task.answer}
        for name in (name for name in _FIELD.findall(self.config.prompt) if values.get(name) is None):
            raise UserError(f"{self.key}.prompt has {{{name}}}, and {task.origin} has none. {suggest(name, values)}")
        return _FIELD.sub(lambda match: str(values[match[1]]), self.config.prompt)

    async def _ask(self, question: str) -> Reward:
        config = self.config
        self._session = self._session or aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(config.timeout), connector=aiohttp.TCPConnector(limit=0)
        )
        body = {"model": config.model, "messages": [{"role": "user", "content": question}], **config.request}
        async with self._session.post(self._url, json=body, headers=self._headers) as response:
            text = await response.text(errors="replace")
        if response.status != 200:
            cause = concealed(f"the judge of {self.key} answered {response.status}: {' '.join(text.split()):.300}")
            if response.status in (401, 403, 404):
                raise UserError(f"No try can help, since {cause}\nCheck its url, model and api_key_env.")
            raise RuntimeError(cause)
        choice = json.loads(text)["choices"][0]
        if choice.get("finish_reason") == "length":  # its last number is then no rating
            raise ValueError(f"the judge of {self.key} was cut off. Raise {self.key}.request.max_tokens.")
        reply = choice["message"]["content"] or ""
        ratings = _RATING.findall(split_reasoning(reply)[1])
        if not ratings or not 0 <= float(ratings[-1]) <= config.max_score:
            raise ValueError(
                f"the judge of {self.key} ended on no rating from 0 to {config.max_score:g}: {reply!r:.200}"
            )
        return Reward(float(ratings[-1]) / config.max_score, info={"reply": reply})


def _text(messages: list[Message]) -> str:
    def said(message: Message) -> str:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        return "\n".join(filter(None, [message["content"], *calls]))

    return said(messages[0]) if len(messages) == 1 else "\n\n".join(f"{own['role']}: {said(own)}" for own in messages)
