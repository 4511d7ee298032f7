"""Who attends to whom, in the engine's three kinds of forward pass. Each writes its keys and values to the cache."""

import itertools
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rlx.generation.torch.answer import Answer
from rlx.generation.torch.cache import Cache
from rlx.generation.torch.history import History
from rlx.models.attention import LayerOptions, attend_masked, attend_part, bias_of, join_parts
from rlx.models.causal_lm import CausalLM
from rlx.models.forest import grow_forest
from rlx.records import Ints

PromptKey = tuple[int, bytes]

_QUERY_BLOCK = 1024


class Prefill:
    """New prompts, as a forest, so that what different prompts have in common is computed once too."""

    def __init__(self, model: CausalLM, cache: Cache[PromptKey], prompts: Mapping[PromptKey, Ints]) -> None:
        forest = grow_forest(list(prompts.values()))
        lengths = [len(path) for path in forest.paths]
        self.token_ids, self.positions, self._tree = model.inputs_of(forest)
        self.ends = model.tensor([path[-1] for path in forest.paths])
        self._cache, self._layers, self._size = cache, itertools.count(), (len(cache.slots), max(lengths))
        self._nodes = model.tensor(np.concatenate(forest.paths))
        self._slots = model.tensor(np.repeat([cache.slots[key] for key in prompts], lengths))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        stored = (tensor.transpose(0, 1)[self._nodes] for tensor in (key, value))
        self._cache.write(next(self._layers), self._slots, self.positions[self._nodes], self._size, *stored)
        return self._tree(query, key, value, options)


class Continuation:
    """Prompts whose beginning is an episode's history: only the tokens after that are computed."""

    def __init__(
        self,
        model: CausalLM,
        cache: Cache[PromptKey],
        prompts: Mapping[PromptKey, Ints],
        pasts: Mapping[PromptKey, tuple[History, int]],
    ) -> None:
        self._cache, self._layers = cache, itertools.count()
        self._rows = [(cache.slots[key], len(prompt), *pasts[key]) for key, prompt in prompts.items()]
        new = [np.arange(known, length) for _, length, _, known in self._rows]
        self._sizes = list(map(len, new))
        self.positions = model.tensor(np.concatenate(new))
        self.token_ids = model.tensor(np.concatenate(list(map(np.take, prompts.values(), new))))
        self.ends = model.tensor(np.cumsum(self._sizes) - 1)
        self._size = len(cache.slots), max(map(len, prompts.values()))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        layer, outputs = next(self._layers), []
        parts = query.split(self._sizes, 2), key.split(self._sizes, 1), value.split(self._sizes, 1)
        for (slot, length, history, known), queries, *new in zip(self._rows, *parts, strict=True):
            whole = [
                torch.cat([old, own.transpose(0, 1)]) for old, own in zip(history.layer(layer, known), new, strict=True)
            ]
            columns = torch.arange(length, device=query.device)
            self._cache.write(layer, torch.full_like(columns, slot), columns, self._size, *whole)
            keys, values = (tensor.transpose(0, 1) for tensor in whole)
            for rows, block in zip(columns[known:].split(_QUERY_BLOCK), queries.split(_QUERY_BLOCK, 2), strict=True):
                back = rows[:, None] - columns
                outputs.append(
                    attend_masked(block, keys, values, (back >= 0) & (back < (options.window or length)), options)
                )
        return torch.cat(outputs, 2)


def decode_rows(prompts: Cache[PromptKey], answers: Cache[Answer]) -> list[tuple[int, int, int, int]]:
    """For each slot of `answers`: its newest token, that token's position, its offset there, and its prompt's slot."""
    rows = []
    for answer in answers.slots:
        offset = len(answer.token_ids) - 1
        position = len(answer.request.prompt_ids) + offset
        rows.append((answer.token_ids[-1], position, offset, prompts.slots[answer.prompt_key]))
    return rows


class DecodeStep:
    """On a CPU, one new token of each answer: to its prompt in one product, to its own tokens in another."""

    def __init__(self, model: CausalLM, prompts: Cache[PromptKey], answers: Cache[Answer]) -> None:
        self._prompts, self._answers = prompts, answers
        rows, lengths = decode_rows(prompts, answers), [len(token_bytes) // 4 for _, token_bytes in prompts.slots]
        seats, taken = [], Counter[int]()  # the answers of a prompt are its seats
        for *_, prompt in rows:
            seats.append(taken[prompt])
            taken[prompt] += 1
        # Empty seats repeat answer 0, and their results are never read.
        seated = np.zeros((len(lengths), max(taken.values())), np.int64)
        seated[[prompt for *_, prompt in rows], seats] = range(len(rows))

        self.token_ids, self.positions, self._offsets, self._prompt_of = model.tensor(rows).T.contiguous()
        self._prompt_lengths, self._seated, self._seat_of = map(model.tensor, (lengths, seated, seats))
        self._slots = torch.arange(len(rows), device=model.device)
        self._prompt_size = len(lengths), max(lengths)
        self._answer_size = len(rows), int(self._offsets.max()) + 1
        self._layers, self._biases = itertools.count(), dict[int | None, tuple[Tensor, Tensor]]()

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        layer, (kv_heads, repeats, _, _) = next(self._layers), query.shape
        if options.window not in self._biases:
            self._biases[options.window] = self._bias(options.window, repeats)
        prompt_bias, answer_bias = self._biases[options.window]
        query = query.permute(2, 0, 1, 3)  # [answers, kv heads, repeats, dim]

        new = key.transpose(0, 1), value.transpose(0, 1)
        self._answers.write(layer, self._slots, self._offsets, self._answer_size, *new)
        own = attend_part(query, *self._answers.read(layer, self._answer_size), answer_bias, options)

        seated = query[self._seated].transpose(1, 2).flatten(2, 3)  # [prompts, kv heads, seats * repeats, dim]
        part = attend_part(seated, *self._prompts.read(layer, self._prompt_size), prompt_bias, options)
        output, weight = (tensor.unflatten(2, (-1, repeats))[self._prompt_of, :, self._seat_of] for tensor in part)

        sinks = None if options.sinks is None else options.sinks.view(kv_heads, repeats, 1)
        return join_parts([own, (output, weight)], sinks).permute(1, 2, 0, 3)

    def _bias(self, window: int | None, repeats: int) -> tuple[Tensor, Tensor]:
        in_prompt = torch.arange(self._prompt_size[1], device=self._slots.device)
        prompt = (in_prompt < self._prompt_lengths[:, None])[:, None]  # [prompts, 1, prompt tokens]
        back = self._offsets[:, None] - torch.arange(self._answer_size[1], device=self._slots.device)
        own = back >= 0  # [answers, answer tokens]
        if window:
            prompt = prompt & (
                self.positions[self._seated].repeat_interleave(repeats, 1)[..., None] - in_prompt < window
            )
            own &= back < window
        return bias_of(prompt)[:, None], bias_of(own)[:, None, None]
