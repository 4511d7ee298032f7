"""`cluster=local`: everything on this machine, on one device."""

from contextlib import AsyncExitStack
from functools import partial

import torch

from rlx.cluster.remote_engine import RemoteEngine
from rlx.config.backends import ClusterConfig
from rlx.config.build import build
from rlx.config.schema import Config
from rlx.errors import UserError
from rlx.generation.base import Engine
from rlx.policy.base import Policy


class LocalCluster:
    def __init__(self, config: ClusterConfig) -> None:
        if config.gpus_per_node and not torch.cuda.is_available():
            raise UserError("cluster.gpus_per_node asks for a GPU, but torch finds none. Set it to 0 to use the CPU.")
        self._device = "cuda" if config.gpus_per_node != 0 and torch.cuda.is_available() else "cpu"
        self._started = AsyncExitStack()

    async def start_policy(self, config: Config, *, frozen: bool = False) -> Policy:
        optim = None if frozen else config.optim
        policy: Policy = build(
            config.policy, model=config.model, optim=optim, seed=config.run.seed, device=self._device
        )
        self._started.push_async_callback(policy.close)
        await policy.start()
        return policy

    async def start_engine(self, config: Config, policy: Policy) -> Engine:
        python = config.generation.python
        # An engine that runs ahead would see the weights change in the middle of a step.
        shared = policy.shareable_model() if not python and not config.algorithm.max_staleness else None
        factory = partial(build, config.generation, model=config.model, device=self._device, shared=shared)
        self._engine: Engine = RemoteEngine(factory, python) if python else factory()
        self._source = None if shared else policy
        self._started.push_async_callback(self._engine.close)
        await self._engine.start()
        return self._engine

    async def sync_weights(self, version: int) -> None:
        await self._engine.pause()
        if self._source:
            async for bucket in self._source.weights():
                await self._engine.load_weights(bucket)
        await self._engine.resume(version)

    async def close(self) -> None:
        await self._started.aclose()
