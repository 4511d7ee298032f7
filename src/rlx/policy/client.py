"""The driver's side of the training ranks: many processes that act as one policy."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from rlx.errors import DeviceMemoryError, RetryFromCheckpoint, RunError, UserError
from rlx.models.base import Model
from rlx.policy.base import Loss, PolicyBackend, RankInfo
from rlx.policy.collecting import ScoreCollector
from rlx.policy.micro_batch_size import LESS_STATE, MicroBatchSize
from rlx.policy.packing import balance
from rlx.policy.splitting import is_longer, may_split, rejoin, split_long
from rlx.policy.worker_group import WorkerGroup
from rlx.records import Batch, MicroBatching, Scores, TrainingSample

log = logging.getLogger(__name__)


class PolicyClient:
    """A `Policy`. Each rank is sent only its part of a batch, and all are told the same size of micro-batch."""

    def __init__(self, ranks: WorkerGroup, number: int, parts: list[RankInfo], fit: MicroBatchSize) -> None:
        self.ranks, self.number, self._parts, self.fit = ranks, number, parts, fit
        self.can_offload = parts[0].can_offload
        self._accumulated: list[tuple[Batch, Loss]] = []  # since the last step

    @classmethod
    async def start(
        cls, ranks: WorkerGroup, factory: Callable[[], PolicyBackend], fit: MicroBatchSize | None = None
    ) -> Self:
        fit = fit or MicroBatchSize("policy", {}, trained=True)
        async with ranks.turn:
            with _state_must_fit(fit.name):
                started = await ranks.call("start", factory)
        number, first = started[0]
        fit.begin(first.micro_batching)
        return cls(ranks, number, [part for _, part in started], fit)

    async def score(self, batch: Batch) -> Scores:
        # Ranks that were stopped halfway would be out of step, and could not save.
        return await asyncio.shield(self._run_within_memory(batch, None))

    async def accumulate(self, batch: Batch, loss: Loss) -> Scores:
        return await asyncio.shield(self._run_within_memory(batch, loss))

    async def step(self, lr: float) -> float:
        self._accumulated = []
        return await self._call("step", lr)

    async def offload(self) -> int:
        """Move to host memory until `restore`. Returns the bytes that this frees on the first rank."""
        return await self._call("offload")

    async def restore(self) -> None:
        await self._call("restore")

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
            with _state_must_fit(self.fit.name):
                return (await self.ranks.call(method, self.number, *args))[0]

    async def _run_within_memory(self, batch: Batch, loss: Loss | None) -> Scores:
        """Try again with less for as long as memory runs out. This ends, since `shrink` raises when it cannot."""
        async with self.ranks.turn:
            lost: list[tuple[Batch, Loss]] = []  # earlier batches of this step, whose gradients were discarded
            while True:
                try:
                    for earlier, its_loss in lost:
                        await self._run(earlier, its_loss)
                    scores = await self._run(batch, loss)
                except DeviceMemoryError as error:
                    self._shrink(error, trains=loss is not None)
                else:
                    if loss:
                        self._accumulated.append((batch, loss))
                    return scores
                if loss:  # the failed pass has added a part of its gradient, which must not count twice
                    await self.ranks.call("discard_gradients", self.number)
                    lost = self._accumulated

    def _shrink(self, error: DeviceMemoryError, trains: bool) -> None:
        """Returns if the ranks can try again as they are."""
        can_retry = len(self._parts) == 1 and self._parts[0].can_retry
        try:
            message = self.fit.shrink(error, trains)
            if not can_retry:
                raise RetryFromCheckpoint(message) from None
        except RunError as ending:
            if not can_retry:
                self.ranks.abandon(ending)
            raise
        log.warning("%s", message)

    async def _run(self, batch: Batch, loss: Loss | None) -> Scores:
        first, micro_batching = self._parts[0], self.fit.current
        pieces = [[sample] for sample in batch.samples]
        if may_split(loss):
            pieces = split_long(batch.samples, micro_batching.limit, first.shares_prefixes)
        samples = [piece for parts in pieces for piece in parts]
        batch = replace(batch, micro_batching=self._for_longest(micro_batching, samples))

        units = [[sequence.token_ids for sequence in sample.sequences] for sample in samples]
        shares = balance(units, first.count, first.shares_prefixes, first.hidden_size)
        batches = [replace(batch, samples=[samples[index] for index in share]) for share in shares]
        method, more = ("accumulate", (loss,)) if loss else ("score", ())
        found = await self.ranks.call_each(method, [(self.number, batches[part.index], *more) for part in self._parts])

        collector = ScoreCollector(len(samples), batch.top_k)
        # Of the ranks that work on a part, the last has the end of any pipeline.
        for part, scores in {part.index: scores for part, scores in zip(self._parts, found, strict=True)}.items():
            collector.add(shares[part], scores)
        return rejoin(collector.scores(), pieces)

    def _for_longest(self, micro_batching: MicroBatching, samples: Sequence[TrainingSample]) -> MicroBatching:
        """Decided here for the whole batch, since ranks that exchange tokens must all recompute, or none."""
        if (most := micro_batching.recompute_above) is not None:
            share = self._parts[0].shares_prefixes
            if any(is_longer(sample, most, share) for sample in samples):
                return replace(micro_batching, recompute=True)
        return micro_batching


@contextmanager
def _state_must_fit(name: str) -> Iterator[None]:
    """For work outside the passes through the model, which no smaller micro-batch would help."""
    try:
        yield
    except DeviceMemoryError as error:
        raise UserError(
            f"{error}\nThe {name}'s weights and optimizer state leave too little room. What would help: {LESS_STATE}."
        ) from None
