"""What every cluster does: it places policies and engines on its nodes, and keeps the engines' weights current."""

import abc
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rlx.cluster import backends
from rlx.cluster.nodes import Node
from rlx.config.clusters import ClusterConfig
from rlx.config.layout import Device, plan_layout
from rlx.config.memory.choices import GIB
from rlx.config.memory.estimate import RunMemory, estimate
from rlx.config.named_models import named_models
from rlx.config.policies import PolicyConfig, is_installed
from rlx.config.schema import Config
from rlx.config.sections import ModelConfig
from rlx.errors import RankLostError, UserError
from rlx.generation.base import DeviceSharing
from rlx.generation.engine_model import engine_model
from rlx.generation.interpreter import engine_python
from rlx.generation.pool import EnginePool
from rlx.generation.weight_sync import WeightSync, choose_transport
from rlx.models import download, folders, pretrained
from rlx.policy.client import PolicyClient
from rlx.policy.micro_batch_size import MicroBatchSize, circumstances, from_estimate
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.concurrency import gather
from rlx.process.worker import Embedded, Handle, StartWorker, Worker, WorkerDiedError
from rlx.records import MicroBatching

log = logging.getLogger(__name__)

_MAX_PROCESSES_PER_CORE = 4
_COLOCATED_SHARE = 0.4  # of a device's memory for an engine beside a rank, where nothing is known to derive it from


class Cluster(abc.ABC):
    """A kind of cluster says only how it comes by its nodes."""

    embeds = False  # whether a run on one device may stay in the driver's process

    def __init__(self, settings: ClusterConfig) -> None:
        self.settings = settings
        self.started = AsyncExitStack()

    @abc.abstractmethod
    async def allocate(self, folder: Path) -> list[Node]:
        """`cluster.nodes` nodes that have equally many GPUs and see `folder`. Put what must be undone on `started`."""

    async def start(self, config: Config, folder: Path, micro_batches: dict[str, Any]) -> None:
        """`micro_batches` is from the state of the run, and is kept up to date here."""
        self._config, self._folder, self._micro_batches = config, folder.absolute(), micro_batches
        if config.algorithm.trains:
            _check_policy(config.policy, config.model)
        self._nodes = await self.allocate(self._folder)
        self._layout = layout = plan_layout(config, len(self._nodes[0].machine.gpus))
        self.device = layout.device
        self._check_cores()
        self._python = engine_python(config.generation, self.device) if layout.replicas else None
        alone = max(len(layout.ranks), len(layout.workers), len({*layout.ranks, *layout.workers})) == 1
        self._embedded_policy = self.embeds and alone and not (layout.ranks and config.policy.needs_group)
        self._embedded_engine = self._embedded_policy and not self._python
        if config.algorithm.trains and layout.replicas:
            choose_transport(self.settings.weight_sync, layout)  # refuses what cannot work, before anything loads
        # A synchronous run does one thing at a time, so a device that serves both is wholly each one's in turn.
        self._takes_turns = layout.colocated and not config.algorithm.staleness
        self._stamps = {name: _stamps(name) for name in named_models(config).values()}
        self._free_bytes: int | None = None  # on the fullest GPU of a rank, before any model was loaded
        self._gpu_bytes: int | None = None
        self._micro_batching: MicroBatching | None = None
        self._movable: list[PolicyClient] = []  # the models that are not needed while the engines sample
        self._offloads = False
        self._version = 0  # of the weights that the engines have
        self._ranks = WorkerGroup()
        self.started.push_async_callback(self._ranks.close)

    async def start_policy(
        self, model: ModelConfig | None = None, *, frozen: bool = False, scalar: bool = False
    ) -> PolicyClient:
        """Of `model.name`, or of another model. The first call starts the ranks, which later policies share."""
        config = self._config
        if model and not scalar:
            _check_policy(config.policy, model)
        if not self._ranks.handles:
            await self._start_ranks()
        context = {"optim": None if frozen else config.optim, "seed": config.run.seed, "device": self.device}
        factory = _with_model(backends.policy_factory(config, scalar=scalar, **context), model or config.model)
        fit = MicroBatchSize(
            _role(model, frozen, scalar), self._micro_batches["models"], not frozen, self._micro_batching
        )
        policy = await PolicyClient.start(self._ranks, factory, fit)
        self._check_unchanged(model or config.model)
        if not (frozen and scalar):  # a reward model scores episodes while the engines sample
            self._movable.append(policy)
        return policy

    async def start_engine(self, starting: Awaitable[PolicyClient | None]) -> EnginePool:
        """Replicas that sample from this policy, if there is one. They load while it does, unless in its way."""
        config, layout, shared = self._config, self._layout, None
        if self._embedded_engine or (layout.colocated and self.device == "cuda"):
            # Running ahead, an engine would see the policy's own model change mid-step.
            may_share = self._embedded_engine and not config.algorithm.staleness and self.settings.weight_sync == "auto"
            if (policy := await starting) and may_share:
                shared = await policy.shareable_model()
        sharing = await self._make_room_for_engines(shares_model=shared is not None)
        context = {"device": self.device, "shared": shared, "sharing": sharing}
        model = await engine_model(config, self._folder, self.started)
        factory = _with_model(backends.engine_factory(config, **context), model)
        group_size = config.group_size
        self._replicas = EnginePool(
            [partial(self._start_replica, index, factory) for index in range(len(layout.replicas))],
            max_restarts=self.settings.max_restarts,
            affinity=min(group_size, config.algorithm.prompts_per_step * group_size // len(layout.replicas)),
        )
        self.started.push_async_callback(self._replicas.close)
        needs = await self._replicas.start()
        self._check_unchanged(config.model)
        self._takes_turns &= shared is None
        if (policy := await starting) and shared is None:
            settings = self.settings
            transport = choose_transport(settings.weight_sync, layout, self._embedded_engine, needs.collectives)
            sync = WeightSync(policy, layout, needs, transport, self._folder, settings.sync_bucket_mb)
            self._replicas.send_weights = sync.send
        return self._replicas

    async def clear_for_training(self) -> None:
        """Engines give up the devices that the policy is about to need, until `sync_weights`."""
        if self._takes_turns:
            await self._replicas.sleep()
        if self._offloads:
            for policy in self._movable:
                await policy.restore()

    async def sync_weights(self, version: int) -> None:
        """Returns once the engines sample from the policy's present weights."""
        if self._takes_turns:
            await self._clear_for_sampling()
        await self._replicas.update(version)
        self._version = version

    @asynccontextmanager
    async def scoring_between_steps(self) -> AsyncIterator[None]:
        """For scoring with the policy or a teacher outside an update. No episode may be playing."""
        if self._offloads:
            await self.clear_for_training()
        yield
        if self._offloads:
            await self.sync_weights(self._version)

    @asynccontextmanager
    async def profiling(self, step: int) -> AsyncIterator[None]:
        """Traces the ranks, and an engine that shares their process, if `run.profile` names this step."""
        if wanted := step in self._config.run.profile:
            await self._ranks.call("start_profile")
        yield
        if wanted:
            (folder := self._folder / "profiles").mkdir(exist_ok=True)
            await self._ranks.call("stop_profile", folder / f"step_{step}")

    def helpers(self) -> list[StartWorker]:
        """For each node, a way to start an object there for the length of the run. Empty on this machine alone."""

        async def start(node: Node, name: str, factory: Callable[[], Any]) -> Worker:
            worker = await node.start(name, factory, patience=self.settings.stall_timeout)
            self.started.push_async_callback(worker.close)
            return worker

        return [] if self.embeds else [partial(start, node) for node in self._nodes]

    async def close(self) -> None:
        await self.started.aclose()

    async def _start_ranks(self) -> None:
        """Start them, and choose the micro-batch from the memory that they find."""
        config, layout = self._config, self._layout
        await gather(*(self._start_rank(rank) for rank in range(len(layout.ranks))))
        if not self._embedded_policy:
            await self._ranks.connect(self._nodes[layout.ranks[0].node].machine.address)
        self._free_bytes, self._gpu_bytes = await self._measure_gpus()
        if (memory := self._estimate()) and memory.micro_batch:
            self._micro_batching = from_estimate(memory.micro_batch, config.policy)
        if self._micro_batches.get("chosen_for") != (now := circumstances(config, layout, self._gpu_bytes)):
            self._micro_batches.update(chosen_for=now, models={})

    async def _measure_gpus(self) -> tuple[int, int] | tuple[None, None]:
        """The least free and total bytes of a rank's GPU. A CPU is not asked, so that a run on it is reproducible."""
        if self.device != "cuda":
            return None, None
        await self._ranks.call("free_memory")  # of a sweep's earlier members
        free, total = zip(*await self._ranks.call("gpu_memory"), strict=True)
        return min(free), min(total)

    def _estimate(self, can_offload: bool = True) -> RunMemory | None:
        """The dry run's estimate, for the memory that is really free."""
        return estimate(self._config, self._layout, self._free_bytes, can_offload) if self._free_bytes else None

    async def _make_room_for_engines(self, shares_model: bool) -> DeviceSharing:
        """Decide how the engines share the ranks' devices, and leave them that. On GPUs, the policies have started."""
        if not self._layout.colocated:
            return DeviceSharing()
        share = _COLOCATED_SHARE
        can_offload = not shares_model and all(policy.can_offload for policy in self._movable)
        if (memory := self._estimate(can_offload)) and self._gpu_bytes:
            share, self._offloads = memory.engine_share * memory.total / self._gpu_bytes, memory.offloads
        if freed := await self._clear_for_sampling():
            log.info(
                "While the engines sample, each training rank moves %.1f GiB to host memory to make room for them. "
                "That adds to time/sync and time/train; GPUs of their own (cluster.colocate=false) would spare it.",
                freed / GIB,
            )
        return DeviceSharing(True, self._takes_turns, share)

    async def _clear_for_sampling(self) -> int:
        """The ranks give up what they can spare of their devices. Returns the bytes that one moves to host memory."""
        freed = [await policy.offload() for policy in self._movable] if self._offloads else []
        if self.device == "cuda":
            await self._ranks.call("free_memory")
        return sum(freed)

    def _check_unchanged(self, model: ModelConfig) -> None:
        """What a rank or a restarted engine loads must be what the run has recorded."""
        if _stamps(model.name) != self._stamps[model.name]:
            raise UserError(
                f"The files of {download.hub_id(model.name)} have changed since the run started, so it cannot be "
                "loaded again. Restore them, and resume the run."
            )

    async def _start_rank(self, rank: int) -> None:
        name, places = f"training rank {rank}", self._layout.ranks
        factory = partial(TrainingWorker, rank, len(places), self.device)
        if self._embedded_policy:
            self._ranks.handles[rank] = Embedded(name, factory())
            return
        try:
            self._ranks.handles[rank] = await self._spawn(name, factory, [places[rank]], places)
        except WorkerDiedError as death:
            raise RankLostError(str(death)) from None

    async def _start_replica(self, index: int, factory: Callable[[], Any]) -> Handle:
        name, layout = f"engine {index}", self._layout
        self._check_unchanged(self._config.model)
        if self._embedded_engine:
            return Embedded(name, factory())
        return await self._spawn(name, factory, layout.replicas[index], layout.workers, self._python)

    async def _spawn(
        self, name: str, factory: Callable[[], Any], own: list[Device], peers: list[Device], python: str | None = None
    ) -> Worker:
        at_once = [*self._layout.ranks, *self._layout.workers] if self._config.algorithm.staleness else peers
        node, gpus = self._nodes[own[0].node], [place.gpu for place in own if place.gpu is not None]
        threads = max(1, node.machine.cores // sum(other.node == own[0].node for other in at_once))
        variables = {"OMP_NUM_THREADS": str(threads), **self._config.generation.variables}
        patience = self.settings.stall_timeout
        return await node.start(name, factory, patience=patience, gpus=gpus, defaults=variables, python=python)

    def _check_cores(self) -> None:
        processes = Counter(place.node for place in [*self._layout.ranks, *self._layout.workers])
        for node, count in processes.items():
            cores = self._nodes[node].machine.cores
            if self.device == "cpu" and count > _MAX_PROCESSES_PER_CORE * cores:
                raise UserError(
                    f"policy.workers and generation.replicas put {count} processes on a node with {cores} cores and no "
                    f"GPU, which takes at most {_MAX_PROCESSES_PER_CORE * cores}. Lower them, or add nodes."
                )


def _with_model(factory: Callable[..., Any], model: ModelConfig) -> Callable[[], Any]:
    return partial(download.build_with_model, factory, model)


def _stamps(name: str) -> dict[str, tuple[int, ...]]:
    return {file: folders.stamp(Path(name, file)) for file in folders.model_files(Path(name))}


def _role(model: ModelConfig | None, frozen: bool, scalar: bool) -> str:
    """What messages and checkpoints call a model of the run."""
    if model is None:
        return "reference" if frozen else "policy"
    if not frozen:
        return "critic"
    return f"{'reward model' if scalar else 'teacher'} {download.hub_id(model.name)}"


def _check_policy(policy: PolicyConfig, model: ModelConfig) -> None:
    """What a dry run leaves open, since it may be made elsewhere and contacts no hub."""
    if policy.package and not is_installed(policy.package):
        raise UserError(f"policy={policy.name} is not installed. Run `make install EXTRAS={policy.name}`.")
    if layout_errors := list(policy.layout_errors(pretrained.load_config(model).get_text_config().to_dict())):
        raise UserError("\n".join(layout_errors))
