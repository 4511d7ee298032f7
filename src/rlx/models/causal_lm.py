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
from rlx.models.base import Model, Split, gathered, probe_tokens
from rlx.models.device import is_out_of_memory
from rlx.models.forest import Forest, grow_forest
from rlx.models.head import Head, Query, TokenScores
from rlx.models.precision import Float32Arithmetic, keep_activations_in
from rlx.models.tree_attention import TreeAttention, forest_inputs

log = logging.getLogger(__name__)


class CausalLM(Model):
    def __init__(self, module: Any, config: ModelConfig, split: Split | None = None) -> None:
        super().__init__(module, config, split)
        self.stretches = self.split.stretches
        self.head = Head.of(module, self.split.vocabulary)
        self._keeps_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        self.obstacle = _obstacle(module, pretrained.context_length(config, module.config)) or self._try_forest()
        self.takes_forests = self.obstacle is None
        if self.obstacle:
            log.warning(
                "%s takes the plain path, one sequence at a time and without prefix sharing, which is slower: %s.",
                type(module).__name__,
                self.obstacle,
            )
        elif self.dtype != torch.float32:
            keep_activations_in(self.dtype, module)

    @classmethod
    def blueprint(cls, config: ModelConfig) -> tuple[Any, Any]:
        own = pretrained.load_config(config)
        if pretrained.saved_as(own, "ForSequenceClassification"):
            raise UserError(f"{config.name} is a reward model, and has no words to say. Name it in rewards.NAME.model.")
        if pretrained.saved_as(own, "ForMaskedLM"):
            raise UserError(
                f"{config.name} predicts masked tokens. Choose algorithm=just_grpo or diffu_grpo, or under sft or "
                "eval set model.masked=true."
            )
        return transformers.AutoModelForCausalLM, own

    def hidden(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[tokens] to the head's input, [tokens, hidden]. `attend` alone knows how the tokens are related."""
        with self.precision():
            output = self.module.base_model(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend
            )
        return gathered(output[0])[0].to(self.dtype)

    def inputs_of(self, forest: Forest) -> tuple[Tensor, Tensor, TreeAttention]:
        """The arguments of `hidden` for a forest."""
        return forest_inputs(forest.padded(self.stretches), self.device)

    def plain(self, token_ids: Tensor, rows: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
        """The model's own forward pass over one sequence: float32 logits at `rows`, and its whole output."""
        kept = {"logits_to_keep": rows} if self._keeps_logits else {}
        with self.precision():
            output = self.module.forward(input_ids=token_ids[None], **{"use_cache": False, **kept, **kwargs})
        return (output.logits[0] if kept else output.logits[0, rows]).float(), output

    def read(self, hidden: Tensor, query: Query) -> TokenScores:
        """The scores at these rows of `hidden`."""
        return self.head.read(hidden, query)

    def read_plainly(self, token_ids: Tensor, rows: Tensor, query: Query) -> TokenScores:
        return query.of_logits(self.plain(token_ids, rows)[0])

    def _outputs(self, hidden: Tensor) -> Tensor:
        """What `probe` gives, from the result of `hidden`."""
        return self.head.logits(hidden)

    @torch.no_grad()
    def _try_forest(self) -> str | None:
        """Switch to rlx's attention if a small forest gives the model's own logits. Otherwise say what went wrong."""
        native = self.module.config._attn_implementation
        dtype, self.dtype = self.dtype, self.module.dtype  # without autocast
        try:
            expected = self.probe(self.module, self.device) if self.split.expected is None else self.split.expected
            self.module.set_attn_implementation(IMPLEMENTATION)
            obstacle = self._compare_forest(expected)
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            if _is_device_fault(error):  # which says nothing about the model
                raise
            obstacle = f"it does not run under a tree mask ({first_line(error)})"
        finally:
            self.dtype = dtype
        if obstacle:
            self.module.set_attn_implementation(native)
        return obstacle

    def _compare_forest(self, expected: Tensor) -> str | None:
        forest = grow_forest(list(probe_tokens(self.module)))
        token_ids, positions, tree = self.inputs_of(forest)
        paths, attended = self.tensor(np.stack(forest.paths)), []

        def attend(query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            attended.append(True)
            return tree(query, key, value, options)

        def outputs(token_ids: Tensor) -> Tensor:
            with Float32Arithmetic():
                hidden = self.hidden(token_ids, positions, attend)
            return self._outputs(hidden)[paths]

        found, is_exact = outputs(token_ids), self.dtype == torch.float32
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
    """The worst sequence's median over its tokens, since rounding may send the odd token to another expert."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)  # a pad token's may be 0
    return float(errors.median(dim=-1).values.max())


def _is_device_fault(error: Exception) -> bool:
    """Whether the GPU, its libraries or its memory failed. cuBLAS and cuDNN raise plain RuntimeErrors."""
    kinds = torch.AcceleratorError | torch.distributed.DistError
    return isinstance(error, kinds) or is_out_of_memory(error) or str(error).startswith(("CUDA", "cuDNN"))


def _obstacle(module: Any, max_seq_len: int) -> str | None:
    """What rules a tree mask out, including what only shows at lengths that `_try_forest` does not reach."""
    config = module.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    rope = getattr(config, "rope_parameters", None) or {}
    if layers:
        return f"a mask cannot keep sequences apart in its {', '.join(sorted(layers))} layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "its attention is chunked or sparse"
    if rope.get("rope_type") == "longrope" and max_seq_len > (short := rope.get("original_max_position_embeddings", 0)):
        return f"its positions depend on the longest sequence, unless model.max_seq_len is at most {short}"
    if not isinstance(module.get_output_embeddings() or getattr(module, "score", None), torch.nn.Linear):
        return "its output head is not a plain linear layer"
    return None
