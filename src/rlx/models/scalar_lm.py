"""A language model that gives a number at each position: a critic, or a reward model."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from rlx.config.policies import no_classifier_error
from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.models.causal_lm import CausalLM
from rlx.models.head import ScoreRequest, TokenScores

SAVED_AS = "ForSequenceClassification"


class ScalarLM(CausalLM):
    """A `ScalarLM` is transformers' sequence classifier with one label, so that other tools load what rlx exports."""

    @classmethod
    def auto_class_and_config(cls, config: ModelConfig) -> tuple[Any, Any]:
        hf_config = pretrained.load_config(config)
        if pretrained.has_architecture(hf_config, SAVED_AS) and hf_config.num_labels != 1:
            raise UserError(
                f"{config.name} has {hf_config.num_labels} labels, and a reward is one number. Choose another."
            )
        has_own_code = config.trust_remote_code and getattr(hf_config, "auto_map", None)
        if type(hf_config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and not has_own_code:
            raise UserError(f"{config.name}: {no_classifier_error(hf_config.model_type)}")
        hf_config.num_labels = 1
        return transformers.AutoModelForSequenceClassification, hf_config

    @classmethod
    def new_weights(cls, config: ModelConfig, blank: Any) -> list[str]:
        """A language model gets a head. A checkpoint that was saved with one must have it."""
        if not isinstance(getattr(blank, "score", None), torch.nn.Linear):
            raise UserError(
                f"{config.name} is a {type(blank).__name__}, and rlx runs decoders with a linear `score` head. "
                "Choose one, or call this model from a reward function."
            )
        if pretrained.has_architecture(pretrained.load_config(config), SAVED_AS):
            return []
        return [name for name, _ in blank.score.named_parameters("score")]

    @classmethod
    def initialize_new_weights(cls, module: Any, names: Sequence[str]) -> None:
        """A new head starts at zero: the same under every layout, and with no noise in the first values."""
        for name in names:
            old = module.get_parameter(name)
            zeros = torch.nn.Parameter(torch.zeros(old.shape, device=old.device))
            setattr(module.score, name.removeprefix("score."), zeros)

    def score(self, hidden: Tensor, request: ScoreRequest) -> TokenScores:
        return scalar_scores(self.module.score, hidden)

    def score_sequence(self, token_ids: Tensor, rows: Tensor, request: ScoreRequest) -> TokenScores:
        with self.precision():
            hidden = self.module.base_model(input_ids=token_ids[None], use_cache=False)[0]
        return self.score(hidden[0, rows], request)

    @staticmethod
    def _native_outputs(module: Any, token_ids: Tensor) -> Tensor:
        """Returns hidden states, since a new head is zero. It runs a row at a time, which needs no pad token."""
        outputs = (module(input_ids=row[None], use_cache=False, output_hidden_states=True) for row in token_ids)
        return torch.cat([output.hidden_states[-1] for output in outputs])

    def probed_outputs(self, hidden: Tensor) -> Tensor:
        return hidden.float()


def scalar_scores(head: torch.nn.Linear, hidden: Tensor) -> TokenScores:
    """Applies a head with one output to [rows, hidden], in float32, since bfloat16 would round values coarsely."""
    bias = 0.0 if head.bias is None else head.bias.float()
    return TokenScores((hidden.float() * head.weight.float()).sum(1) + bias)
