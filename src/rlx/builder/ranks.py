"""Starts the training ranks, and the models on them: the policy, its reference, teachers, a critic, reward models."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlx.builder.model_files import ModelFiles
from rlx.cluster.placement import Placement
from rlx.config.build import factory
from rlx.config.diffusion import Diffusion
from rlx.config.memory.estimate import estimate
from rlx.config.policies import ModelKind, PolicyConfig, is_installed
from rlx.config.schema import Config
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import download, pretrained
from rlx.policy.client import PolicyClient
from rlx.policy.micro_batch_size import MicroBatchSize, circumstances, from_estimate
from rlx.policy.worker import TrainingWorker
from rlx.policy.worker_group import WorkerGroup
from rlx.process.concurrency import gather
from rlx.process.user_modules import UserModules


@dataclass(frozen=True)
class GpuMemory:
    """This is the least memory that any rank's GPU had, in bytes, before a model was loaded."""

    free: int
    total: int


async def start_ranks(placement: Placement, user_modules: UserModules, cleanup: AsyncExitStack) -> WorkerGroup:
    """Start the layout's training ranks, which may be none, give them the user's code, and form their process group."""
    ranks, layout = WorkerGroup(), placement.layout
    cleanup.push_async_callback(ranks.close)

    async def start(rank: int) -> None:
        worker = partial(TrainingWorker, rank, len(layout.ranks), layout.device)
        ranks.handles[rank] = await placement.start_rank(rank, worker)

    await gather(*(start(rank) for rank in range(len(layout.ranks))))
    if layout.ranks and not placement.in_driver:
        await ranks.call("use_modules", user_modules)
        await ranks.connect(placement.first_rank_address)
    return ranks


async def measure_gpus(ranks: WorkerGroup, device: str) -> GpuMemory | None:
    """A CPU's memory is not measured, so that a run on it is reproducible."""
    if device != "cuda" or not ranks.handles:
        return None
    await ranks.call("free_memory")  # of a sweep's earlier members
    free, total = zip(*await ranks.call("gpu_memory"), strict=True)
    return GpuMemory(min(free), min(total))


class ModelStarter:
    """This loads models on the training ranks, all under the backend that `policy` names."""

    def __init__(
        self,
        config: Config,
        placement: Placement,
        ranks: WorkerGroup,
        gpu_memory: GpuMemory | None,
        model_files: ModelFiles,
        saved_micro_batches: dict[str, Any],
    ) -> None:
        """`saved_micro_batches` is a part of the run's state, and is kept up to date."""
        self._config = config
        self._device = placement.layout.device
        self.ranks = ranks
        self.gpu_memory = gpu_memory
        self._model_files = model_files

        memory = estimate(config, placement.layout, gpu_memory.free) if gpu_memory and gpu_memory.free else None
        self._estimated = from_estimate(memory.micro_batch, config.policy) if memory and memory.micro_batch else None
        now = circumstances(config, placement.layout, gpu_memory.total if gpu_memory else None)
        if ranks.handles and saved_micro_batches.get("chosen_for") != now:
            saved_micro_batches.update(chosen_for=now, models={})
        self._saved_micro_batches = saved_micro_batches

    async def start(self, role: str, model: ModelConfig, kind: ModelKind, *, trained: bool) -> PolicyClient:
        """`role` is what messages and checkpoints call the model, such as "reference"."""
        config = self._config
        is_policy = role == "policy"
        check_backend(config.backend_config(is_policy=is_policy), model, kind, is_policy=is_policy)
        backend = factory(
            config.backend_config(is_policy=role == "policy"),
            kind=kind,
            diffusion=Diffusion.of(config) if kind == "masked" else None,
            optim=config.optim if trained else None,
            seed=config.run.seed,
            device=self._device,
        )
        micro_batch_size = MicroBatchSize(role, self._saved_micro_batches["models"], trained, self._estimated)
        load = partial(download.build_with_model, backend, model)
        client = await PolicyClient.start(self.ranks, load, micro_batch_size)
        self._model_files.check_unchanged(model)
        return client

    async def start_reward_model(self, model: ModelConfig) -> PolicyClient:
        return await self.start(f"reward model {download.hub_id(model.name)}", model, "scalar", trained=False)


def check_backend(policy: PolicyConfig, model: ModelConfig, kind: ModelKind, *, is_policy: bool = False) -> None:
    """Check what a dry run leaves open, since it may be made elsewhere and contacts no hub."""
    if policy.package and not is_installed(policy.package):
        raise UserError(f"policy={policy.name} is not installed. Run `make install EXTRAS={policy.name}`.")
    settings = pretrained.load_config(model).get_text_config().to_dict()
    if is_policy and (error := policy.unused_experts_error(settings)):
        raise UserError(error)
    if errors := dict.fromkeys(policy.layout_errors(settings, kind)):
        raise UserError("\n".join(errors))
