"""`env=math`: the model answers once, and earns 1 if that equals the row's reference."""

from collections.abc import Iterable, Sequence

from rlx.chat.reasoning import final_answer
from rlx.envs.base import Env, RunContext
from rlx.envs.math_grading.grader import GradeResult, MathGrader
from rlx.envs.math_grading.references import accepted_answers
from rlx.envs.word_problems import after_worked_example, word_problems
from rlx.process.pool import KillablePool
from rlx.records import Reply, Reward, Row, Task
from rlx.rollout.chat import Chat


class MathEnv(Env):
    """This environment compares the model's final answer with the row's reference, in processes that it can kill."""

    _reads_final_answer = True
    _takes_notes_in_check = False

    def __init__(self, workers: int = 2, timeout: float = 5.0, worked_example: bool = True) -> None:
        self._worked_example = worked_example
        self._graders = KillablePool("math grader", MathGrader.with_memory_limit, workers, timeout)

    async def play(self, task: Task, chat: Chat) -> Reward:
        return await self.grade(await chat.complete(task.messages, task.tools), task, chat)

    async def grade(self, reply: Reply, task: Task, chat: Chat) -> Reward:
        references = accepted_answers(task)
        text = final_answer(reply.content)
        info: dict[str, object] = {"expected": task.answer}
        with chat.waiting():
            try:
                result = await self._graders.call("grade", text, references, reply.finish_reason == "length")
            except TimeoutError:  # the answer is at fault, as 9^9^9^9 is, unless the reference alone takes as long
                result = GradeResult(unreadable_reference=await self._unreadable(references))
                info["timed_out"] = True
        if result.unreadable_reference:
            raise ValueError(
                f"The reference {references[0]!r:.200} cannot be compared with answers: "
                f"{result.unreadable_reference}. Write it as a number, a formula in LaTeX or plain words."
            )
        return Reward(float(result.correct), info=info | {"extracted": result.extracted, "value": result.value})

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
        await self._graders.start(run._place.share)

    async def close(self) -> None:
        await self._graders.close()
