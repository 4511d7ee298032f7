import asyncio
import os
import signal
from pathlib import Path

from rlx import Env
from rlx.envs.tools import ToolsEnv


class Deadlocked(Env):
    async def play(self, task, chat):
        await chat.complete(task.messages)
        with chat.waiting():
            await asyncio.Event().wait()


class ThreeTurns(Env):
    async def play(self, task, chat):
        messages, said = list(task.messages), ""
        for _ in range(3):
            reply = await chat.complete(messages)
            messages += [reply.message, {"role": "user", "content": "go on"}]
            said += reply.text
        return sum(map(said.count, "aeiou")) / 10


class Noting(Env):
    """It needs what `generate` and `check` noted, and its level rises in `on_step`. Each episode leaves a line.

    The first episode on the row whose `n` the file `fault` holds sends its process the signal that is named there.
    """

    generates_by_default = True

    def __init__(self):
        self.level, self.answers, self.checked = 0, {}, set()

    def generate(self, split):
        for n in range(10):
            self.answers[n] = n * n
            yield {"prompt": f"say {n}", "n": n}

    def check(self, task):
        self.checked.add(task.id)

    async def play(self, task, chat):
        reply = await chat.complete(task.messages)
        n, fault = task.row["n"], Path("fault")
        with Path("episodes").open("a") as file:
            print(os.getpid(), chat.step, self.level, n, file=file)
        if fault.exists() and (words := fault.read_text().split())[1] == str(n):
            fault.unlink()
            await asyncio.sleep(1)  # for the other groups to finish
            os.kill(os.getpid(), signal.Signals[words[0]])
        assert self.answers[n] == n * n and task.id in self.checked and os.environ["A_USERS_VARIABLE"] == "here"
        return sum(map(reply.text.count, "aeiou")) / 10 + self.level

    def on_step(self, step, groups):
        self.level += len(groups)
        return {"level": self.level}

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class TwoQuestions(Env):
    """Each question begins a sequence. They are asked at once, so timing does not decide what the engine batches."""

    async def play(self, task, chat):
        replies = await asyncio.gather(
            chat.complete(task.messages), chat.complete([{"role": "user", "content": "and?"}])
        )
        return sum(len(reply.text) for reply in replies)


class OwnTools(ToolsEnv):
    """As an environment that is not built in, it stays in the driver."""
