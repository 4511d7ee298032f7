"""What a grader is, and how its calls are limited."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from rlx.config.rewards import RewardConfig
from rlx.errors import RunError
from rlx.process import progress
from rlx.records import Task, Trajectory
from rlx.rollout.scores import Verdict

T = TypeVar("T")

_LONGEST_PAUSE = 30.0


class HopelessError(Exception):
    """A call failed in a way that another try would not change."""


class Grader:
    """Scores episodes for one part of the reward."""

    needs_group = False  # whether it waits for a whole group; if not, it gets each episode as soon as that has ended

    def __init__(self, name: str, config: RewardConfig) -> None:
        self.key, self.config = f"rewards.{name}", config
        self._slots = asyncio.Semaphore(config.max_concurrent)  # each holder is bound by the timeout and the retries

    async def grade(self, task: Task, trajectories: Sequence[Trajectory]) -> list[Verdict]:
        raise NotImplementedError

    def source_code(self) -> str:
        return ""

    def definitions(self) -> list[object]:
        """The user's functions and modules, whose imports a resume compares."""
        return []

    async def close(self) -> None:
        pass

    async def tried(self, attempt: Callable[[], Awaitable[T]], pause: float = 0.0) -> T | Exception:
        """Its result, or its last error. The pause doubles, and keeps its slot, which spares an overloaded server."""
        async with self._slots:
            for number in range(1 + self.config.retries):
                await asyncio.sleep(min(pause * (2**number - 1), _LONGEST_PAUSE))
                try:
                    return await attempt()
                except RunError:
                    raise
                except HopelessError as error:
                    return error
                except Exception as error:
                    failure = error
                finally:
                    progress.tick()
        return failure
