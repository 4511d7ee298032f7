"""The engines as the training loop sees them: they get new weights, and give way to the policy on shared devices."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rlx.generation.pool import EnginePool
from rlx.generation.weight_sync import WeightSync
from rlx.policy.client import PolicyClient
from rlx.policy.worker_group import WorkerGroup
from rlx.records import Metrics


@dataclass(frozen=True)
class TrainingMemory:
    """This is the device memory that the ranks can spare while colocated engines sample."""

    ranks: WorkerGroup
    on_gpus: bool
    offloaded: Sequence[PolicyClient]  # the models that wait in host memory meanwhile

    async def release(self) -> int:
        """Give the memory up, and return the bytes that one rank has moved to host memory."""
        moved = [await model.offload() for model in self.offloaded]
        if self.on_gpus:
            await self.ranks.call("free_memory")
        return sum(moved)

    async def reclaim(self) -> None:
        for model in self.offloaded:
            await model.restore()


class Engines:
    """This keeps a pool of engines at the policy's weights, and has both take turns on the devices that they share."""

    def __init__(
        self,
        pool: EnginePool,
        weight_sync: WeightSync | None,
        *,
        take_turns: bool,
        training_memory: TrainingMemory | None,
    ) -> None:
        """There is no `weight_sync` if the engine samples from the policy's own tensors, or if nothing trains."""
        self.pool = pool
        self.sync_metrics: Metrics = {}  # of the last sync
        self._weight_sync = weight_sync
        self._take_turns = take_turns
        self._training_memory = training_memory

    async def make_room(self) -> None:
        """Put colocated engines to sleep until the next `sync`, so that the ranks have their devices for an update."""
        if self._take_turns:
            await self.pool.sleep()
        if self._training_memory:
            await self._training_memory.reclaim()

    async def sync(self, version: int) -> None:
        """Send the policy's weights, and return once the engines sample from them. `version` counts the steps done."""
        if self._take_turns and self._training_memory:
            await self._training_memory.release()
        if not self._weight_sync:
            await self.pool.update(version)
            return
        sent_before = self._weight_sync.bytes_sent
        await self.pool.update(version, self._weight_sync.send)
        self.sync_metrics = {"sync/bytes": self._weight_sync.bytes_sent - sent_before}

    @asynccontextmanager
    async def models_on_device(self) -> AsyncIterator[None]:
        """Bring offloaded models back for a forward pass between two steps. No episode may be running."""
        are_offloaded = bool(self._training_memory and self._training_memory.offloaded)
        if are_offloaded:
            await self.make_room()
        yield
        if are_offloaded:
            await self.sync(self.pool.version)

    async def take_idle_share(self) -> float:
        """Return the mean share of the time since the last call in which an engine had no request."""
        return await self.pool.take_idle_share()
