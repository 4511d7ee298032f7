"""The driver's side of the training ranks: one call goes to all of them."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rlx.cluster.nodes import LOOPBACK
from rlx.errors import RankLostError, RunError
from rlx.process.concurrency import gather, gather_outcomes
from rlx.process.worker import Handle, WorkerDiedError


class WorkerGroup:
    """This holds a handle to the `TrainingWorker` of each rank. Once they are out of step, every call raises."""

    def __init__(self) -> None:
        self.handles: dict[int, Handle] = {}
        self.address = LOOPBACK  # of rank 0
        # Collectives must reach every rank in one order. The stall watch ends any holder's calls.
        self.lock = asyncio.Lock()
        self._broken: BaseException | None = None

    async def connect(self, address: str) -> None:
        """Form the process group, at the address of rank 0."""
        self.address = address
        await self.call("join", address, await self.call_one(0, "listen", address))

    async def call(self, method: str, *args: Any) -> list[Any]:
        return await self.call_each(method, [args] * len(self.handles))

    async def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Call all ranks at once, each with its own arguments. Of their errors, the likeliest cause is raised."""
        if self._broken:
            raise self._broken
        outcomes = await gather_outcomes(self.handles[rank].call(method, *args) for rank, args in enumerate(arguments))
        if not (errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]):
            return outcomes
        if deaths := [str(error) for error in errors if isinstance(error, WorkerDiedError)]:
            errors.insert(0, RankLostError("\n".join(deaths)))
        error = next((error for error in errors if isinstance(error, RunError | OSError)), errors[0])
        if deaths or len(errors) < len(outcomes):  # the ranks are out of step for good
            self._broken = error
        raise error

    async def share(self, value: Any) -> Any:
        """Return an argument that stands for this value, which under Ray is then sent once for all ranks."""
        with self._breaking_on_death():
            return await self.handles[0].share(value)

    async def call_one(self, rank: int, method: str, *args: Any) -> Any:
        """Call one rank, for work that involves no other."""
        with self._breaking_on_death():
            return await self.handles[rank].call(method, *args)

    @contextmanager
    def _breaking_on_death(self) -> Iterator[None]:
        try:
            yield
        except WorkerDiedError as death:
            self._broken = RankLostError(str(death))
            raise self._broken from None

    def abandon(self, error: RunError) -> None:
        """The ranks are in no state to go on, and every later call raises this error."""
        self._broken = error

    async def close(self) -> None:
        await gather(*(handle.close() for handle in self.handles.values()))
