"""Decode steps on a GPU, as CUDA graphs. Launching hundreds of small kernels takes longer than running them."""

import functools
import gc
import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlx.generation.torch.cache import KVCache, graph_rows
from rlx.generation.torch.patterns import PromptKey, decode_rows
from rlx.generation.torch.running_completion import RunningCompletion
from rlx.generation.torch.states import RecurrentStep
from rlx.models.attention import LayerOptions
from rlx.models.causal_lm import CausalLM
from rlx.models.pretrained import has_experts

Replay = Callable[[], Tensor]


def can_record(model: CausalLM) -> bool:
    """Routing to experts, and positions that depend on the length, read values back from the device."""
    config = model.module.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None))
    return not (has_experts(config) or "dynamic" in rope or "longrope" in rope)


class GpuDecoding:
    """This runs decode steps on a GPU, and keeps a CUDA graph for each batch size.

    The kernel reads each completion's length on the device, so a graph depends only on its rows and on the caches.
    """

    def __init__(self, model: CausalLM, prompts: KVCache[PromptKey], completions: KVCache[RunningCompletion]) -> None:
        self._model, self._prompts, self._completions = model, prompts, completions
        self._records = can_record(model)
        self._graphs: dict[int, tuple[Tensor, Replay]] = {}  # by rows: the inputs that it reads, and its replay
        self._moves = 0

    def decode(self) -> Tensor:
        """Return the hidden state of each slot of the completions' cache, and perhaps spare rows after them."""
        inputs = np.array(decode_rows(self._prompts, self._completions), np.int64).T
        _, _, offsets, _ = inputs
        completions = len(offsets)
        self._completions.reserve(self._prompts, (completions, int(offsets.max()) + 1))
        if not self._records:
            return self._run(self._model.tensor(np.ascontiguousarray(inputs)))

        reallocations = self._prompts.reallocations + self._completions.reallocations
        if reallocations != self._moves:
            self._graphs = {}  # they point at the caches' old memory
            self._moves = reallocations
        rows = graph_rows(completions, recurrent=bool(self._completions.states))
        padded = np.zeros((len(inputs), rows), np.int64)  # the kernel skips a row at position 0
        padded[:, :completions] = inputs
        if rows in self._graphs:
            recorded_inputs, replay = self._graphs[rows]
            recorded_inputs.copy_(torch.from_numpy(padded))
            return replay()
        recorded_inputs = self._model.tensor(padded)
        step = functools.partial(self._run, recorded_inputs)
        output = step()  # which also compiles the kernels, since recording cannot
        self._graphs[rows] = recorded_inputs, record(step)
        return output

    def _run(self, inputs: Tensor) -> Tensor:
        from rlx.generation.torch.decode_kernel import decode_attention  # only a GPU's torch comes with Triton

        token_ids, positions, offsets, prompt_slots = inputs
        layers = itertools.count()

        def attend(query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            layer = next(layers)
            caches = self._prompts.allocated(layer), self._completions.allocated(layer)
            return decode_attention(query, key, value, *caches, positions, offsets, prompt_slots, options)

        return self._model.hidden(token_ids, positions, attend, RecurrentStep(self._completions.states))


def record(step: Replay) -> Replay:
    """Captures a step as a CUDA graph. torch.cuda.graph would first hand all cached memory back to the driver."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_recording_stream()):
        graph.capture_begin(capture_error_mode="thread_local")  # another thread may be receiving weights
        gc.disable()  # freeing an earlier graph would break the recording
        try:
            output = step()
        finally:
            graph.capture_end()
            gc.enable()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


@functools.cache
def _recording_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
