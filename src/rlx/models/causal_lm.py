"""A transformers causal language model, run through rlx's attention wherever that gives the model's own results."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.models.attention import Attend
from rlx.models.base import Model, ShardingInfo, gathered
from rlx.models.examination import Examination
from rlx.models.forest import Forest
from rlx.models.head import Head, ScoreRequest, TokenScores
from rlx.models.precision import keep_activations_in
from rlx.models.recurrent.forest import AlongPaths, ForkedRecurrence
from rlx.models.recurrent.mixers import mixing_by
from rlx.models.recurrent.operations import Recurrence
from rlx.models.tree_attention import TreeAttention, forest_inputs
from rlx.models.untiled_head import UntiledHead
from rlx.records import required

log = logging.getLogger(__name__)


class CausalLM(Model):
    """A `CausalLM` is a model that predicts each token from those before it.

    As it loads, its own forward pass answers whether rlx's head fits, and whether and how it runs over a forest.
    """

    head: Head | UntiledHead | None  # None if the model's body and head cannot be run apart

    def __init__(self, module: Any, config: ModelConfig, sharding: ShardingInfo | None = None) -> None:
        super().__init__(module, config, sharding)
        self.token_shards = self.sharding.token_shards
        # A head with an adapter is no linear layer, though it passes for one while the adapter is new.
        is_linear = isinstance(module.get_output_embeddings() or getattr(module, "score", None), torch.nn.Linear)
        self.head = Head.of(module, self.sharding.vocabulary) if is_linear else None
        self._keeps_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        self._native_attention = module.config._attn_implementation
        self.no_forest_reason = Examination(self).run(pretrained.context_length(config, module.config))
        self.takes_forests = self.no_forest_reason is None
        name = type(module).__name__
        if self.no_forest_reason:
            log.warning(
                "%s takes the plain path, one sequence at a time and without prefix sharing, which is slower: %s.",
                name,
                self.no_forest_reason,
            )
        elif self.dtype != torch.float32:
            keep_activations_in(self.dtype, module)
        if self.mixing == "along paths":
            log.warning(
                "rlx cannot fork the state of %s's recurrent layers. They share no prefixes, though its other layers "
                "do, and generation=torch decodes one answer at a time.",
                name,
            )
        if not isinstance(self.head, Head):
            log.warning("The head of %s is more than a linear layer, so whole logits are held in memory.", name)

    @property
    def decodes_in_batches(self) -> bool:
        return self.takes_forests and self.mixing != "along paths"

    @classmethod
    def auto_class_and_config(cls, config: ModelConfig) -> tuple[Any, Any]:
        hf_config = pretrained.load_config(config)
        if pretrained.has_architecture(hf_config, "ForSequenceClassification"):
            raise UserError(f"{config.name} is a reward model, and generates no text. Name it in rewards.NAME.model.")
        if pretrained.has_architecture(hf_config, "ForMaskedLM"):
            raise UserError(
                f"{config.name} predicts masked tokens. Choose algorithm=just_grpo or diffu_grpo, or under sft or "
                "eval set model.masked=true."
            )
        return transformers.AutoModelForCausalLM, hf_config

    def hidden(
        self, token_ids: Tensor, positions: Tensor, attend: Attend, recurrence: Recurrence | AlongPaths | None = None
    ) -> Tensor:
        """Run [tokens] to the head's input, [tokens, hidden]. Only the last two arguments relate the tokens."""
        assert recurrence or not self.mixing
        with self.precision(), mixing_by(recurrence):
            output = self.module.base_model(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend
            )
        return gathered(output[0])[0].to(self.dtype)

    def inputs_of(self, forest: Forest) -> tuple[Tensor, Tensor, TreeAttention]:
        """Return the first three arguments of `hidden` for a forest."""
        return forest_inputs(forest.padded(self.token_shards), self.device)

    def recurrence_of(self, forest: Forest) -> ForkedRecurrence | AlongPaths | None:
        """Return the last argument of `hidden` for a forest."""
        if self.mixing is None:
            return None
        parents = forest.padded(self.token_shards).parents()
        return (ForkedRecurrence if self.mixing == "forked" else AlongPaths)(parents, self.device)

    @contextmanager
    def native_attention(self) -> Iterator[None]:
        """In this context, the module takes transformers' masks and caches, also if it otherwise runs over forests."""
        usual = self.module.config._attn_implementation
        if usual != self._native_attention:
            self.module.set_attn_implementation(self._native_attention)
        try:
            yield
        finally:
            if usual != self._native_attention:
                self.module.set_attn_implementation(usual)

    def forward_sequence(self, token_ids: Tensor, rows: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
        """Runs transformers' forward pass over one sequence. Returns float32 logits at `rows`, and all its output."""
        kept = {"logits_to_keep": rows} if self._keeps_logits else {}
        with self.precision():
            output = self.module.forward(input_ids=token_ids[None], **{"use_cache": False, **kept, **kwargs})
        return (output.logits[0] if kept else output.logits[0, rows]).float(), output

    def score(self, hidden: Tensor, request: ScoreRequest) -> TokenScores:
        """Applies the head to these rows of the result of `hidden`."""
        return required(self.head).score(hidden, request)

    def score_sequence(self, token_ids: Tensor, rows: Tensor, request: ScoreRequest) -> TokenScores:
        """Scores `rows` of one sequence, for a model that cannot run over a forest."""
        if self.head is None:
            return request.of_logits(self.forward_sequence(token_ids, rows)[0])
        with self.precision():
            hidden = self.module.base_model(input_ids=token_ids[None], use_cache=False)[0]
        return self.score(hidden[0, rows].to(self.dtype), request)

    def probed_outputs(self, hidden: Tensor) -> Tensor:
        """Computes what `probe` gives, from the result of `hidden`."""
        return required(self.head).logits(hidden)
