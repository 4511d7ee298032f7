"""One rank of `policy=megatron`. Megatron is imported only once the process has been prepared for it."""

import gc
import warnings
from collections.abc import AsyncIterator, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rlx.config import megatron
from rlx.config.diffusion import Diffusion
from rlx.config.policies import ModelKind, PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.errors import DeviceMemoryError, UserError
from rlx.models import pretrained
from rlx.models.device import compute, free_memory, prepare_library, use_device
from rlx.policy.base import Loss, RankInfo, WeightSelection
from rlx.policy.buckets import in_buckets
from rlx.policy.collecting import ScoreCollector, max_over_ranks
from rlx.policy.offload import HostMemory
from rlx.policy.scoring import (
    FILLER,
    MicroBatchSplitter,
    apply_loss,
    default_micro_batching,
    to_record,
    with_sequence_count,
)
from rlx.policy.splitting import describe_failure
from rlx.process import progress
from rlx.records import Batch, Scores, TrainingSample

_RECOMPUTE_LAYERS = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


class MegatronPolicy:
    """This is one rank of `policy=megatron`."""

    def __init__(
        self,
        config: PolicyConfig,
        *,
        model: ModelConfig,
        kind: ModelKind = "causal",
        diffusion: Diffusion | None = None,
        optim: OptimConfig | None,
        seed: int,
        device: str,
    ) -> None:
        if kind == "masked":
            raise UserError(f"policy=megatron has only causal attention, and {model.name} is masked. Use policy=fsdp.")
        self._kind = kind
        self._config, self._model_config, self._optim, self._seed = config, model, optim, seed
        self._device = use_device(device)
        self._host = HostMemory(self._device)

    async def start(self) -> RankInfo:
        return await compute(self._start)

    def _start(self) -> RankInfo:
        warnings.filterwarnings("ignore", module=r"megatron\.")  # of each optional package that is absent
        prepare_library("megatron", self._device)
        from megatron.core import parallel_state

        config = self._config
        whole = pretrained.load_config(self._model_config)
        hf_config = whole.get_text_config()
        described = whole.to_dict() | hf_config.to_dict()
        if errors := list(config.layout_errors(described, self._kind)):
            raise UserError("\n".join(f"{self._model_config.name}: {error}" for error in errors))
        _initialize_parallelism(config, self._seed)
        mapped = megatron.family_of(described) in megatron.FAMILIES
        self._load(mapped)
        share, settings = self._model.shares_prefixes, self._model.config
        self._splitter = MicroBatchSplitter(share)
        self._micro_batching = default_micro_batching(config, hf_config, self._device)
        self._configured_recomputation = {name: getattr(settings, name) for name in _RECOMPUTE_LAYERS}
        return RankInfo(
            parallel_state.get_data_parallel_rank(),
            parallel_state.get_data_parallel_world_size(),
            hidden_size=hf_config.hidden_size,
            shares_prefixes=share,
            micro_batching=self._micro_batching,
            can_retry=dist.get_world_size() == 1,
            # Megatron-Bridge reads the weights on the device to send and save them, and fp8 ones are no plain tensors.
            can_offload=mapped and not settings.fp8_param,
        )

    def _load(self, mapped: bool) -> None:
        from rlx.policy.megatron.optimizer import DistributedAdamW

        if mapped:
            from rlx.policy.megatron.model import MappedModel
            from rlx.policy.megatron.weights import MappedWeights

            self._model: Any = MappedModel(self._config, self._model_config, self._kind, self._device)
            weights_class: Any = MappedWeights
        else:
            from rlx.policy.megatron.bridge import BridgedModel, BridgedWeights

            self._model = BridgedModel(self._config, self._model_config, self._device)
            weights_class = BridgedWeights
        self._routing = self._model.routing
        for name, parameter in self._model.module.named_parameters():
            if self._config.freeze_router and ".mlp.router." in name:
                parameter.requires_grad_(False)
        if self._optim:
            self._optimizer = DistributedAdamW(
                self._model.module, self._model.config, self._optim, self._host, routers_apart=mapped
            )
            self._weights = weights_class(self._model, self._optimizer)

    async def score(self, batch: Batch) -> Scores:
        return await self._run(batch, None)

    async def accumulate(self, batch: Batch, loss: Loss) -> Scores:
        return await self._run(batch, loss)

    async def _run(self, batch: Batch, loss: Loss | None) -> Scores:
        await self.restore()
        begun: list[list[TrainingSample]] = []
        try:
            return await compute(self._run_pipeline, batch, loss, begun)
        except DeviceMemoryError as error:
            describe_failure(error, begun, self._splitter.tokens, loss, in_flight=self._config.pipeline_parallel)
            raise

    def _switch_recomputation(self, on: bool) -> None:
        """Megatron looks these settings up in each pass. A user's own way to recompute whole layers is kept."""
        settings = self._configured_recomputation
        if on and settings["recompute_granularity"] != "full":
            settings = _RECOMPUTE_LAYERS
        for name, value in settings.items():
            setattr(self._model.config, name, value)

    def _run_pipeline(self, batch: Batch, loss: Loss | None, begun: list[list[TrainingSample]]) -> Scores:
        """Each micro-batch is added to `begun` as it enters the model."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        micro_batching = batch.micro_batching or self._micro_batching
        collector = ScoreCollector(len(batch.samples), batch.top_k)
        self._switch_recomputation(micro_batching.recompute and loss is not None)
        split = self._splitter.split(batch.samples, micro_batching)
        [count] = max_over_ranks([len(split)])
        split += [[]] * (count - len(split))  # experts on other ranks wait for this one's tokens

        def forward(micro_batches: Iterator[list[int]], _: Any) -> tuple[Tensor, Any]:
            indices = next(micro_batches)
            samples = [batch.samples[index] for index in indices]
            begun.append(samples)
            output, score, tokens = self._model.forward(replace(batch, samples=samples or [FILLER]))
            progress.tick()

            def finish(output: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
                scores = score(output)
                if loss and samples:
                    value, figures = apply_loss(loss, scores, samples)
                else:
                    value, figures = 0 * scores.values.sum(), {}
                if samples:
                    sums = {name: float(figure) for name, figure in figures.items()}
                    collector.add(indices, to_record(scores, samples, tokens, sums))
                return value, torch.tensor(0, dtype=torch.int), {}

            return output, finish

        if self._routing:
            self._routing.begin_batch(with_sequence_count(batch), trains=loss is not None)
        if split:
            with torch.set_grad_enabled(loss is not None):
                get_forward_backward_func()(
                    forward_step_func=forward,
                    data_iterator=iter(split),
                    model=[self._optimizer.module if loss else self._model.module],
                    num_microbatches=len(split),
                    seq_length=1,  # the stages tell each other their shapes
                    micro_batch_size=1,
                    forward_only=loss is None,
                )
        return replace(collector.scores(), router_stats=self._routing and self._routing.end_batch(loss is not None))

    async def step(self, lr: float) -> float:
        await self.restore()
        norm = await compute(self._optimizer.step, lr)
        if self._routing:
            await compute(self._routing.step)
        return norm

    async def discard_gradients(self) -> None:
        await compute(self._optimizer.discard_gradients)
        if self._routing:
            self._routing.discard()
        await compute(gc.collect)  # a pass that was broken off may leave its activations in reference cycles
        await compute(free_memory, self._device)

    async def offload(self) -> int:
        if self._optim:
            return await compute(self._optimizer.offload)
        return await compute(self._host.offload, [], self._model.module.parameters())

    async def restore(self) -> None:
        await compute(self._host.restore)

    async def weights(
        self, bucket_bytes: int, selection: WeightSelection, senders: Collection[int] | None = None
    ) -> AsyncIterator[dict[str, Tensor]]:
        buckets = in_buckets(self._weights.stream(selection, senders), bucket_bytes)
        while bucket := await compute(next, buckets, None):
            yield bucket

    def shareable_model(self) -> None:
        return None

    async def save(self, folder: Path) -> None:
        await compute(self._weights.save, folder)

    async def saved(self) -> None:
        await self._weights.storage.saved()

    async def load(self, folder: Path) -> None:
        await self.restore()
        await compute(self._weights.load, folder)

    async def export(self, folder: Path) -> None:
        await compute(self._weights.export, folder)

    async def close(self) -> None:
        """It ends with its process."""


def _initialize_parallelism(config: PolicyConfig, seed: int) -> None:
    """Megatron has one layout in a process, which a policy and its reference share."""
    from megatron.core import parallel_state as state
    from megatron.core import tensor_parallel

    wanted = {
        "tensor_model_parallel": config.tensor_parallel,
        "pipeline_model_parallel": config.pipeline_parallel,
        "context_parallel": config.context_parallel,
        "expert_model_parallel": config.expert_parallel,
    }
    if state.is_initialized() and all(
        getattr(state, f"get_{name}_world_size")() == size for name, size in wanted.items()
    ):
        return
    state.destroy_model_parallel()
    minutes = 24 * 60  # the driver's own limit on a stall comes first
    state.initialize_model_parallel(
        **{f"{name}_size": size for name, size in wanted.items()}, distributed_timeout_minutes=minutes
    )
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
