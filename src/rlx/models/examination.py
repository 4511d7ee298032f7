"""Finds out how rlx can run a causal model, by holding each faster way to the model's own forward pass."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlx.errors import first_line
from rlx.models import pretrained
from rlx.models.attention import IMPLEMENTATION, LayerOptions
from rlx.models.base import Mixing, NoForestError, gathered, probe_tokens
from rlx.models.device import is_out_of_memory
from rlx.models.forest import grow_forest
from rlx.models.head import Head
from rlx.models.precision import Float32Arithmetic
from rlx.models.recurrent.check import ObservedRecurrence
from rlx.models.recurrent.forest import ForkedRecurrence
from rlx.models.recurrent.mixers import hook_mixers
from rlx.models.untiled_head import UntiledHead

if TYPE_CHECKING:
    from rlx.models.causal_lm import CausalLM

_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_HYBRID_LAYERS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mlp", "moe"}


class Examination:
    """An `Examination` tries heads and ways of mixing on a model as it loads, and leaves it the best that fit."""

    def __init__(self, model: "CausalLM") -> None:
        self._model, self._module = model, model.module
        self._native_attention = model.module.config._attn_implementation
        self._has_mixers = bool(hook_mixers(model.module))

    @torch.no_grad()
    def run(self, max_seq_len: int) -> str | None:
        """Choose the head, and switch to forests if one gives the logits of the model. Otherwise say why."""
        model = self._model
        expected = (
            model.probe(self._module, model.device) if model.sharding.expected is None else model.sharding.expected
        )
        reason = None
        ruled_out = _reason_in_config(self._module, max_seq_len, self._has_mixers)
        if model.head and not ruled_out and not (reason := self._try_forest(expected)):
            return None
        if model.sharding.needs_forest:
            raise NoForestError(ruled_out or reason)
        self._choose_head(expected)
        if not ruled_out and isinstance(model.head, UntiledHead):
            return self._try_forest(expected)
        return ruled_out or reason or "its head cannot be run apart from its body"

    def _choose_head(self, expected: Tensor) -> None:
        """Keep the tiled head if it fits a plain pass through the body. Otherwise try the untiled one, or none."""
        model = self._model

        def compare(head_of: Callable[[Any], Head | UntiledHead | None]) -> str | None:
            with Float32Arithmetic():
                rows = model.tensor(probe_tokens(self._module))
                outputs = [self._module.base_model(input_ids=row[None], use_cache=False) for row in rows]
            model.head = head_of(outputs[0])
            found = torch.stack([model.probed_outputs(gathered(output[0])[0].to(model.dtype)) for output in outputs])
            return None if self._agrees(found, expected) else "its head does not fit"

        self._module.set_attn_implementation("eager")  # as in the probe
        candidates: list[Callable[[Any], Any]] = [lambda _: model.head] if model.head else []
        candidates.append(lambda output: UntiledHead(self._module, type(output)))
        if all(self._attempt(partial(compare, head_of)) for head_of in candidates):
            model.head = None
        self._module.set_attn_implementation(self._native_attention)

    def _try_forest(self, expected: Tensor) -> str | None:
        """Try each way to run the mixers, the fastest first. Returns why the last one failed, if all do."""
        model = self._model
        ways: list[Mixing | None] = ["forked", "along paths"] if self._has_mixers else [None]
        for way in ways:
            model.mixing = way
            if not (reason := self._attempt(partial(self._compare_forest, expected, model.dtype))):
                return None
        model.mixing = None
        self._module.set_attn_implementation(self._native_attention)
        return reason

    def _attempt(self, compare: Callable[[], str | None]) -> str | None:
        """Run a comparison without autocast. Returns what went wrong, be that a difference or an error."""
        model = self._model
        dtype, model.dtype = model.dtype, self._module.dtype
        try:
            return compare()
        except (TypeError, ValueError, AttributeError, LookupError, RuntimeError) as error:
            if _is_device_fault(error):  # which says nothing about the model
                raise
            return f"it does not run under a tree mask ({first_line(error)})"
        finally:
            model.dtype = dtype

    def _compare_forest(self, expected: Tensor, compute_dtype: torch.dtype) -> str | None:
        model = self._model
        self._module.set_attn_implementation(IMPLEMENTATION)
        forest = grow_forest(list(probe_tokens(self._module)))
        token_ids, positions, tree = model.inputs_of(forest)
        paths = model.tensor(np.stack(forest.paths))
        parents = forest.padded(model.token_shards).parents()
        forked = ObservedRecurrence(ForkedRecurrence(parents, model.device, shortest_fork=1))
        recurrence = forked if model.mixing == "forked" else model.recurrence_of(forest)
        attended = []

        def attend(query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            attended.append(True)
            return tree(query, key, value, options)

        def outputs(token_ids: Tensor) -> Tensor:
            with Float32Arithmetic():
                hidden = model.hidden(token_ids, positions, attend, recurrence)
            return model.probed_outputs(hidden)[paths]

        found = outputs(token_ids)
        if not attended and not self._has_mixers:
            return "it has no attention that rlx can replace"
        # A weak recurrence could hide within the tolerance below, so the last tree is also run after other tokens.
        last = max(range(len(paths)), key=lambda index: forest.paths[index][-1])
        before = model.tensor(np.setdiff1d(np.arange(len(forest)), forest.paths[last]))
        changed = outputs(token_ids.index_put((before,), token_ids[before].flip(0)))
        is_exact = model.dtype == torch.float32
        rounding = 1e-2 if pretrained.has_experts(self._module.config) and not is_exact else 1e-4
        if _typical_error(changed[last], found[last]) >= rounding:
            return "a mask does not keep its sequences apart"
        if not self._agrees(found, expected):
            return "under a tree mask its logits are not those of a plain pass"
        if model.mixing == "forked":
            forked.check_kernels(compute_dtype)
            model.mixer_sizes = frozenset(forked.sizes)
            if not forked.sizes:  # its convolutions are not on the way of text, as in a tower for sound
                model.mixing = None
        return None

    def _agrees(self, found: Tensor, expected: Tensor) -> bool:
        return _typical_error(found, expected) < (1e-4 if self._model.dtype == torch.float32 else 5e-2)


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
