"""Decode steps as CUDA graphs. On a GPU, launching a step's thousand small kernels takes longer than running them."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

from rlx.generation.torch.answer import Answer
from rlx.generation.torch.cache import Cache
from rlx.generation.torch.patterns import DecodeStep, PromptKey, Shape
from rlx.models.causal_lm import CausalLM
from rlx.models.pretrained import has_experts

Replay = Callable[[], Tensor]

_FEWEST_TOKENS = 256
_CHEAP_TOKENS = 32_768  # reading so many from the cache takes little of a step


def rounded(size: int) -> int:
    """Up to a power of two, or beyond 256 to a quarter of one, which wastes less of the cache."""
    unit = 1 << ((size - 1).bit_length() - (3 if size > 256 else 0))
    return -(-size // unit) * unit


def tokens_read(shape: Shape) -> int:
    return shape.prompts * shape.prompt_tokens + shape.answers * shape.answer_tokens


def suits(model: CausalLM) -> bool:
    """Routing to experts, and positions that depend on the length, read values back from the device."""
    config = model.module.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None))
    return model.device.type == "cuda" and not (has_experts(config) or "dynamic" in rope or "longrope" in rope)


class Graphs:
    def __init__(self, model: CausalLM, prompts: Cache[PromptKey], answers: Cache[Answer]) -> None:
        self._model, self._caches = model, (prompts, answers)
        self._recorded: dict[Shape, tuple[DecodeStep, Replay]] = {}
        self._last: Shape | None = None
        self._moves = 0
        self._pool = None

    def decode(self) -> Tensor:
        """A shape runs plainly first, which warms its kernels and grows the caches. Then it is recorded."""
        self._forget_if_moved()
        step = DecodeStep(self._model, *self._caches, self._enlarged)
        if step.shape not in self._recorded:
            if self._last != step.shape:
                output = step.run()
                self._forget_if_moved()
                self._last = step.shape
                return output
            self._recorded[step.shape] = step, self._record(step.run)
        recorded, replay = self._recorded[step.shape]
        for old, new in zip(recorded.inputs, step.inputs, strict=True):
            old.copy_(new)
        return replay()

    def _forget_if_moved(self) -> None:
        """The graphs point at the caches' old memory."""
        if self._moves != (moves := sum(cache.moves for cache in self._caches)):
            self._recorded, self._pool, self._moves, self._last = {}, None, moves, None

    def _enlarged(self, needed: Shape) -> Shape:
        """Recording costs as much as a dozen replays, so a larger graph serves until it wastes too much."""
        prompts, prompt_tokens, seats, answers, answer_tokens = map(rounded, needed)
        snug = Shape(prompts, prompt_tokens, seats, answers, max(answer_tokens, _FEWEST_TOKENS))
        limit = max(2 * tokens_read(snug), _CHEAP_TOKENS)
        large_enough = (shape for shape in self._recorded if all(map(operator.ge, shape, needed)))
        return next((shape for shape in large_enough if tokens_read(shape) <= limit), snug)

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
