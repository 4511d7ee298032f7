"""This module defines the base class of graders, which limits and retries their calls."""

import abc
import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, TypeVar

import tenacity

from rlx.chat.tokenizer import ModelTokenizer
from rlx.config.rewards import RewardEntry
from rlx.config.schema import Config
from rlx.config.sections import ModelConfig
from rlx.errors import RunError
from rlx.process import progress
from rlx.records import Episode, Task
from rlx.rollout.scores import RewardResult

if TYPE_CHECKING:
    from rlx.policy.base import Policy

T = TypeVar("T")

StartModel = Callable[[ModelConfig], Awaitable["Policy"]]

_LONGEST_PAUSE = 30.0


class NonRetryableError(Exception):
    """A call failed in a way that another try would not change."""


@dataclass(frozen=True)
class GraderContext:
    """This is what graders need that exists only once the run has started."""

    tokenizer: ModelTokenizer  # the policy's
    config: Config  # in which each model is named by its folder
    today: datetime  # the date that chat templates show
    start_model: StartModel | None  # starts a frozen scalar model on the training ranks; None in a rollout worker
    columns: Sequence[str]  # those that any row of the run has


class Grader(abc.ABC):
    """A grader scores episodes for one entry of the rewards.

    Its `_target_` is called with the entry's `name`, its `config` and the run's reward `processes`, in a dry run too.
    """

    scores_whole_group = (
        False  # whether it waits for a whole group; if not, it gets each episode as soon as that has ended
    )
    user_code: Sequence[object] = ()  # the functions, classes and modules whose source a resume compares

    def __init__(self, name: str, config: RewardEntry) -> None:
        self.name = name
        self.key = f"rewards.{name}"
        self._retries = config.retries
        self._slots = asyncio.Semaphore(config.max_concurrent)  # each holder is bound by the timeout and the retries

    def check_columns(self, columns: Sequence[str]) -> None:  # noqa: B027
        """Raise UserError if the grader needs a column beyond these, which are those that any row of the run has."""

    async def start(self, context: GraderContext) -> None:  # noqa: B027
        """This runs before the first episode."""

    @abc.abstractmethod
    async def grade(self, task: Task, episodes: Sequence[Episode]) -> list[RewardResult]:
        """Return a result for each episode."""

    async def close(self) -> None:  # noqa: B027
        """This runs however the run ends, also if `start` never did."""

    async def with_retries(self, call: Callable[[], Awaitable[T]], pause: float = 0.0) -> T | Exception:
        """Return the call's result, or its last error. A pause keeps its slot, which spares an overloaded server."""

        async def attempt() -> T:
            try:
                return await call()
            finally:
                progress.tick()

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            stop=tenacity.stop_after_attempt(1 + self._retries),
            wait=lambda state: min(pause * (2**state.attempt_number - 1), _LONGEST_PAUSE),
            reraise=True,
        )
        async with self._slots:
            try:
                return await retrying(attempt)
            except RunError:
                raise
            except Exception as error:
                return error


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, RunError | NonRetryableError)
