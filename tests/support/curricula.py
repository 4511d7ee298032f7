"""Environments with state, and faults that strike in their episodes."""

import asyncio
import os
import signal
from pathlib import Path

from rlx import Env, Skip
from tests.support.rewards import vowels


class Levels(Env):
    """Its state changes in `on_step`, in training episodes and in validation, and all of it decides the rewards.

    The file `fault` holds a signal's name, a split and a step. The third episode there sends that signal, once.
    """

    def __init__(self):
        self.level, self.episodes, self.total = 4, {"train": 0, "validation": 0}, 0.0
        self.bonus, self.victims = 0.0, 0

    async def play(self, task, chat):
        if chat.split == "train" and task.row["n"] > self.level:
            raise Skip(f"above level {self.level}")
        reply = await chat.complete(task.messages)
        self.episodes[chat.split] += 1
        await self._maybe_fail(chat)
        return vowels(reply.text, task.row) * (1 + self.bonus) * (task.row["n"] % 2 == 0)

    async def _maybe_fail(self, chat):
        name, *where = Path("fault").read_text().split() if Path("fault").exists() else [None]
        self.victims += where == [chat.split, str(chat.step)]
        if self.victims == 3:
            Path("fault").unlink()
            self.victims += 1
            os.kill(os.getpid(), signal.Signals[name])
            await asyncio.sleep(60)

    async def on_step(self, step, groups):
        self.level += 1
        self.total += sum(sum(group.rewards) for group in groups)
        self.bonus = (sum(self.episodes.values()) + self.total) / 100
        return {"level": self.level, "bonus": self.bonus, "groups": len(groups)}

    def state_dict(self):
        return {"level": self.level, "episodes": self.episodes, "total": self.total, "bonus": self.bonus}

    def load_state_dict(self, state):
        vars(self).update(state)


class Picky(Env):
    """It skips the rows from `skip_from` on in this split, and lists what it sees."""

    def __init__(self, skip_from=0, split="train"):
        self._skip_from, self._split, self._seen = skip_from, split, set()

    async def play(self, task, chat):
        self._seen.add((chat.split, chat.step))
        if chat.split == self._split and task.row["n"] >= self._skip_from:
            raise Skip("too hard")
        await chat.complete(task.messages)
        return 1.0

    async def close(self):
        Path("seen.txt").write_text(repr(sorted(self._seen)))
