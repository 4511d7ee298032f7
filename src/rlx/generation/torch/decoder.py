"""Batched decoding in which a prompt is prefilled once, stored once and read once for all of its completions."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlx.generation.torch.cache import KVCache
from rlx.generation.torch.graphs import GpuDecoding
from rlx.generation.torch.history import History, Span
from rlx.generation.torch.patterns import Continuation, DecodeStep, Prefill, PromptKey
from rlx.generation.torch.routes import RouteLog
from rlx.generation.torch.running_completion import RunningCompletion
from rlx.generation.torch.states import RecurrentStep, Snapshot
from rlx.models.causal_lm import CausalLM
from rlx.models.recurrent.forest import ForkedRecurrence
from rlx.records import Ints, required

_PREFILL_TOKENS = 8192
_LEAST_HYBRID_TOKENS = 512  # that a hybrid's prompt counts as, since its states are large however short it is
# A template that drops earlier reasoning also drops its opening, which is the end of the prompt. So a hybrid model's
# history keeps a state from this many tokens before that end.
_REWRITTEN_TOKENS = 8


class Decoder(Protocol):
    """A `Decoder` is the forward pass and the KV cache of a causal model's running completions."""

    def next_logits(self, completions: Sequence[RunningCompletion]) -> Tensor:
        """Returns [completions, vocabulary]. Each is new or has gained a token; those not listed are forgotten."""

    def history(self, completion: RunningCompletion) -> History | None:
        """Returns what a later turn can build on, for a completion that has just drawn its last token."""


class SharedPromptDecoder:
    """This is the `Decoder` for models that take rlx's attention. Completions share their prompt's KV cache.

    In a hybrid model, each completion begins with a copy of its prompt's recurrent states.
    """

    def __init__(self, model: CausalLM, reports_routes: bool = False) -> None:
        self._model = model
        self._routes = RouteLog(model, reports_routes)
        on_gpu = _is_gpu(model.device)
        self._prompts: KVCache[PromptKey] = KVCache(for_cuda_graphs=on_gpu)
        self._completions: KVCache[RunningCompletion] = KVCache(for_cuda_graphs=on_gpu)
        self._gpu = GpuDecoding(model, self._prompts, self._completions) if on_gpu else None
        self._prompt_ends: dict[PromptKey, Tensor] = {}  # the hidden state from which first tokens are drawn
        self._prompt_spans: dict[PromptKey, Span] = {}  # copied once for all the histories of a prompt
        self._prompt_snapshots: dict[PromptKey, list[Snapshot]] = {}  # shortly before its end, and at its end

    def next_logits(self, completions: Sequence[RunningCompletion]) -> Tensor:
        prompts = {completion.prompt_key: completion.request.prompt_ids for completion in completions}
        self._prompt_ends = {key: state for key, state in self._prompt_ends.items() if key in prompts}
        self._prompt_spans = {key: span for key, span in self._prompt_spans.items() if key in prompts}
        self._prompt_snapshots = {key: kept for key, kept in self._prompt_snapshots.items() if key in prompts}
        pasts = {completion.prompt_key: completion.past for completion in completions if completion.past}
        new = self._prompts.assign(prompts)
        for chunk in self._chunks({key: prompts[key] for key in new if key not in pasts}):
            self._prefill(chunk, Prefill(self._model, self._prompts, chunk), [])
        for chunk in self._chunks({key: prompts[key] for key in new if key in pasts}):
            self._prefill(chunk, Continuation(self._model, self._prompts, chunk, pasts), [pasts[key] for key in chunk])
        for completion in completions:
            completion.past = None

        joined = self._completions.assign(completion for completion in completions if completion.token_ids)
        if self._model.mixing:
            self._fork_states(joined)
        slots = self._completions.slots
        with self._routes.decoding(slots):
            states = [self._decode()[: len(slots)]] if slots else []
        self._routes.end_step(completions)
        beginners = [completion for completion in completions if not completion.token_ids]
        states += [self._prompt_ends[completion.prompt_key][None] for completion in beginners]
        rows = slots | {completion: len(slots) + index for index, completion in enumerate(beginners)}
        return required(self._model.head).logits(
            torch.cat(states)[self._model.tensor([rows[completion] for completion in completions])]
        )

    def history(self, completion: RunningCompletion) -> History:
        prompt, seen = completion.request.prompt_ids, completion.token_ids[:-1]
        if completion.prompt_key not in self._prompt_spans:
            self._prompt_spans[completion.prompt_key] = self._prompts.copy_of(completion.prompt_key, len(prompt))
        generated = [self._completions.copy_of(completion, len(seen))] if seen else []
        snapshots = self._prompt_snapshots.get(completion.prompt_key, [])
        if snapshots and seen:
            states = [stored[self._completions.slots[completion]].clone() for stored in self._completions.states]
            snapshots = [snapshots[0], Snapshot(len(prompt) + len(seen), states)]
        spans = [self._prompt_spans[completion.prompt_key], *generated]
        return History(np.array([*prompt, *seen], np.int32), spans, snapshots, self._routes.of_history(completion))

    def _chunks(self, prompts: dict[PromptKey, Ints]) -> Iterator[dict[PromptKey, Ints]]:
        least = _LEAST_HYBRID_TOKENS if self._model.mixing else 0
        sizes = (max(len(prompt), least) for prompt in prompts.values())
        totals = dict(zip(prompts, itertools.accumulate(sizes), strict=True))
        for _, keys in itertools.groupby(prompts, lambda key: totals[key] // _PREFILL_TOKENS):
            yield {key: prompts[key] for key in keys}

    def _prefill(
        self, prompts: dict[PromptKey, Ints], pattern: Prefill | Continuation, pasts: list[tuple[History, int]]
    ) -> None:
        forest, recurrence = pattern.forest, None
        stops = [node for path in forest.paths for node in (path[-1 - _REWRITTEN_TOKENS :][0], path[-1])]
        if self._model.mixing:
            before = zip(*(history.states_after(known) for history, known in pasts), strict=True)
            initial = list(map(torch.stack, before)) if pasts else None
            recurrence = ForkedRecurrence(forest.parents(), self._model.device, initial=initial, stops=stops)
        with self._routes.prefill(prompts, forest.paths, pasts):
            ends = self._model.hidden(pattern.token_ids, pattern.positions, pattern, recurrence)[pattern.ends]
        self._prompt_ends.update(zip(prompts, ends, strict=True))
        if recurrence:
            snapshots = [
                Snapshot(int(forest.positions[node]) + 1, [states[row].clone() for states in recurrence.states])
                for row, node in enumerate(stops)
            ]
            self._prompt_snapshots.update((key, snapshots[2 * row : 2 * row + 2]) for row, key in enumerate(prompts))

    def _fork_states(self, completions: Sequence[RunningCompletion]) -> None:
        slots = defaultdict[PromptKey, list[int]](list)
        for completion in completions:
            slots[completion.prompt_key].append(self._completions.slots[completion])
        for key, group in slots.items():
            self._completions.write_states(self._model.tensor(group), self._prompt_snapshots[key][-1].states)

    def _decode(self) -> Tensor:
        """Returns a hidden state for each completion, and perhaps spare ones after them."""
        if self._gpu:
            return self._gpu.decode()
        step = DecodeStep(self._model, self._prompts, self._completions)
        return self._model.hidden(step.token_ids, step.positions, step, RecurrentStep(self._completions.states))


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"
