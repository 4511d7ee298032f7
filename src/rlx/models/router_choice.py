"""Runs a router's own code while rlx watches, and may take over, its choice of the top k."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SCORE_FUNCTIONS = ("softmax", "sigmoid", "softplus")


@dataclass(frozen=True)
class Choice:
    """This is what a router has decided for its tokens."""

    own_ids: Tensor  # [tokens, experts for each token]
    scores: Tensor  # [tokens, experts], without any bias or limit to groups
    are_logits: bool  # some families choose first, and take a softmax of the chosen ones

    def probabilities(self) -> Tensor:
        scores = self.scores.float()
        return scores.softmax(-1) if self.are_logits else scores / (scores.sum(-1, keepdim=True) + 1e-20)


Choose = Callable[[Choice], Tensor]  # returns the ids that the tokens go to


class RouterMode(TorchFunctionMode):
    """This is the context for one call of a router.

    With `weight_dtype`, its matrix products are in float32. Their weights are first rounded to that dtype, since that
    is how an engine and FSDP2 hold them. With `choose`, that function decides the top-k call of number `deciding`.
    A router that limits tokens to some groups of experts makes other top-k calls before that one.
    """

    def __init__(self, weight_dtype: torch.dtype | None, choose: Choose | None = None, deciding: int = 0) -> None:
        super().__init__()
        self._weight_dtype, self._choose, self._deciding = weight_dtype, choose, deciding
        self.top_k_calls = 0
        self._are_logits = True
        self._unmasked: dict[Tensor, Tensor] = {}
        self._unbiased: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.linear and self._weight_dtype:
            return _linear_in_float32(self._weight_dtype, *args, **kwargs)
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if name in _SCORE_FUNCTIONS:
            self._are_logits = False
        elif name == "masked_fill":
            self._unmasked[result] = args[0]
        elif name in ("add", "__add__") and _is_vector(args[-1]):
            self._unbiased[result] = args[0]
        elif name == "topk":
            self.top_k_calls += 1
            if self._choose and self.top_k_calls == self._deciding:
                return self._decide(self._choose, args[0], result.indices)
        return result

    def _decide(self, choose: Choose, ranked: Tensor, own_ids: Tensor) -> Any:
        # The sampler may have chosen an expert from a group that is masked here, and its score is not 0.
        ranked = self._unmasked.get(ranked, ranked)
        scores = self._unbiased.get(ranked, ranked)
        ids = choose(Choice(own_ids.flatten(0, -2), scores.flatten(0, -2), self._are_logits)).view_as(own_ids)
        return torch.return_types.topk((ranked.gather(-1, ids), ids))


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1


def _linear_in_float32(weight_dtype: torch.dtype, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    bias = None if bias is None else bias.to(weight_dtype).float()
    return nn.functional.linear(input.float(), weight.to(weight_dtype).float(), bias)
