"""The driver's side of a model on the training ranks: it splits each batch among them, and joins their scores."""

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
from rlx.policy.scoring import with_sequence_count
from rlx.policy.splitting import is_longer, may_split, rejoin, split_long
from rlx.policy.worker_group import WorkerGroup
from rlx.records import Batch, MicroBatching, Scores, TrainingSample

log = logging.getLogger(__name__)


class PolicyClient:
    """This is the `Policy` that a learner holds, behind which stand all the training ranks.

    Each rank is sent only its data-parallel shard of a batch, and all are told the same size of micro-batch.
    """

    def __init__(
        self, ranks: WorkerGroup, model_id: int, rank_infos: list[RankInfo], micro_batch_size: MicroBatchSize
    ) -> None:
        """`model_id` tells this model from the others on the same ranks."""
        self.ranks = ranks
        self.model_id = model_id
        self.micro_batch_size = micro_batch_size
        self.can_offload = rank_infos[0].can_offload
        self._rank_infos = rank_infos
        self._accumulated: list[tuple[Batch, Loss]] = []  # since the last step

    @classmethod
    async def start(
        cls, ranks: WorkerGroup, factory: Callable[[], PolicyBackend], micro_batch_size: MicroBatchSize | None = None
    ) -> Self:
        """Load a model on every rank, by calling `factory` there."""
        micro_batch_size = micro_batch_size or MicroBatchSize("policy", {}, trained=True)
        async with ranks.lock:
            with _state_must_fit(micro_batch_size.role):
                started = await ranks.call("start", factory)
        model_id, first_rank = started[0]
        micro_batch_size.choose(default=first_rank.micro_batching)
        return cls(ranks, model_id, [rank_info for _, rank_info in started], micro_batch_size)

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
        await self.ranks.call("saved", self.model_id)  # without the lock, since training goes on meanwhile

    async def load(self, folder: Path) -> None:
        await self._call("load", folder)

    async def export(self, folder: Path) -> None:
        await self._call("export", folder)

    async def shareable_model(self) -> Model | None:
        return await self._call("shareable_model")

    async def _call(self, method: str, *args: Any) -> Any:
        async with self.ranks.lock:
            with _state_must_fit(self.micro_batch_size.role):
                return (await self.ranks.call(method, self.model_id, *args))[0]

    async def _run_within_memory(self, batch: Batch, loss: Loss | None) -> Scores:
        """Try again with less for as long as memory runs out. This ends, since `shrink` raises when it cannot."""
        async with self.ranks.lock:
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
                    await self.ranks.call("discard_gradients", self.model_id)
                    lost = self._accumulated

    def _shrink(self, error: DeviceMemoryError, trains: bool) -> None:
        """Lower the micro-batch size. This returns only if the ranks can try again as they are."""
        can_retry = len(self._rank_infos) == 1 and self._rank_infos[0].can_retry
        try:
            message = self.micro_batch_size.shrink(error, trains)
            if not can_retry:
                raise RetryFromCheckpoint(message) from None
        except RunError as ending:
            if not can_retry:
                self.ranks.abandon(ending)
            raise
        log.warning("%s", message)

    async def _run(self, batch: Batch, loss: Loss | None) -> Scores:
        backend, micro_batching = self._rank_infos[0], self.micro_batch_size.current
        pieces_by_sample = [[sample] for sample in batch.samples]
        if may_split(loss):
            pieces_by_sample = split_long(batch.samples, micro_batching.limit, backend.shares_prefixes)
        samples = [piece for pieces in pieces_by_sample for piece in pieces]
        batch = with_sequence_count(replace(batch, micro_batching=self._for_longest(micro_batching, samples)))

        token_ids = [[sequence.token_ids for sequence in sample.sequences] for sample in samples]
        shards = balance(token_ids, backend.count, backend.shares_prefixes, backend.hidden_size)
        batches = [await self.ranks.share(replace(batch, samples=[samples[i] for i in shard])) for shard in shards]
        # Of the ranks that work on one shard, only the last answers. It has the end of any pipeline.
        answering_ranks = {info.index: rank for rank, info in enumerate(self._rank_infos)}
        loss_arguments = (await self.ranks.share(loss),) if loss else ()
        arguments = [
            (self.model_id, batches[info.index], *loss_arguments, rank == answering_ranks[info.index])
            for rank, info in enumerate(self._rank_infos)
        ]
        scores_by_rank = await self.ranks.call_each("accumulate" if loss else "score", arguments)

        collector = ScoreCollector(len(samples), batch.top_k)
        for shard, rank in answering_ranks.items():
            collector.add(shards[shard], scores_by_rank[rank])
        return rejoin(collector.scores(), pieces_by_sample)

    def _for_longest(self, micro_batching: MicroBatching, samples: Sequence[TrainingSample]) -> MicroBatching:
        """Recomputation is decided here for the whole batch, since ranks that exchange tokens must agree."""
        if (threshold := micro_batching.recompute_above) is not None:
            shares_prefixes = self._rank_infos[0].shares_prefixes
            if any(is_longer(sample, threshold, shares_prefixes) for sample in samples):
                return replace(micro_batching, recompute=True)
        return micro_batching


@contextmanager
def _state_must_fit(role: str) -> Iterator[None]:
    """Explain a lack of memory outside the passes through the model, which no smaller micro-batch would help."""
    try:
        yield
    except DeviceMemoryError as error:
        raise UserError(
            f"{error}\nThe {role}'s weights and optimizer state leave too little room. What would help: {LESS_STATE}."
        ) from None
