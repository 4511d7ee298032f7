"""Lets the driver direct an episode whose conversation lives in a rollout worker.

NeMo Gym's servers belong to the run, and listen beside the driver. So the driver posts each row to them, within their
limits for the whole run, and their calls of the model go to the episode's worker.
"""

import asyncio
import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, cast

from rlx.envs.base import Env
from rlx.errors import RunError
from rlx.process.concurrency import cancel
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import Address, GroupMember, Reward, Task
from rlx.rollout.causes import ReportedError, cause_of
from rlx.rollout.chat import Chat


@dataclass(frozen=True)
class Opening:
    """This is what the driver needs to direct an episode."""

    task: Task
    member: GroupMember
    address: Address


@dataclass
class _Open:
    """This is an episode that the driver is directing."""

    chat: Chat
    outcome: "asyncio.Future[Reward | Exception]"
    paused: ExitStack = field(default_factory=ExitStack)


class DirectedEpisodes:
    """This is the worker's end. Only the driver can make calls, so it asks for the episodes that begin and end."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._news: list[tuple[int, Opening | None]] = []  # None where an episode was cancelled
        self._has_news = asyncio.Event()

    async def play(self, task: Task, chat: Chat) -> Reward:
        opening, number = Opening(task, chat._member, await chat.address()), next(self._numbers)
        self._open[number] = episode = _Open(chat, asyncio.get_running_loop().create_future())
        self._tell(number, opening)
        try:
            with episode.paused:
                outcome = await episode.outcome
        except asyncio.CancelledError:
            self._tell(number, None)
            raise
        finally:
            del self._open[number]
        if not isinstance(outcome, RunError):
            chat._require_valid_request()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def next_news(self) -> list[tuple[int, Opening | None]]:
        await self._has_news.wait()
        self._has_news.clear()
        news, self._news = self._news, []
        return news

    def set_waiting(self, number: int, is_waiting: bool) -> None:
        if episode := self._open.get(number):
            episode.paused.close()
            if is_waiting:
                episode.paused.enter_context(episode.chat.waiting())

    def finish(self, number: int, outcome: Reward | Exception) -> None:
        if (episode := self._open.get(number)) and not episode.outcome.done():
            episode.outcome.set_result(outcome)

    def _tell(self, number: int, opening: Opening | None) -> None:
        self._news.append((number, opening))
        self._has_news.set()


class StandIn(Env):
    """In a rollout worker, this takes the place of an environment that the driver directs."""

    reads_prompts = False

    def __init__(self, episodes: DirectedEpisodes) -> None:
        self._episodes = episodes

    async def play(self, task: Task, chat: Chat) -> Reward:
        return await self._episodes.play(task, chat)


class _DistantChat:
    """This is as much of a `Chat` as an environment needs whose agents call the endpoint."""

    def __init__(self, opening: Opening) -> None:
        self._member = opening.member
        self._address = opening.address
        self.waits = 0
        self.changed = asyncio.Event()

    async def address(self) -> Address:
        return self._address

    def waiting(self) -> AbstractContextManager[None]:
        @contextmanager
        def counted() -> Iterator[None]:
            self._add_waits(1)
            try:
                yield
            finally:
                self._add_waits(-1)

        return counted()

    def _require_valid_request(self) -> None:
        """The worker checks this, when it has the outcome."""

    def _add_waits(self, count: int) -> None:
        self.waits += count
        self.changed.set()


async def direct_episodes(env: Env, worker: Handle) -> None:
    """Play what this worker opens in `env`, until the worker dies."""
    playing: dict[int, asyncio.Task[None]] = {}
    try:
        while True:
            for number, opening in await worker.call("directed", "next_news"):
                if opening:
                    playing[number] = task = asyncio.create_task(_direct(env, worker, number, opening))
                    task.add_done_callback(lambda _, number=number: playing.pop(number))  # type: ignore[misc]
                elif number in playing:
                    playing[number].cancel()
    finally:
        await cancel(playing.values())


async def _direct(env: Env, worker: Handle, number: int, opening: Opening) -> None:
    chat = _DistantChat(opening)

    async def report_waits() -> None:
        """A queue that is passed at once costs no call."""
        reported = False
        while True:
            await chat.changed.wait()
            chat.changed.clear()
            if bool(chat.waits) != reported:
                reported = not reported
                await worker.call("directed", "set_waiting", number, reported)

    reporting = asyncio.create_task(report_waits())
    outcome: Any
    try:
        outcome = await env.play(opening.task, cast(Chat, chat))
    except Exception as error:
        outcome = error if isinstance(error, RunError) else ReportedError(cause_of(error))
    finally:
        await cancel([reporting])
    with suppress(WorkerDiedError):  # its groups are played again
        await worker.call("directed", "finish", number, outcome)
