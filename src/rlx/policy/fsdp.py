"""`policy=fsdp`: any transformers causal language model, on one CPU or GPU, with float32 weights."""

import errno
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from rlx.config.backends import PolicyConfig
from rlx.config.sections import ModelConfig, OptimConfig
from rlx.errors import UserError, first_line
from rlx.models.causal_lm import CausalLM, load_module
from rlx.models.device import compute, use_device
from rlx.policy import lora
from rlx.policy.base import Loss
from rlx.policy.optimizer import Optimizer
from rlx.policy.scoring import NextTokenScorer, Scorer
from rlx.records import Batch, Floats, Metrics, Sample, Scores

_BUCKET_BYTES = 256 * 2**20


class FsdpPolicy:
    def __init__(
        self, config: PolicyConfig, *, model: ModelConfig, optim: OptimConfig | None, seed: int, device: str
    ) -> None:
        self._config, self._model_config, self._optim, self._seed = config, model, optim, seed
        self._device = use_device(device)
        self._adapters: Any = None

    async def start(self) -> None:
        await compute(self._load_model)

    def _load_model(self) -> None:
        torch.manual_seed(self._seed)  # for adapters, and for any weights that the checkpoint lacks
        module = load_module(self._model_config, self._device, torch.float32)
        if self._optim and self._model_config.lora.rank:
            self._adapters = lora.add_adapters(module, self._model_config.lora)
        self.model = CausalLM(module, self._model_config)
        self._scorer: Scorer = NextTokenScorer(self.model, self._config.micro_batch_tokens, self._config.share_prefixes)
        if self._optim:
            self._optimizer = Optimizer(module, self._optim)
            if self._config.activation_checkpointing:
                _recompute_layers(module)

    async def score(self, batch: Batch) -> Scores:
        return await self._run(batch, None)

    async def accumulate(self, batch: Batch, loss: Loss) -> Scores:
        return await self._run(batch, loss)

    async def _run(self, batch: Batch, loss: Loss | None) -> Scores:
        values: list[Floats] = [np.empty(0, np.float32)] * len(batch.samples)
        tokens, sums = 0, Counter[str]()
        for indices in self._scorer.split(batch.samples):  # a call for each, so that an engine can work in between
            part = await compute(self._run_micro_batch, [batch.samples[i] for i in indices], batch.temperature, loss)
            for index, scores in zip(indices, part.values, strict=True):
                values[index] = scores
            tokens += part.tokens_computed
            sums.update(part.sums)
        return Scores(values, tokens, dict(sums))

    def _run_micro_batch(self, samples: Sequence[Sample], temperature: float, loss: Loss | None) -> Scores:
        sums: Metrics = {}
        with torch.set_grad_enabled(loss is not None):
            scores, tokens = self._scorer(samples, temperature)
            if loss:
                value, figures = loss(scores, samples)
                value.backward()
                sums = {name: float(figure) for name, figure in figures.items()}
        return Scores([row.detach().cpu().numpy() for row in scores], tokens, sums)

    async def step(self, lr: float) -> float:
        return await compute(self._optimizer.step, lr)

    async def weights(self) -> AsyncIterator[dict[str, Tensor]]:
        named = lora.merged_weights(self.model.module) if self._adapters else iter(self._optimizer.parameters.items())
        while bucket := await compute(self._fill_bucket, named):
            yield bucket

    def _fill_bucket(self, named: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
        bucket, size = {}, 0
        while size < _BUCKET_BYTES and (item := next(named, None)):
            bucket[item[0]] = item[1].detach()
            size += item[1].nbytes
        return bucket

    def shareable_model(self) -> CausalLM | None:
        return self.model if self.model.dtype == torch.float32 else None

    async def save(self, folder: Path) -> None:
        await compute(self._optimizer.save, folder)

    async def load(self, folder: Path) -> None:
        await compute(self._optimizer.load, folder)

    async def export(self, folder: Path) -> None:
        await compute(self._export, folder)

    def _export(self, folder: Path) -> None:
        module = self.model.module
        # Saving checks a generation config more strictly than loading did, and many published ones would fail.
        generation, module.generation_config = module.generation_config, GenerationConfig()
        try:
            module.save_pretrained(folder, state_dict=lora.merged_state(module) if self._adapters else None)
            generation.to_json_file(folder / "generation_config.json")
            if self._adapters:  # in a subfolder, or from_pretrained would load them instead of the merged weights
                self._adapters.save_pretrained(folder / "adapter", save_embedding_layers=False)
        except SafetensorError as error:
            raise OSError(errno.ENOSPC, first_line(error)) from None
        finally:
            module.generation_config = generation

    async def close(self) -> None:
        for name in ("model", "_scorer", "_optimizer", "_adapters"):  # a sweep's next member needs the memory
            vars(self).pop(name, None)


def _recompute_layers(module: Any) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    if not layers:
        raise UserError(
            f"{type(module).__name__} has no layers to recompute. Set policy.activation_checkpointing=false."
        )

    def forward(plain: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return plain(*args, **kwargs)
        return checkpoint(partial(plain, **kwargs), *args, use_reentrant=False)

    for layer in layers:
        layer.forward = partial(forward, layer.forward)
