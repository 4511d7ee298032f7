"""One answer, worth 1 if it equals the row's reference."""

from collections.abc import Iterable, Sequence

from rlx.chat.reasoning import final_answer
from rlx.envs.base import Env, RunContext
from rlx.envs.math_grading.grader import MathGrader, Verdict
from rlx.envs.math_grading.references import accepted_answers
from rlx.envs.word_problems import after_worked_example, word_problems
from rlx.process.pool import KillablePool
from rlx.records import Reply, Reward, Row, Task
from rlx.rollout.chat import Chat


class MathEnv(Env):
    _reads_final_answer = True

    def __init__(self, workers: int = 2, timeout: float = 5.0, worked_example: bool = True) -> None:
        self._worked_example = worked_example
        self._graders = KillablePool("math grader", MathGrader.with_memory_limit, workers, timeout)

    async def play(self, task: Task, chat: Chat) -> Reward:
        return await self.grade(await chat.complete(task.messages, task.tools), task, chat)

    async def grade(self, reply: Reply, task: Task, chat: Chat) -> Reward:
        references, text = accepted_answers(task), final_answer(reply.content)
        info: dict[str, object] = {"expected": task.answer}
        with chat.waiting():
            try:
                verdict = await self._graders.call("grade", text, references, reply.finish_reason == "length")
            except TimeoutError:  # the answer is at fault, as 9^9^9^9 is, unless the reference alone takes as long
                verdict = Verdict(unreadable_reference=await self._unreadable(references))
                info["timed_out"] = True
        if verdict.unreadable_reference:
            raise ValueError(
                f"The reference {references[0]!r:.200} cannot be compared with answers: "
                f"{verdict.unreadable_reference}. Write it as a number, a formula in LaTeX or plain words."
            )
        return Reward(float(verdict.correct), info=info | {"extracted": verdict.extracted, "value": verdict.value})

    async def _unreadable(self, references: Sequence[str]) -> str | None:
        try:
            cause: str | None = await self._graders.call("unreadable", references)
        except TimeoutError:
            return "evaluating it takes more than env.timeout"
        return cause

    def check(self, task: Task) -> None:
        accepted_answers(task)

    def generate(self, split: str) -> Iterable[Row]:
        rows = word_problems(split)
        return map(after_worked_example, rows) if self._worked_example else rows

    async def start(self, run: RunContext) -> None:
        await self._graders.start()

    async def close(self) -> None:
        await self._graders.close()
