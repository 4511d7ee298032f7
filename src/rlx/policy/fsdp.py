"""`policy=fsdp`: any transformers causal language model, with float32 weights, on one rank or sharded over many."""

import gc
from collections.abc import AsyncIterator, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rlx.config.diffusion import Diffusion
from rlx.config.policies import ModelKind, PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.errors import DeviceMemoryError, UserError
from rlx.models.base import Model, load_module
from rlx.models.causal_lm import CausalLM
from rlx.models.device import compute, free_memory, use_device
from rlx.models.head import TokenScores
from rlx.models.kinds import MODEL_CLASSES
from rlx.models.masked_lm import MaskedLM
from rlx.policy import lora, parameters
from rlx.policy.any_optimizer import AnyOptimizer
from rlx.policy.base import Loss, RankInfo, WeightSelection
from rlx.policy.buckets import in_buckets
from rlx.policy.collecting import ScoreCollector, max_over_ranks
from rlx.policy.export import export, named_weights
from rlx.policy.lora_targets import check_targets
from rlx.policy.masked import MaskedScorer
from rlx.policy.offload import HostMemory
from rlx.policy.optimizer import Optimizer
from rlx.policy.optimizer_trial import OptimizerTrial
from rlx.policy.recomputation import Recomputation
from rlx.policy.routing import Routing, freeze_routers, router_state
from rlx.policy.scoring import (
    NextTokenScorer,
    Scorer,
    apply_loss,
    default_micro_batching,
    to_record,
    with_sequence_count,
)
from rlx.policy.sharding import Sharding
from rlx.policy.splitting import describe_failure
from rlx.policy.storage import Storage
from rlx.records import Batch, Metrics, Scores, TrainingSample


class FsdpPolicy:
    """This is one rank of `policy=fsdp`. A lone rank trains the module as it is, and several shard it with FSDP2."""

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
        self._config, self._model_config, self._optim, self._seed = config, model, optim, seed
        self._kind, self._diffusion = kind, diffusion
        self._model_class = MODEL_CLASSES[kind]
        self._device = use_device(device)
        self._adapters: Any = None
        self._sharding: Sharding | None = None
        self._host = HostMemory(self._device)
        self._device_parameters: dict[parameters.Slot, Tensor] = {}  # while the module has views of host memory

    async def start(self) -> RankInfo:
        await compute(self._load_model)
        index, count = (
            (self._sharding.data_parallel_rank, self._sharding.data_parallel_size) if self._sharding else (0, 1)
        )
        return RankInfo(
            index,
            count,
            hidden_size=self.model.module.config.get_text_config().hidden_size,
            shares_prefixes=self._config.share_prefixes and self.model.takes_forests,
            micro_batching=self._micro_batching,
            can_retry=self._sharding is None,  # FSDP2 is left in the middle of its pass
            can_offload=True,
        )

    def _load_model(self) -> None:
        config = self._config
        self._weight_map = self._model_class.weight_map(self._model_config)
        torch.manual_seed(self._seed)  # for model.allow_missing_weights
        if dist.is_initialized() and (dist.get_world_size() > 1 or config.needs_process_group):
            self._sharding, self.model = self._load_sharded()
        else:
            module = load_module(self._weight_map, self._device, torch.float32)
            self._adapt(module)
            self.model = self._model_class(module, self._model_config)
        self._routing = Routing(config, self.model, self._sharding)
        self._scorer = self._make_scorer()
        module = self.model.module
        self._micro_batching = default_micro_batching(config, module.config.get_text_config(), self._device)
        self._recomputation = Recomputation(module)
        if self._adapters:
            check_targets(module, self._model_config.lora, self._run_once)
        if self._optim and isinstance(self.model, CausalLM):
            self._routing.check(self._run_once)
        if self._optim:
            self._optimizer = self._make_optimizer(module, self._optim)
            self._storage = Storage(sharded=self._sharding is not None)
            if config.activation_checkpointing and not self._recomputation.layers:
                raise UserError(
                    f"{type(module).__name__} has no layers to recompute. Set policy.activation_checkpointing=false."
                )

    def _load_sharded(self) -> tuple[Sharding, Model]:
        sharding = Sharding(self._config, self._device, self._model_class)
        return sharding, sharding.load(self._weight_map, self._adapt)

    def _make_optimizer(self, module: nn.Module, optim: OptimConfig) -> Optimizer | AnyOptimizer:
        if optim.is_plain_adamw:
            return Optimizer(module, optim)
        trial = OptimizerTrial(optim, self._device, only_matrices=self._adapters is not None)
        if self._sharding:
            trial.check_sharded()
        return AnyOptimizer(module, optim, self._device, sharded=self._sharding is not None)

    def _run_once(self, *samples: TrainingSample) -> None:
        """Run a pass for a check, over the filler if there are no samples."""
        self._run_micro_batch(Batch(list(samples)), passes=1, last=True, loss=None)
        if self._sharding:
            self._sharding.reshard()

    def _make_scorer(self) -> Scorer:
        if isinstance(self.model, MaskedLM):
            assert self._diffusion is not None
            return MaskedScorer(self.model, self._diffusion)
        assert isinstance(self.model, CausalLM)
        context = self._sharding.context if self._sharding else None
        return NextTokenScorer(self.model, self._config.share_prefixes, context, self._routing)

    def _adapt(self, module: Any) -> None:
        self._model_class.initialize_new_weights(module, self._weight_map.added)
        # A critic trains all its weights, also beside a policy with LoRA.
        if self._optim and self._model_config.lora.rank and self._kind != "scalar":
            torch.manual_seed(self._seed)  # the same adapters on every rank, and under every layout
            self._adapters = lora.add_adapters(module, self._model_config.lora)
        if self._optim and self._config.freeze_router:
            freeze_routers(module, self._model_config.lora)

    async def score(self, batch: Batch) -> Scores:
        return await self._run(batch, None)

    async def accumulate(self, batch: Batch, loss: Loss) -> Scores:
        return await self._run(batch, loss)

    async def _run(self, batch: Batch, loss: Loss | None) -> Scores:
        await self.restore()
        expanded = self._scorer.expand(batch)
        return self._scorer.collect(batch, expanded, await self._run_micro_batches(expanded, loss))

    async def _run_micro_batches(self, batch: Batch, loss: Loss | None) -> Scores:
        micro_batching = batch.micro_batching or self._micro_batching
        collector = ScoreCollector(len(batch.samples), batch.top_k)
        self._recomputation.switch(micro_batching.recompute)
        split = self._scorer.split(batch.samples, micro_batching)
        passes = [self._scorer.passes([batch.samples[index] for index in indices]) for indices in split]
        if self._sharding:
            passes = await compute(max_over_ranks, passes)
        await compute(self._routing.begin_batch, with_sequence_count(batch), loss is not None)
        begun: list[list[TrainingSample]] = []
        split += [[]] * (len(passes) - len(split))  # the other ranks need this one's shards until they have finished
        for number, indices in enumerate(split):
            micro_batch = replace(batch, samples=[batch.samples[index] for index in indices])
            begun.append(micro_batch.samples)
            last = number == len(passes) - 1
            try:  # a call for each, so that an engine can work in between
                collector.add(indices, await compute(self._run_micro_batch, micro_batch, passes[number], last, loss))
            except DeviceMemoryError as error:
                describe_failure(error, begun, self._scorer.tokens, loss)
                raise
        if self._sharding:
            await compute(self._sharding.reshard)
        return replace(collector.scores(), router_stats=await compute(self._routing.end_batch, loss is not None))

    def _run_micro_batch(self, batch: Batch, passes: int, last: bool, loss: Loss | None) -> Scores:
        samples = batch.samples

        def forward() -> tuple[TokenScores | None, int, list[Tensor]]:
            scores, tokens = self._scorer(batch) if samples else (None, 0)
            missing = range(passes - self._scorer.passes(samples))
            return scores, tokens, [self._scorer(Batch([self._scorer.filler]))[0].values for _ in missing]

        figures: dict[str, Tensor] = {}
        with torch.set_grad_enabled(loss is not None):
            scores, tokens, fillers = self._sharding.run(forward, last) if self._sharding else forward()
            if loss:
                terms = [0 * filler.sum() for filler in fillers] + self._routing.take_losses()
                if scores is not None:
                    value, figures = apply_loss(loss, scores, samples)
                    terms.append(value)
                torch.autograd.backward(terms)
        sums: Metrics = {name: float(figure) for name, figure in figures.items()}  # last, since it waits for a GPU
        return Scores([], 0) if scores is None else to_record(scores, samples, tokens, sums)

    async def step(self, lr: float) -> float:
        await self.restore()
        return await compute(self._step, lr)

    def _step(self, lr: float) -> float:
        norm = self._optimizer.step(lr)
        self._routing.step()
        return norm

    async def discard_gradients(self) -> None:
        await compute(self._optimizer.discard_gradients)
        self._routing.discard()
        await compute(gc.collect)  # a pass that was broken off may leave its activations in reference cycles
        await compute(free_memory, self._device)

    async def offload(self) -> int:
        return 0 if self._config.cpu_offload or self._host.is_offloaded else await compute(self._offload)

    def _offload(self) -> int:
        """The module is left as it is under `policy.cpu_offload`, from where it can be sent, saved and exported."""
        module = self.model.module
        if self._optim:
            frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
            freed = self._host.offload(self._optimizer.tensors(), frozen)
        else:
            freed = self._host.offload([], module.parameters())
        if self._host.is_offloaded:
            slots = parameters.slots(module)
            before = parameters.replace(
                slots, lambda _, tensor: nn.Parameter(self._host.readable(tensor), tensor.requires_grad)
            )
            self._device_parameters = dict(zip(slots, before, strict=True))
        return freed

    async def restore(self) -> None:
        if self._host.is_offloaded:
            await compute(self._restore)

    def _restore(self) -> None:
        self._host.restore()
        parameters.replace(parameters.slots(self.model.module), lambda slot, _: self._device_parameters[slot])

    async def weights(
        self, bucket_bytes: int, selection: WeightSelection, senders: Collection[int] | None = None
    ) -> AsyncIterator[dict[str, Tensor]]:
        named = named_weights(self.model, self._weight_map, self._device, selection, self._adapters is not None)
        buckets = in_buckets(named, bucket_bytes)
        while bucket := await compute(next, buckets, None):
            yield bucket

    def shareable_model(self) -> Model | None:
        return self.model if self.model.dtype == torch.float32 else None

    async def save(self, folder: Path) -> None:
        await compute(self._save, folder)

    def _save(self, folder: Path) -> None:
        state = self._optimizer.state(self._host.readable)
        state["model"] = self._router_state() | state["model"]
        self._storage.save(state, folder)

    def _router_state(self) -> dict[str, Tensor]:
        return router_state(self.model.module, self._adapters is not None)

    async def saved(self) -> None:
        await self._storage.saved()

    async def load(self, folder: Path) -> None:
        await self.restore()
        await compute(self._optimizer.load, self._storage, folder)
        await compute(self._storage.load_present, self._router_state(), folder)

    async def export(self, folder: Path) -> None:
        await compute(export, self.model.module, self._adapters, self._weight_map, self._device, folder)

    async def close(self) -> None:
        held = ("model", "_scorer", "_optimizer", "_adapters", "_recomputation", "_host", "_device_parameters")
        for name in (*held, "_weight_map", "_routing"):  # a sweep's next member needs the memory
            vars(self).pop(name, None)
