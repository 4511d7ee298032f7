"""One answer, worth 1 if math-verify finds it equal to the reference."""

from collections.abc import Iterable

from rlx.envs.base import Env, RunContext
from rlx.envs.math_grader import MathGrader
from rlx.envs.word_problems import word_problems
from rlx.process.pool import KillablePool
from rlx.records import Reward, Row, Task
from rlx.rollout.chat import Chat


class MathEnv(Env):
    def __init__(self, workers: int = 2, timeout: float = 5.0) -> None:
        self._graders = KillablePool("math grader", MathGrader, workers, timeout)

    async def play(self, task: Task, chat: Chat) -> Reward:
        return await self.grade((await chat.complete(task.messages)).text, task, chat)

    async def grade(self, completion: str, task: Task, chat: Chat) -> Reward:
        try:
            with chat.waiting():
                correct, extracted = await self._graders.call("grade", completion, task.answer)
        except TimeoutError:  # the answer is at fault, as 9^9^9^9 is
            return Reward(0.0, info={"expected": task.answer, "timed_out": True})
        return Reward(float(correct), info={"expected": task.answer, "extracted": extracted})

    def check(self, task: Task) -> None:
        if task.answer is None:
            raise ValueError(
                "no answer, which grading as maths needs. Add one, name its column in data.answer_key, or choose "
                "another env, such as function or prompts."
            )

    def generate(self, split: str) -> Iterable[Row]:
        return word_problems(split)

    async def start(self, run: RunContext) -> None:
        await self._graders.start()

    async def close(self) -> None:
        await self._graders.close()
