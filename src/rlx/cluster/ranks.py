"""The driver's side of the training ranks: many processes that act as one policy."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from rlx.cluster.nodes import LOOPBACK
from rlx.errors import RankLostError, RunError
from rlx.models.base import Model
from rlx.policy.base import Loss, Part, PolicyBackend
from rlx.policy.packing import balance
from rlx.policy.tally import Tally
from rlx.process.together import collective, gather
from rlx.process.worker import Handle, WorkerDiedError
from rlx.records import Batch, Scores


class Ranks:
    def __init__(self) -> None:
        self.handles: dict[int, Handle] = {}
        self.address = LOOPBACK  # of rank 0
        self.turn = asyncio.Lock()  # collectives must reach every rank in one order; each holder's calls are watched
        self._broken: BaseException | None = None

    async def connect(self, address: str) -> None:
        """Form the process group, at the address of rank 0."""
        self.address = address
        await self.call("join", address, await self.call_one(0, "listen", address))

    async def call(self, method: str, *args: Any) -> list[Any]:
        return await self.call_each(method, [args] * len(self.handles))

    async def call_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if self._broken:
            raise self._broken
        outcomes = await collective(self.handles[rank].call(method, *args) for rank, args in enumerate(arguments))
        if not (errors := [outcome for outcome in outcomes if isinstance(outcome, Exception)]):
            return outcomes
        if deaths := [str(error) for error in errors if isinstance(error, WorkerDiedError)]:
            errors.insert(0, RankLostError("\n".join(deaths)))
        error = next((error for error in errors if isinstance(error, RunError | OSError)), errors[0])
        if deaths or len(errors) < len(outcomes):  # the ranks are out of step for good
            self._broken = error
        raise error

    async def call_one(self, rank: int, method: str, *args: Any) -> Any:
        """For work that involves no other rank."""
        try:
            return await self.handles[rank].call(method, *args)
        except WorkerDiedError as death:
            self._broken = RankLostError(str(death))
            raise self._broken from None

    async def close(self) -> None:
        await gather(*(handle.close() for handle in self.handles.values()))


class RankedPolicy:
    """A `Policy`. Each rank is sent only its part of a batch."""

    def __init__(self, ranks: Ranks, number: int, parts: list[Part]) -> None:
        self.ranks, self.number, self._parts = ranks, number, parts

    @classmethod
    async def start(cls, ranks: Ranks, factory: Callable[[], PolicyBackend]) -> Self:
        async with ranks.turn:
            started = await ranks.call("start", factory)
        return cls(ranks, started[0][0], [part for _, part in started])

    async def score(self, batch: Batch) -> Scores:
        return await self._divide("score", batch)

    async def accumulate(self, batch: Batch, loss: Loss) -> Scores:
        return await self._divide("accumulate", batch, loss)

    async def step(self, lr: float) -> float:
        return await self._call("step", lr)

    async def save(self, folder: Path) -> None:
        await self._call("save", folder)

    async def saved(self) -> None:
        await self.ranks.call("saved", self.number)  # out of turn, since training goes on meanwhile

    async def load(self, folder: Path) -> None:
        await self._call("load", folder)

    async def export(self, folder: Path) -> None:
        await self._call("export", folder)

    async def shareable_model(self) -> Model | None:
        return await self._call("shareable_model")

    async def _call(self, method: str, *args: Any) -> Any:
        async with self.ranks.turn:
            return (await self.ranks.call(method, self.number, *args))[0]

    async def _divide(self, method: str, batch: Batch, *args: Any) -> Scores:
        first = self._parts[0]
        units = [[sequence.token_ids for sequence in sample.sequences] for sample in batch.samples]
        shares = balance(units, first.count, first.shares_prefixes, first.hidden_size)
        batches = [replace(batch, samples=[batch.samples[index] for index in share]) for share in shares]

        async def call() -> list[Scores]:
            async with self.ranks.turn:
                return await self.ranks.call_each(method, [(self.number, batches[p.index], *args) for p in self._parts])

        found = await asyncio.shield(call())  # ranks that were stopped halfway would be out of step, and could not save

        tally = Tally(len(batch.samples))
        # Of the ranks that work on a part, the last has the end of any pipeline.
        for part, scores in {part.index: scores for part, scores in zip(self._parts, found, strict=True)}.items():
            tally.add(shares[part], scores)
        return tally.scores()
