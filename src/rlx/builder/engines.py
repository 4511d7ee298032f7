"""Starts the engines, divides the memory of colocated devices, and connects the engines to the policy's weights."""

import logging
from collections.abc import Awaitable
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rlx.builder.model_files import ModelFiles
from rlx.builder.models import Models
from rlx.builder.route_layout import route_layout
from rlx.cluster.placement import Placement
from rlx.config.build import factory
from rlx.config.diffusion import Diffusion
from rlx.config.layout import Layout
from rlx.config.memory.choices import GIB
from rlx.config.memory.estimate import estimate
from rlx.config.schema import Config
from rlx.generation.base import DeviceSharing
from rlx.generation.engine_model import engine_model
from rlx.generation.engines import Engines, TrainingMemory
from rlx.generation.idle_time import TimedEngine
from rlx.generation.interpreter import engine_python
from rlx.generation.pool import EnginePool
from rlx.generation.transport_choice import choose_transport
from rlx.generation.weight_sync import WeightSync
from rlx.models import download
from rlx.models.base import Model
from rlx.models.device import compute
from rlx.process.worker import Handle

log = logging.getLogger(__name__)

_COLOCATED_SHARE = 0.4  # of a device's memory for an engine beside a rank, where nothing is known to derive it from


class EngineStarter:
    """This starts the engines of a run. Its constructor refuses what cannot work, before any model is loaded."""

    def __init__(self, config: Config, placement: Placement, folder: Path, model_files: ModelFiles) -> None:
        self._config = config
        self._placement = placement
        self._layout = placement.layout
        self._folder = folder
        self._model_files = model_files
        self._python = engine_python(config.generation, self._layout.device)
        self._in_driver = placement.engine_in_driver(self._python)
        if config.algorithm.trains:
            choose_transport(config.cluster.weight_sync, self._layout)

    async def start(self, loading: Awaitable[Models], cleanup: AsyncExitStack) -> Engines:
        """Start the engines while the ranks are `loading` their models, or after that where they share memory."""
        config, layout = self._config, self._layout
        shared_model, training_memory, memory_share = None, None, _COLOCATED_SHARE
        if self._waits_for_models():
            models = await loading
            shared_model = await self._shareable_model(models)
            if layout.colocated:
                training_memory, memory_share = _divide_memory(config, layout, models, can_offload=not shared_model)
                await _release(training_memory)
        # A synchronous run does one thing at a time, so a device that serves both is wholly each one's in turn.
        take_turns = layout.colocated and not config.algorithm.staleness and not shared_model
        sharing = DeviceSharing(True, take_turns, memory_share) if layout.colocated else DeviceSharing()

        pool = await self._new_pool(shared_model, sharing, cleanup)
        cleanup.push_async_callback(pool.close)
        capabilities = await pool.start()
        self._model_files.check_unchanged(config.model)

        weight_sync, policy = None, (await loading).policy
        if policy and not shared_model:
            cluster = config.cluster
            transport = choose_transport(cluster.weight_sync, layout, self._in_driver, capabilities.collectives)
            weight_sync = WeightSync(
                policy, layout, capabilities, transport, self._folder, cluster.sync_bucket_mb, cluster.stall_timeout
            )
        return Engines(pool, weight_sync, take_turns=take_turns, training_memory=training_memory)

    def _waits_for_models(self) -> bool:
        return self._in_driver or (self._layout.colocated and self._layout.device == "cuda")

    async def _shareable_model(self, models: Models) -> Model | None:
        """Return the policy's own model if the engine can sample from it, which saves a copy and every sync."""
        # An engine that runs ahead would see the model change in the middle of a step.
        may_share = self._in_driver and not self._config.algorithm.staleness
        if may_share and self._config.cluster.weight_sync == "auto" and models.policy:
            return await models.policy.shareable_model()
        return None

    async def _new_pool(
        self, shared_model: Model | None, sharing: DeviceSharing, cleanup: AsyncExitStack
    ) -> EnginePool:
        config, replicas = self._config, len(self._layout.replicas)
        arguments: dict[str, Any] = {"device": self._layout.device, "shared": shared_model, "sharing": sharing}
        if diffusion := Diffusion.of(config):
            arguments["diffusion"] = diffusion
        if config.replays_routes and config.generation.package:
            arguments["route_layout"] = await compute(route_layout, config.model)
        elif config.replays_routes:
            arguments["reports_routes"] = True
        model = await engine_model(config, self._folder, cleanup)
        # A run that samples only by the keys of `validation` needs no engines that are set up to return kept sets.
        generation = (
            config.generation if config.replays_kept_sets else replace(config.generation, top_p=1.0, top_k=None)
        )
        load = partial(download.build_with_model, factory(generation, **arguments), model)

        async def start_replica(index: int) -> Handle:
            self._model_files.check_unchanged(config.model)  # also for a restart, hours later
            return await self._placement.start_engine(index, partial(TimedEngine, load), self._python)

        episodes_per_replica = config.algorithm.prompts_per_step * config.group_size // replicas
        return EnginePool(
            [partial(start_replica, index) for index in range(replicas)],
            max_restarts=config.cluster.max_restarts,
            affinity=min(config.group_size, episodes_per_replica),
        )


def _divide_memory(config: Config, layout: Layout, models: Models, can_offload: bool) -> tuple[TrainingMemory, float]:
    """Return what the ranks give up while colocated engines sample, and the engines' share of each GPU.

    Reward models are never offloaded, since they score episodes while the engines sample.
    """
    clients = [*models.trained.values(), *models.frozen]
    can_offload = can_offload and all(client.can_offload for client in clients)
    gpu, on_gpus = models.gpu_memory, layout.device == "cuda"
    memory = estimate(config, layout, gpu.free, can_offload) if gpu and gpu.free else None
    if not gpu or not memory:
        return TrainingMemory(models.ranks, on_gpus, offloaded=[]), _COLOCATED_SHARE
    offloaded = clients if memory.offloads else []
    return TrainingMemory(models.ranks, on_gpus, offloaded), memory.engine_share * memory.total / gpu.total


async def _release(training_memory: TrainingMemory) -> None:
    if moved := await training_memory.release():
        log.info(
            "While the engines sample, each training rank moves %.1f GiB to host memory to make room for them. "
            "That adds to time/sync and time/train; GPUs of their own (cluster.colocate=false) would spare it.",
            moved / GIB,
        )
