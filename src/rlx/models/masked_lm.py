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
from rlx.models.base import Model, Split, probe_tokens
from rlx.models.canvas import Painter, View


class MaskedLM(Model):
    def __init__(self, module: Any, config: ModelConfig, split: Split | None = None) -> None:
        super().__init__(module, config, split)
        self.mask_id = _mask_id(config, module.config)
        self._max_seq_len = pretrained.context_length(config, module.config)
        if config.block_causal:
            self._check_blocks()

    @classmethod
    def blueprint(cls, config: ModelConfig) -> tuple[Any, Any]:
        own = pretrained.load_config(config)
        remote = getattr(own, "auto_map", {})
        if "AutoModelForMaskedLM" in remote or type(own) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
            return transformers.AutoModelForMaskedLM, own
        if "AutoModel" in remote:  # as LLaDA
            return transformers.AutoModel, own
        raise UserError(f"{config.name} is a {own.model_type}, which predicts no masked tokens. Choose algorithm=grpo.")

    @classmethod
    def probe(cls, module: Any, device: torch.device) -> Tensor:
        """Nothing, since rlx runs the model's own forward pass."""
        return torch.empty(0)

    def painter(self, diffusion: Diffusion) -> Painter:
        return Painter(diffusion, self.mask_id, self._max_seq_len)

    def logits(self, views: Sequence[View], places: Sequence[NDArray[np.intp]]) -> Tensor:
        """Float32 [all the places, words], for views of one length: not every model heeds padding."""
        length = len(views[0].token_ids)
        rows = self.tensor(np.concatenate([n * length + views[n].shift + own for n, own in enumerate(places)]))
        narrowed = []

        def narrow(_: Any, inputs: tuple[Tensor]) -> Tensor:
            narrowed.append(True)
            return inputs[0].flatten(0, 1)[None, rows]

        with self.precision(), ExitStack() as hooks:
            if isinstance(head := self.module.get_output_embeddings(), torch.nn.Linear):
                hooks.enter_context(head.register_forward_pre_hook(narrow))
            logits = self.module.forward(**self._inputs(views)).logits.flatten(0, 1)
        logits = (logits if narrowed else logits[rows]).float()
        return logits.index_fill(1, self.tensor([self.mask_id]), -torch.inf)  # a mask is never an answer

    def _inputs(self, views: Sequence[View]) -> dict[str, Tensor]:
        inputs = {"input_ids": self.tensor(np.stack([view.token_ids for view in views]))}
        if views[0].levels is None:
            return inputs
        levels, positions = (
            self.tensor(np.stack([getattr(view, name) for view in views])) for name in ("levels", "positions")
        )
        queries, keys = levels[:, None, :, None], levels[:, None, None, :]
        visible = (keys == queries) | ((keys < queries) & (keys % 2 == 0))
        padding = getattr(getattr(self.module.base_model, "embeddings", None), "padding_idx", -1)  # as in RoBERTa
        bias = (~visible).to(self.dtype) * torch.finfo(self.dtype).min
        return inputs | {"attention_mask": bias, "position_ids": positions + padding + 1}

    @torch.no_grad()
    def _check_blocks(self) -> None:
        """The trainer's layout must give the sampler's results, which takes a model that obeys masks and positions."""
        painter, (prompt, answer, _) = (
            self.painter(Diffusion("exact", 8, 4, 1, block_causal=True)),
            probe_tokens(self.module),
        )
        [reading] = painter.readings(prompt := prompt[:4], answer[:8], np.ones(8, bool))
        canvas = np.concatenate([answer[:4], painter.blank(prompt)[4:]])
        try:
            found = self.logits([reading.view], [last := np.arange(4, 8)]).softmax(1)
            expected = self.logits([painter.sampling_view(prompt, canvas, range(4, 8))], [last]).softmax(1)
            agree = (found - expected).norm() < expected.norm() * (1e-4 if self.dtype == torch.float32 else 1e-1)
            cause = None if agree else "its results depend on tokens that the mask hides"
        except (TypeError, ValueError, RuntimeError) as error:
            cause = first_line(error)
        if cause:
            raise UserError(
                f"model.block_causal needs a model that takes position_ids and a 4D attention mask, and "
                f"{type(self.module).__name__} does not: {cause}. Set it to false."
            )


def _mask_id(config: ModelConfig, own: Any) -> int:
    tokenizer = pretrained.load_tokenizer(config)
    if text := config.mask_token:
        found = int(text) if text.isdigit() else tokenizer.get_vocab().get(text)
    else:
        found = getattr(own, "mask_token_id", None) if tokenizer.mask_token_id is None else tokenizer.mask_token_id
    if found is None or found >= own.get_text_config().vocab_size:
        raise UserError(f"{config.name} has no mask token {text or 'that rlx can find'}. Name it in model.mask_token.")
    return found
