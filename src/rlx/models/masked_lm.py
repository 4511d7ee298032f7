"""A model that predicts masked tokens, each at its own position."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from rlx.config.diffusion import Diffusion
from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import pretrained
from rlx.models.base import Model, ShardingInfo, probe_tokens
from rlx.models.canvas import ForwardInput, MaskBuilder


class MaskedLM(Model):
    """A `MaskedLM` is a masked diffusion model, which rlx runs through transformers' forward pass."""

    def __init__(self, module: Any, config: ModelConfig, sharding: ShardingInfo | None = None) -> None:
        super().__init__(module, config, sharding)
        self.mask_id = _mask_id(config, module.config)
        self._max_seq_len = pretrained.context_length(config, module.config)
        if config.block_causal:
            self._check_blocks()

    @classmethod
    def auto_class_and_config(cls, config: ModelConfig) -> tuple[Any, Any]:
        hf_config = pretrained.load_config(config)
        remote = getattr(hf_config, "auto_map", {})
        if "AutoModelForMaskedLM" in remote or type(hf_config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return transformers.AutoModelForMaskedLM, hf_config
        if "AutoModel" in remote:  # as LLaDA
            return transformers.AutoModel, hf_config
        raise UserError(
            f"{config.name} is a {hf_config.model_type}, which predicts no masked tokens. Choose algorithm=grpo."
        )

    @classmethod
    def probe(cls, module: Any, device: torch.device) -> Tensor:
        """Returns no outputs, since there is no second way of running the model to compare."""
        return torch.empty(0)

    def mask_builder(self, diffusion: Diffusion) -> MaskBuilder:
        return MaskBuilder(diffusion, self.mask_id, self._max_seq_len)

    def logits(self, batch: Sequence[ForwardInput], positions: Sequence[NDArray[np.intp]]) -> Tensor:
        """Returns float32 [positions, vocabulary]. The inputs have one length: not every model heeds padding."""
        length = len(batch[0].token_ids)
        starts = [number * length + inputs.shift for number, inputs in enumerate(batch)]
        rows = self.tensor(np.concatenate([start + wanted for start, wanted in zip(starts, positions, strict=True)]))
        narrowed = []

        def narrow(_: Any, inputs: tuple[Tensor]) -> Tensor:
            narrowed.append(True)
            return inputs[0].flatten(0, 1)[None, rows]

        with self.precision(), ExitStack() as hooks:
            if isinstance(head := self.module.get_output_embeddings(), torch.nn.Linear):
                hooks.enter_context(head.register_forward_pre_hook(narrow))
            logits = self.module.forward(**self._arguments(batch)).logits.flatten(0, 1)
        logits = (logits if narrowed else logits[rows]).float()
        return logits.index_fill(1, self.tensor([self.mask_id]), -torch.inf)  # a mask is never an answer

    def _arguments(self, batch: Sequence[ForwardInput]) -> dict[str, Tensor]:
        arguments = {"input_ids": self.tensor(np.stack([inputs.token_ids for inputs in batch]))}
        if batch[0].levels is None:
            return arguments
        levels, position_ids = (
            self.tensor(np.stack([getattr(inputs, name) for inputs in batch])) for name in ("levels", "position_ids")
        )
        queries, keys = levels[:, None, :, None], levels[:, None, None, :]
        visible = (keys == queries) | ((keys < queries) & (keys % 2 == 0))
        padding = getattr(getattr(self.module.base_model, "embeddings", None), "padding_idx", -1)  # as in RoBERTa
        bias = (~visible).to(self.dtype) * torch.finfo(self.dtype).min
        return arguments | {"attention_mask": bias, "position_ids": position_ids + padding + 1}

    @torch.no_grad()
    def _check_blocks(self) -> None:
        """The trainer's layout must give the sampler's results, which takes a model that obeys masks and positions."""
        builder = self.mask_builder(Diffusion("exact", 8, 4, 1, block_causal=True))
        tokens = probe_tokens(self.module)
        prompt, answer = tokens[0, :4], tokens[1, :8]
        [scoring_pass] = builder.scoring_passes(prompt, answer, np.ones(8, bool))
        canvas = np.concatenate([answer[:4], builder.blank(prompt)[4:]])
        last_block = np.arange(4, 8)
        try:
            found = self.logits([scoring_pass.inputs], [last_block]).softmax(1)
            expected = self.logits([builder.sampling_input(prompt, canvas, range(4, 8))], [last_block]).softmax(1)
            agree = (found - expected).norm() < expected.norm() * (1e-4 if self.dtype == torch.float32 else 1e-1)
            cause = None if agree else "its results depend on tokens that the mask hides"
        except (TypeError, ValueError, RuntimeError) as error:
            cause = first_line(error)
        if cause:
            raise UserError(
                f"model.block_causal needs a model that takes position_ids and a 4D attention mask, and "
                f"{type(self.module).__name__} does not: {cause}. Set it to false."
            )


def _mask_id(config: ModelConfig, hf_config: Any) -> int:
    tokenizer = pretrained.load_tokenizer(config)
    if text := config.mask_token:
        found = int(text) if text.isdigit() else tokenizer.get_vocab().get(text)
    else:
        found = (
            getattr(hf_config, "mask_token_id", None) if tokenizer.mask_token_id is None else tokenizer.mask_token_id
        )
    if found is None or found >= hf_config.get_text_config().vocab_size:
        raise UserError(f"{config.name} has no mask token {text or 'that rlx can find'}. Name it in model.mask_token.")
    return found
