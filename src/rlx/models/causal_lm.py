"""A transformers causal language model, run through rlx's attention wherever that gives the model's own results."""

import inspect
import logging
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import pretrained
from rlx.models.attention import IMPLEMENTATION, Attend, LayerOptions
from rlx.models.base import Model, ShardingInfo, gathered, probe_tokens
from rlx.models.device import is_out_of_memory
from rlx.models.forest import Forest, grow_forest
from rlx.models.head import Head, ScoreRequest, TokenScores
from rlx.models.precision import Float32Arithmetic, keep_activations_in
from rlx.models.tree_attention import TreeAttention, forest_inputs

log = logging.getLogger(__name__)


class CausalLM(Model):
    """A `CausalLM` is a model that predicts each token from those before it."""

    def __init__(self, module: Any, config: ModelConfig, sharding: ShardingInfo | None = None) -> None:
        super().__init__(module, config, sharding)
        self.token_shards = self.sharding.token_shards
        self.head = Head.of(module, self.sharding.vocabulary)
        self._keeps_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        self.no_forest_reason = (
            _reason_in_config(module, pretrained.context_length(config, module.config)) or self._try_forest()
        )
        self.takes_forests = self.no_forest_reason is None
        if self.no_forest_reason:
            log.warning(
                "%s takes the plain path, one sequence at a time and without prefix sharing, which is slower: %s.",
                type(module).__name__,
                self.no_forest_reason,
            )
        elif self.dtype != torch.float32:
            keep_activations_in(self.dtype, module)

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

    def hidden(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Runs [tokens] to the head's input, [tokens, hidden]. `attend` alone knows how the tokens are related."""
        with self.precision():
            output = self.module.base_model(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend
            )
        return gathered(output[0])[0].to(self.dtype)

    def inputs_of(self, forest: Forest) -> tuple[Tensor, Tensor, TreeAttention]:
        """Returns the arguments of `hidden` for a forest."""
        return forest_inputs(forest.padded(self.token_shards), self.device)

    def forward_sequence(self, token_ids: Tensor, rows: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
        """Runs transformers' forward pass over one sequence. Returns float32 logits at `rows`, and all its output."""
        kept = {"logits_to_keep": rows} if self._keeps_logits else {}
        with self.precision():
            output = self.module.forward(input_ids=token_ids[None], **{"use_cache": False, **kept, **kwargs})
        return (output.logits[0] if kept else output.logits[0, rows]).float(), output

    def score(self, hidden: Tensor, request: ScoreRequest) -> TokenScores:
        """Applies the head to these rows of the result of `hidden`."""
        return self.head.score(hidden, request)

    def score_sequence(self, token_ids: Tensor, rows: Tensor, request: ScoreRequest) -> TokenScores:
        """Scores `rows` of one sequence, for a model that cannot run over a forest."""
        return request.of_logits(self.forward_sequence(token_ids, rows)[0])

    def _outputs(self, hidden: Tensor) -> Tensor:
        """Computes what `probe` gives, from the result of `hidden`."""
        return self.head.logits(hidden)

    @torch.no_grad()
    def _try_forest(self) -> str | None:
        """Switch to rlx's attention if a small forest gives the model's own logits. Otherwise say what went wrong."""
        native = self.module.config._attn_implementation
        dtype, self.dtype = self.dtype, self.module.dtype  # without autocast
        try:
            expected = (
                self.probe(self.module, self.device) if self.sharding.expected is None else self.sharding.expected
            )
            self.module.set_attn_implementation(IMPLEMENTATION)
            reason = self._compare_forest(expected)
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            if _is_device_fault(error):  # which says nothing about the model
                raise
            reason = f"it does not run under a tree mask ({first_line(error)})"
        finally:
            self.dtype = dtype
        if reason:
            self.module.set_attn_implementation(native)
        return reason

    def _compare_forest(self, expected: Tensor) -> str | None:
        forest = grow_forest(list(probe_tokens(self.module)))
        token_ids, positions, tree = self.inputs_of(forest)
        paths = self.tensor(np.stack(forest.paths))
        attended = []

        def attend(query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            attended.append(True)
            return tree(query, key, value, options)

        def outputs(token_ids: Tensor) -> Tensor:
            with Float32Arithmetic():
                hidden = self.hidden(token_ids, positions, attend)
            return self._outputs(hidden)[paths]

        found = outputs(token_ids)
        is_exact = self.dtype == torch.float32
        if not attended:
            return "it has no attention that rlx can replace"
        # A weak recurrence could hide within the tolerance below, so the last tree is also run after other tokens.
        last = max(range(len(paths)), key=lambda index: forest.paths[index][-1])
        before = self.tensor(np.setdiff1d(np.arange(len(forest)), forest.paths[last]))
        changed = outputs(token_ids.index_put((before,), token_ids[before].flip(0)))
        rounding = 1e-2 if pretrained.has_experts(self.module.config) and not is_exact else 1e-4
        if _typical_error(changed[last], found[last]) >= rounding:
            return "a mask does not keep its sequences apart"
        if _typical_error(found, expected) < (1e-4 if is_exact else 5e-2):
            return None
        return "under a tree mask its logits are not those of a plain pass"


def _typical_error(found: Tensor, expected: Tensor) -> float:
    """Return the worst sequence's median over its tokens, since rounding may send the odd token to another expert."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)  # a pad token's may be 0
    return float(errors.median(dim=-1).values.max())


def _is_device_fault(error: Exception) -> bool:
    """Return whether the GPU, its libraries or its memory failed. cuBLAS and cuDNN raise plain RuntimeErrors."""
    kinds = torch.AcceleratorError | torch.distributed.DistError
    return isinstance(error, kinds) or is_out_of_memory(error) or str(error).startswith(("CUDA", "cuDNN"))


def _reason_in_config(module: Any, max_seq_len: int) -> str | None:
    """Says what rules a tree mask out, including what only shows at lengths that `_try_forest` does not reach."""
    config = module.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    rope = getattr(config, "rope_parameters", None) or {}
    if layers:
        return f"a mask cannot keep sequences apart in its {', '.join(sorted(layers))} layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "its attention is chunked or sparse"
    short = rope.get("original_max_position_embeddings", 0)
    if rope.get("rope_type") == "longrope" and max_seq_len > short:
        return f"its positions depend on the longest sequence, unless model.max_seq_len is at most {short}"
    if not isinstance(module.get_output_embeddings() or getattr(module, "score", None), torch.nn.Linear):
        return "its output head is not a plain linear layer"
    return None
