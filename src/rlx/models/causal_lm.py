"""A transformers causal language model, run through rlx's attention wherever that gives the model's own results."""

import inspect
import logging
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rlx.config.sections import ModelConfig
from rlx.errors import first_line
from rlx.models import pretrained
from rlx.models.attention import IMPLEMENTATION, Attend
from rlx.models.device import compute_dtype
from rlx.models.forest import Forest, grow_forest
from rlx.models.head import Head
from rlx.models.matmul import speed_up_linears
from rlx.models.tree_attention import TreeAttention, forest_inputs
from rlx.records import Ints

log = logging.getLogger(__name__)


def load_module(config: ModelConfig, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    """Always in eval mode: with dropout, the trainer would not score the distribution that was sampled."""
    options |= {"config": pretrained.load_config(config), "trust_remote_code": config.trust_remote_code}
    with pretrained.loading("model.name", config.name) as transformers:
        module = transformers.AutoModelForCausalLM.from_pretrained(
            config.name, dtype=dtype, device_map=None if device.type == "cpu" else device, **options
        )
    return module.eval()


def decoder_layers(module: torch.nn.Module) -> list[torch.nn.Module]:
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [layer for child in module.children() for layer in decoder_layers(child)]


@torch.no_grad()
def probe_logits(module: Any, device: torch.device) -> Tensor:
    """The model's own logits for the probe's sequences."""
    native = module.config._attn_implementation
    module.set_attn_implementation("eager")  # the only one that never drops a softcap
    logits = module(input_ids=torch.tensor(_probe(module), dtype=torch.int64, device=device), use_cache=False).logits
    module.set_attn_implementation(native)
    return _gathered(logits).float()


def _gathered(tensor: Tensor) -> Tensor:
    """Some plans for tensor parallelism leave their outputs spread over the ranks."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _probe(module: Any) -> Ints:
    """Three short sequences, of which two share a prefix."""
    tokens = np.random.RandomState(0).randint(module.config.get_text_config().vocab_size, size=(3, 16))
    tokens[1, :4] = tokens[0, :4]
    return tokens.astype(np.int32)


@dataclass(frozen=True)
class Split:
    """What there is to know about a model that is spread over ranks."""

    expected: Tensor | None = None  # the `probe_logits` of the model as it was loaded
    vocabulary: ProcessGroup | None = None  # ranks that split the head
    stretches: int = 1  # equal parts that the tokens of a pass are cut into


class CausalLM:
    def __init__(self, module: Any, config: ModelConfig, split: Split | None = None) -> None:
        self.module, self._split = module, split or Split()
        self.device: torch.device = module.device
        self.dtype = compute_dtype(config, self.device)  # of the arithmetic; the weights may be wider
        self.stretches = self._split.stretches
        self.head = Head.of(module, self._split.vocabulary)
        self._keeps_logits = "logits_to_keep" in inspect.signature(module.forward).parameters
        speed_up_linears(module)
        self.obstacle = _obstacle(module, pretrained.context_length(config, module.config)) or self._try_forest()
        self.takes_forests = self.obstacle is None
        if self.obstacle:
            log.warning(
                "%s takes the plain path, one sequence at a time and without prefix sharing, which is slower: %s.",
                type(module).__name__,
                self.obstacle,
            )

    def hidden(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[tokens] to the head's input, [tokens, hidden]. `attend` alone knows how the tokens are related."""
        with self._precision():
            output = self.module.base_model(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, attend=attend
            )
        return _gathered(output[0])[0].to(self.dtype)

    def inputs_of(self, forest: Forest) -> tuple[Tensor, Tensor, TreeAttention]:
        """The arguments of `hidden` for a forest."""
        return forest_inputs(forest.padded(self.stretches), self.device)

    def plain(self, token_ids: Tensor, rows: Tensor, **kwargs: Any) -> tuple[Tensor, Any]:
        """The model's own forward pass over one sequence: float32 logits at `rows`, and its whole output."""
        kept = {"logits_to_keep": rows} if self._keeps_logits else {}
        with self._precision():
            output = self.module.forward(input_ids=token_ids[None], **{"use_cache": False, **kept, **kwargs})
        return (output.logits[0] if kept else output.logits[0, rows]).float(), output

    def tensor(self, integers: Any) -> Tensor:
        return torch.tensor(integers, dtype=torch.int64, device=self.device)

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != self.module.dtype)

    @torch.no_grad()
    def _try_forest(self) -> str | None:
        """Switch to rlx's attention if a small forest gives the model's own logits. Otherwise say what went wrong."""
        forest, native = grow_forest(list(_probe(self.module))), self.module.config._attn_implementation
        dtype, self.dtype = self.dtype, self.module.dtype  # as exact as the weights allow
        try:
            expected = probe_logits(self.module, self.device) if self._split.expected is None else self._split.expected
            self.module.set_attn_implementation(IMPLEMENTATION)
            found = self.head.logits(self.hidden(*self.inputs_of(forest)))[self.tensor(np.stack(forest.paths))]
            errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)  # a pad token's may be 0
            # The median, since in bfloat16 a router may send the odd token to another expert.
            if errors.median(dim=1).values.max() < (1e-4 if self.dtype == torch.float32 else 5e-2):
                return None
            obstacle = "under a tree mask its logits are not those of a plain pass"
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
            obstacle = f"it does not run under a tree mask ({first_line(error)})"
        finally:
            self.dtype = dtype
        self.module.set_attn_implementation(native)
        return obstacle


def _obstacle(module: Any, max_seq_len: int) -> str | None:
    """What rules a tree mask out, including what only shows at lengths that `_try_forest` does not reach."""
    config = module.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    rope = getattr(config, "rope_parameters", None) or {}
    if layers or module._is_stateful:
        return f"a mask cannot keep sequences apart in its {', '.join(sorted(layers)) or 'recurrent'} layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "its attention is chunked or sparse"
    if rope.get("rope_type") == "longrope" and max_seq_len > (short := rope.get("original_max_position_embeddings", 0)):
        return f"its positions depend on the longest sequence, unless model.max_seq_len is at most {short}"
    if not module._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if not isinstance(module.get_output_embeddings(), torch.nn.Linear):
        return "its output head is not a plain linear layer"
    return None
