"""A transformers causal language model, run through rlx's attention wherever that gives the model's own results."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from rlx.config.sections import ModelConfig
from rlx.errors import UserError, first_line
from rlx.models import pretrained
from rlx.models.attention import IMPLEMENTATION, Attend, LayerOptions
from rlx.models.base import Mixing, Model, NoForestError, ShardingInfo, gathered, probe_tokens
from rlx.models.device import is_out_of_memory
from rlx.models.forest import Forest, grow_forest
from rlx.models.head import Head, ScoreRequest, TokenScores
from rlx.models.precision import Float32Arithmetic, keep_activations_in
from rlx.models.recurrent.check import ObservedRecurrence
from rlx.models.recurrent.forest import AlongPaths, ForkedRecurrence
from rlx.models.recurrent.mixers import hook_mixers, mixing_by
from rlx.models.recurrent.operations import Recurrence
from rlx.models.tree_attention import TreeAttention, forest_inputs
from rlx.models.untiled_head import UntiledHead
from rlx.records import required

log = logging.getLogger(__name__)

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_HYBRID_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mlp", "moe"}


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
        self._has_mixers = bool(hook_mixers(module))
        self.no_forest_reason = self._examine(pretrained.context_length(config, module.config))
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

    def _outputs(self, hidden: Tensor) -> Tensor:
        """Computes what `probe` gives, from the result of `hidden`."""
        return required(self.head).logits(hidden)

    @torch.no_grad()
    def _examine(self, max_seq_len: int) -> str | None:
        """Choose the head, and switch to forests if one gives the logits of the model itself. Otherwise say why."""
        expected = self.probe(self.module, self.device) if self.sharding.expected is None else self.sharding.expected
        reason = None
        ruled_out = _reason_in_config(self.module, max_seq_len, self._has_mixers)
        if self.head and not ruled_out and not (reason := self._try_forest(expected)):
            return None
        if self.sharding.needs_forest:
            raise NoForestError(ruled_out or reason)
        self._choose_head(expected)
        if not ruled_out and isinstance(self.head, UntiledHead):
            return self._try_forest(expected)
        return ruled_out or reason or "its head cannot be run apart from its body"

    def _choose_head(self, expected: Tensor) -> None:
        """Keep the tiled head if it fits a plain pass through the body. Otherwise try the untiled one, or none."""

        def compare(head_of: Callable[[Any], Head | UntiledHead | None]) -> str | None:
            with Float32Arithmetic():
                rows = self.tensor(probe_tokens(self.module))
                outputs = [self.module.base_model(input_ids=row[None], use_cache=False) for row in rows]
            self.head = head_of(outputs[0])
            found = torch.stack([self._outputs(gathered(output[0])[0].to(self.dtype)) for output in outputs])
            return None if self._agrees(found, expected) else "its head does not fit"

        native = self.module.config._attn_implementation
        self.module.set_attn_implementation("eager")  # as in the probe
        candidates: list[Callable[[Any], Any]] = [lambda _: self.head] if self.head else []
        candidates.append(lambda output: UntiledHead(self.module, type(output)))
        if all(self._attempt(partial(compare, head_of)) for head_of in candidates):
            self.head = None
        self.module.set_attn_implementation(native)

    def _try_forest(self, expected: Tensor) -> str | None:
        """Try each way to run the mixers, the fastest first. Returns why the last one failed, if all do."""
        ways: list[Mixing | None] = ["forked", "along paths"] if self._has_mixers else [None]
        for self.mixing in ways:
            if not (reason := self._attempt(partial(self._compare_forest, expected, self.dtype))):
                return None
        self.mixing = None
        self.module.set_attn_implementation(self._native_attention)
        return reason

    def _attempt(self, compare: Callable[[], str | None]) -> str | None:
        """Run a comparison without autocast. Returns what went wrong, be that a difference or an error."""
        dtype, self.dtype = self.dtype, self.module.dtype
        try:
            return compare()
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
            if _is_device_fault(error):  # which says nothing about the model
                raise
            return f"it does not run under a tree mask ({first_line(error)})"
        finally:
            self.dtype = dtype

    def _compare_forest(self, expected: Tensor, compute_dtype: torch.dtype) -> str | None:
        self.module.set_attn_implementation(IMPLEMENTATION)
        forest = grow_forest(list(probe_tokens(self.module)))
        token_ids, positions, tree = self.inputs_of(forest)
        paths = self.tensor(np.stack(forest.paths))
        parents = forest.padded(self.token_shards).parents()
        forked = ObservedRecurrence(ForkedRecurrence(parents, self.device, shortest_fork=1))
        recurrence = forked if self.mixing == "forked" else self.recurrence_of(forest)
        attended = []

        def attend(query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            attended.append(True)
            return tree(query, key, value, options)

        def outputs(token_ids: Tensor) -> Tensor:
            with Float32Arithmetic():
                hidden = self.hidden(token_ids, positions, attend, recurrence)
            return self._outputs(hidden)[paths]

        found = outputs(token_ids)
        if not attended and not self._has_mixers:
            return "it has no attention that rlx can replace"
        # A weak recurrence could hide within the tolerance below, so the last tree is also run after other tokens.
        last = max(range(len(paths)), key=lambda index: forest.paths[index][-1])
        before = self.tensor(np.setdiff1d(np.arange(len(forest)), forest.paths[last]))
        changed = outputs(token_ids.index_put((before,), token_ids[before].flip(0)))
        is_exact = self.dtype == torch.float32
        rounding = 1e-2 if pretrained.has_experts(self.module.config) and not is_exact else 1e-4
        if _typical_error(changed[last], found[last]) >= rounding:
            return "a mask does not keep its sequences apart"
        if not self._agrees(found, expected):
            return "under a tree mask its logits are not those of a plain pass"
        if self.mixing == "forked":
            forked.check_kernels(compute_dtype)
            self.mixer_sizes = frozenset(forked.sizes)
            if not forked.sizes:  # its convolutions are not on the way of text, as in a tower for sound
                self.mixing = None
        return None

    def _agrees(self, found: Tensor, expected: Tensor) -> bool:
        return _typical_error(found, expected) < (1e-4 if self.dtype == torch.float32 else 5e-2)


def _typical_error(found: Tensor, expected: Tensor) -> float:
    """Return the worst sequence's median over its tokens, since rounding may send the odd token to another expert."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)  # a pad token's may be 0
    return float(errors.median(dim=-1).values.max())


def _is_device_fault(error: Exception) -> bool:
    """Return whether the GPU, its libraries or its memory failed. cuBLAS and cuDNN raise plain RuntimeErrors."""
    kinds = torch.AcceleratorError | torch.distributed.DistError
    return isinstance(error, kinds) or is_out_of_memory(error) or str(error).startswith(("CUDA", "cuDNN"))


def _reason_in_config(module: Any, max_seq_len: int, has_mixers: bool) -> str | None:
    """Says what rules a tree mask out, including what only shows at lengths that `_try_forest` does not reach."""
    config = module.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS
    layers -= _HYBRID_LAYERS if has_mixers else set()
    rope = getattr(config, "rope_parameters", None) or {}
    if layers:
        return f"a mask cannot keep sequences apart in its {', '.join(sorted(layers))} layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "its attention is chunked or sparse"
    short = rope.get("original_max_position_embeddings", 0)
    if rope.get("rope_type") == "longrope" and max_seq_len > short:
        return f"its positions depend on the longest sequence, unless model.max_seq_len is at most {short}"
    return None
