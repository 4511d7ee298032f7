"""`policy=fsdp`: any transformers causal language model, with float32 weights, on one rank or sharded over many."""

from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rlx.config.policies import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.errors import UserError
from rlx.models.base import Model, decoder_layers
from rlx.models.causal_lm import CausalLM
from rlx.models.device import compute, use_device
from rlx.policy import lora
from rlx.policy.base import Extent, Loss, Part
from rlx.policy.export import export, in_buckets, named_weights
from rlx.policy.optimizer import Optimizer
from rlx.policy.scoring import NextTokenScorer, Scorer
from rlx.policy.sharding import Sharding
from rlx.policy.storage import Storage
from rlx.policy.tally import Tally, most
from rlx.records import Batch, Metrics, Scores


class FsdpPolicy:
    kind: type[Model] = CausalLM
    sharding = Sharding  # what loads the model and spreads it over the ranks

    def __init__(
        self, config: PolicyConfig, *, model: ModelConfig, optim: OptimConfig | None, seed: int, device: str
    ) -> None:
        self._config, self._model_config, self._optim, self._seed = config, model, optim, seed
        self._device = use_device(device)
        self._adapters: Any = None
        self._sharding: Sharding | None = None

    async def start(self) -> Part:
        await compute(self._load_model)
        index, count = (self._sharding.part, self._sharding.parts) if self._sharding else (0, 1)
        hidden_size = self.model.module.config.get_text_config().hidden_size
        return Part(index, count, hidden_size, self._config.share_prefixes and self.model.takes_forests)

    def _load_model(self) -> None:
        config = self._config
        torch.manual_seed(self._seed)  # for any weights that the checkpoint lacks
        if dist.is_initialized() and (dist.get_world_size() > 1 or config.needs_group):
            self._sharding = self.sharding(config, self._device, self.kind)
            self.model = self._sharding.load(self._model_config, self._adapt)
        else:
            self._adapt(module := self.kind.load(self._model_config, self._device, torch.float32))
            self.model = self.kind(module, self._model_config)
        self._scorer = self._make_scorer()
        if self._optim:
            self._optimizer = Optimizer(self.model.module, self._optim)
            self._storage = Storage(sharded=self._sharding is not None)
            if config.activation_checkpointing:
                _recompute_layers(self.model.module)

    def _make_scorer(self) -> Scorer:
        assert isinstance(self.model, CausalLM)
        config, context = self._config, self._sharding.context if self._sharding else None
        return NextTokenScorer(self.model, config.micro_batch_tokens, config.share_prefixes, context)

    def _adapt(self, module: Any) -> None:
        if self._optim and self._model_config.lora.rank:
            torch.manual_seed(self._seed)  # the same adapters on every rank, and under every layout
            self._adapters = lora.add_adapters(module, self._model_config.lora)

    async def score(self, batch: Batch) -> Scores:
        return await self._run(batch, None)

    async def accumulate(self, batch: Batch, loss: Loss) -> Scores:
        return await self._run(batch, loss)

    async def _run(self, batch: Batch, loss: Loss | None) -> Scores:
        tally = Tally(len(batch.samples))
        split = self._scorer.split(batch.samples)
        passes = [self._scorer.passes([batch.samples[index] for index in indices]) for indices in split]
        if self._sharding:
            passes = await compute(most, passes)
        for number, indices in enumerate(split + [[]] * (len(passes) - len(split))):
            own, last = replace(batch, samples=[batch.samples[index] for index in indices]), number == len(passes) - 1
            # A call for each, so that an engine can work in between.
            part = await compute(self._run_micro_batch, own, passes[number], last, loss)
            tally.add(indices, part)
        if self._sharding:
            await compute(self._sharding.rest)
        return tally.scores()

    def _run_micro_batch(self, batch: Batch, passes: int, last: bool, loss: Loss | None) -> Scores:
        samples = batch.samples

        def forward() -> tuple[list[Tensor], int, list[Tensor]]:
            scores, tokens = self._scorer(batch) if samples else ([], 0)
            missing = range(passes - self._scorer.passes(samples))
            return scores, tokens, [self._scorer(Batch([self._scorer.filler]))[0][0] for _ in missing]

        sums: Metrics = {}
        with torch.set_grad_enabled(loss is not None):
            scores, tokens, fillers = self._sharding.run(forward, last) if self._sharding else forward()
            if loss:
                terms = [0 * filler.sum() for filler in fillers]
                if samples:
                    value, figures = loss(scores, samples)
                    terms.append(value)
                    sums = {name: float(figure) for name, figure in figures.items()}
                torch.autograd.backward(terms)
        return Scores([row.detach().cpu().numpy() for row in scores], tokens, sums)

    async def step(self, lr: float) -> float:
        return await compute(self._optimizer.step, lr)

    async def weights(
        self, bucket_bytes: int, extent: Extent, every_rank: bool = True
    ) -> AsyncIterator[dict[str, Tensor]]:
        buckets = in_buckets(named_weights(self.model, self._device, extent), bucket_bytes)
        while bucket := await compute(next, buckets, None):
            yield bucket

    def shareable_model(self) -> Model | None:
        return self.model if self.model.dtype == torch.float32 else None

    async def save(self, folder: Path) -> None:
        await compute(lambda: self._storage.save(self._optimizer.state(), folder))

    async def saved(self) -> None:
        await self._storage.saved()

    async def load(self, folder: Path) -> None:
        await compute(lambda: self._storage.load(self._optimizer.state(), folder))

    async def export(self, folder: Path) -> None:
        await compute(export, self.model.module, self._adapters, self._device, folder)

    async def close(self) -> None:
        for name in ("model", "_scorer", "_optimizer", "_adapters"):  # a sweep's next member needs the memory
            vars(self).pop(name, None)


def _recompute_layers(module: Any) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    if not (layers := decoder_layers(module)):
        raise UserError(
            f"{type(module).__name__} has no layers to recompute. Set policy.activation_checkpointing=false."
        )

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        return checkpoint(partial(plain, **kwargs), *args, use_reentrant=False)

    for layer in layers:
        layer.forward = partial(forward, layer.forward)
