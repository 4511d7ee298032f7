import asyncio

from rlx import Env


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
