"""`env=reasoning_gym`: the model answers a task of that library once, and the library scores it."""

import asyncio
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlx.chat.reasoning import final_answer
from rlx.config.envs import ANSWER_IN_TAGS
from rlx.envs.base import Env, RunContext
from rlx.envs.reasoning_gym.catalog import checked_settings
from rlx.envs.reasoning_gym.library import Entry, library_pool
from rlx.envs.reasoning_gym.tasks import draw_tasks
from rlx.records import Message, Reply, Reward, Row, Task
from rlx.rollout.chat import Chat


class ReasoningGymEnv(Env):
    """This environment generates its tasks with reasoning-gym, and scores answers with that library's scorers."""

    generates_by_default = True
    _reads_final_answer = True
    _takes_notes_in_check = False

    def __init__(
        self,
        datasets: Sequence[str],
        settings: Mapping[str, Any] | None = None,
        train_size: int = 1000,
        validation_size: int = 100,
        seed: int = 0,
        instruction: str | None = ANSWER_IN_TAGS,
        worked_examples: int = 0,
        partial_credit: bool = True,
        workers: int = 2,
        timeout: float = 5.0,
    ) -> None:
        self._settings = checked_settings(datasets, settings or {})
        self._sizes = {"train": train_size, "validation": validation_size}
        self._seed = seed
        self._instruction = instruction
        self._worked_examples = worked_examples
        self._partial_credit = partial_credit
        self._scorers = library_pool("reasoning-gym scorer", self._settings, workers, timeout, preload=True)
        self._entries: dict[str, bytes] = {}  # by a row's `entry`

    async def play(self, task: Task, chat: Chat) -> Reward:
        answer = _answer_in(await chat.complete(task.messages))
        info: dict[str, object] = {"expected": task.answer, "extracted": answer}
        with chat.waiting():
            score = await self._score(task, answer)
        if isinstance(score, str):
            info["unscored"] = score
            score = 0.0
        solved = float(score >= 1)
        return Reward(score if self._partial_credit else solved, {"solved": solved}, info)

    async def _score(self, task: Task, answer: str | None) -> float | str:
        """Return the library's score, or why there is none."""
        if answer is None:
            return "the reply has no answer"
        try:
            return await self._scorers.call("score", self.name(task), self._entries[task.row["entry"]], answer)
        except TimeoutError:
            return "scoring took longer than env.timeout"

    def name(self, task: Task) -> str:
        return str(task.row["dataset"])

    def check(self, task: Task) -> None:
        if str(task.row.get("entry")) not in self._entries:
            raise ValueError(
                "env=reasoning_gym scores only the tasks that it generates. Set data.train and data.validation to "
                "`generated`, or give these rows another environment in data.sources."
            )

    def generate(self, split: str) -> Iterator[Row]:
        """The data sets take turns, so that the first `validation.max_prompts` rows cover them all."""
        drawn = asyncio.run(draw_tasks(self._settings, split, self._sizes[split], self._worked_examples, self._seed))
        for number, entries in enumerate(itertools.zip_longest(*(each.tasks for each in drawn.values()))):
            for name, entry in zip(drawn, entries, strict=True):
                if entry is None:
                    continue
                key = f"{name}/{split}/{number}"
                self._entries[key] = entry.pickled
                messages = [message for example in drawn[name].examples for message in self._worked_example(example)]
                yield {
                    "prompt": [*messages, self._question_message(entry)],
                    "answer": entry.reference,
                    "dataset": name,
                    "entry": key,
                }

    def _question_message(self, entry: Entry) -> Message:
        text = f"{entry.question.rstrip()}\n\n{self._instruction}" if self._instruction else entry.question
        return {"role": "user", "content": text}

    def _worked_example(self, entry: Entry) -> list[Message]:
        asks_for_tags = "<answer>" in (self._instruction or "")
        answer = f"<answer>{entry.reference}</answer>" if asks_for_tags else entry.reference
        return [self._question_message(entry), {"role": "assistant", "content": answer}]

    async def start(self, run: RunContext) -> None:
        await self._scorers.start(run._place.share)

    async def close(self) -> None:
        await self._scorers.close()


def _answer_in(reply: Reply) -> str | None:
    """Return what the last <answer> tags after the reasoning hold, or else all of that text, unless it was cut off."""
    text = final_answer(reply.content)
    before, closing, _ = text.rpartition("</answer>")
    _, opening, tagged = before.rpartition("<answer>")
    if opening and closing:
        return tagged.strip()
    return text if text and reply.finish_reason != "length" else None
