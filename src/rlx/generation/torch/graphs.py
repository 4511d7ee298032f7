"""Decode steps as CUDA graphs. On a GPU, launching a step's thousand small kernels takes longer than running them."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from rlx.generation.torch.answer import Answer
from rlx.generation.torch.cache import Cache
from rlx.generation.torch.patterns import DecodeStep, PromptKey
from rlx.models.causal_lm import CausalLM

Replay = Callable[[], Tensor]


def rounded(size: int) -> int:
    """Up to a power of two, or beyond 256 to a quarter of one, which wastes less of the cache."""
    unit = 1 << ((size - 1).bit_length() - (3 if size > 256 else 0))
    return -(-size // unit) * unit


def suits(model: CausalLM) -> bool:
    """Routing to experts, and positions that depend on the length, read values back from the device."""
    config = model.module.config.get_text_config().to_dict()
    return model.device.type == "cuda" and not any(
        "experts" in name or "dynamic" in str(value) or "longrope" in str(value) for name, value in config.items()
    )


class Graphs:
    def __init__(self, model: CausalLM, prompts: Cache[PromptKey], answers: Cache[Answer]) -> None:
        self._model, self._caches = model, (prompts, answers)
        self._recorded: dict[Hashable, tuple[DecodeStep, Replay]] = {}
        self._last: Hashable = None
        self._moves = 0
        self._pool = None

    def decode(self) -> Tensor:
        """A shape runs plainly first, which warms its kernels and grows the caches. Then it is recorded."""
        step = DecodeStep(self._model, *self._caches, rounded)
        if self._moves != (moves := sum(cache.moves for cache in self._caches)):  # the graphs point at the old memory
            self._recorded, self._pool, self._moves, self._last = {}, None, moves, None
        if step.shape not in self._recorded:
            if self._last != step.shape:
                self._last = step.shape
                return step.run()
            self._recorded[step.shape] = step, self._record(step.run)
        recorded, replay = self._recorded[step.shape]
        for old, new in zip(recorded.inputs, step.inputs, strict=True):
            old.copy_(new)
        return replay()

    def _record(self, run: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # Another thread may be receiving weights. One pool serves all, since each result is used at once.
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            output = run()
        self._pool = graph.pool()  # type: ignore[assignment]

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
