"""Who attends to whom, in the engine's three kinds of forward pass. Each writes its keys and values to the cache."""

import itertools
from collections import Counter
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from rlx.generation.torch.cache import KVCache
from rlx.generation.torch.history import History
from rlx.generation.torch.running_completion import RunningCompletion
from rlx.models.attention import LayerOptions, attend_masked, attend_part, bias_of, join_parts
from rlx.models.causal_lm import CausalLM
from rlx.models.forest import Forest, grow_forest
from rlx.records import Ints

PromptKey = tuple[int, bytes]

_QUERY_BLOCK = 1024


class Prefill:
    """This is the `Attend` for new prompts. They form a forest, so a prefix that they share is computed once."""

    def __init__(self, model: CausalLM, cache: KVCache[PromptKey], prompts: Mapping[PromptKey, Ints]) -> None:
        forest = grow_forest(list(prompts.values()))
        lengths = [len(path) for path in forest.paths]
        self.token_ids, self.positions, self._tree = model.inputs_of(forest)
        self.ends = model.tensor([path[-1] for path in forest.paths])
        self.forest = forest
        self._cache = cache
        self._layers = itertools.count()
        self._size = len(cache.slots), max(lengths)
        self._nodes = model.tensor(np.concatenate(forest.paths))
        self._slots = model.tensor(np.repeat([cache.slots[key] for key in prompts], lengths))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        stored = (tensor.transpose(0, 1)[self._nodes] for tensor in (key, value))
        self._cache.write(next(self._layers), self._slots, self.positions[self._nodes], self._size, *stored)
        return self._tree(query, key, value, options)


class Continuation:
    """This is the `Attend` for prompts that begin with an episode's history. Only the later tokens are computed."""

    def __init__(
        self,
        model: CausalLM,
        cache: KVCache[PromptKey],
        prompts: Mapping[PromptKey, Ints],
        pasts: Mapping[PromptKey, tuple[History, int]],
    ) -> None:
        self._cache = cache
        self._layers = itertools.count()
        self._rows = [(cache.slots[key], len(prompt), *pasts[key]) for key, prompt in prompts.items()]
        new = [np.arange(known, length) for _, length, _, known in self._rows]
        self._sizes = list(map(len, new))
        added = [prompt[positions] for prompt, positions in zip(prompts.values(), new, strict=True)]
        token_ids = np.concatenate(added, dtype=np.int64)
        ends = np.cumsum(self._sizes)
        paths = np.split(np.arange(len(token_ids)), ends[:-1])
        self.forest = Forest(token_ids, np.concatenate(new), ends.repeat(self._sizes), paths)  # of the new tokens
        self.token_ids, self.positions = model.tensor(token_ids), model.tensor(self.forest.positions)
        self.ends = model.tensor(ends - 1)
        self._size = len(cache.slots), max(map(len, prompts.values()))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        layer = next(self._layers)
        outputs = []
        parts = query.split(self._sizes, 2), key.split(self._sizes, 1), value.split(self._sizes, 1)
        for (slot, length, history, known), queries, *new in zip(self._rows, *parts, strict=True):
            old = history.layer(layer, known)
            joined = [torch.cat([cached, added.transpose(0, 1)]) for cached, added in zip(old, new, strict=True)]
            columns = torch.arange(length, device=query.device)
            self._cache.write(layer, torch.full_like(columns, slot), columns, self._size, *joined)
            keys, values = (tensor.transpose(0, 1) for tensor in joined)
            for rows, block in zip(columns[known:].split(_QUERY_BLOCK), queries.split(_QUERY_BLOCK, 2), strict=True):
                back = rows[:, None] - columns
                visible = (back >= 0) & (back < (options.window or length))
                outputs.append(attend_masked(block, keys, values, visible, options))
        return torch.cat(outputs, 2)


def decode_rows(
    prompts: KVCache[PromptKey], completions: KVCache[RunningCompletion]
) -> list[tuple[int, int, int, int]]:
    """Returns for each completion its newest token, that token's position and offset, and its prompt's slot."""
    rows = []
    for completion in completions.slots:
        offset = len(completion.token_ids) - 1
        position = len(completion.request.prompt_ids) + offset
        rows.append((completion.token_ids[-1], position, offset, prompts.slots[completion.prompt_key]))
    return rows


class DecodeStep:
    """This is the CPU's `Attend` for one new token of each completion.

    It attends to the prompts in one product and to the sampled tokens in another, and joins the two.
    """

    def __init__(self, model: CausalLM, prompts: KVCache[PromptKey], completions: KVCache[RunningCompletion]) -> None:
        self._prompts, self._completions = prompts, completions
        rows = decode_rows(prompts, completions)
        lengths = [len(token_bytes) // 4 for _, token_bytes in prompts.slots]
        group_sizes = Counter[int]()  # a group is the completions of one prompt
        indices_in_group = []
        for *_, prompt in rows:
            indices_in_group.append(group_sizes[prompt])
            group_sizes[prompt] += 1
        # [prompts, largest group]: the row of each member. Padding repeats row 0, and its results are never read.
        groups = np.zeros((len(lengths), max(group_sizes.values())), np.int64)
        groups[[prompt for *_, prompt in rows], indices_in_group] = range(len(rows))

        self.token_ids, self.positions, self._offsets, self._prompt_of = model.tensor(rows).T.contiguous()
        self._prompt_lengths = model.tensor(lengths)
        self._groups = model.tensor(groups)
        self._index_in_group = model.tensor(indices_in_group)
        self._slots = torch.arange(len(rows), device=model.device)
        self._prompt_size = len(lengths), max(lengths)
        self._completion_size = len(rows), int(self._offsets.max()) + 1
        self._layers = itertools.count()
        self._biases: dict[int | None, tuple[Tensor, Tensor]] = {}  # by sliding window

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        layer = next(self._layers)
        kv_heads, repeats = query.shape[:2]
        if options.window not in self._biases:
            self._biases[options.window] = self._bias(options.window, repeats)
        prompt_bias, completion_bias = self._biases[options.window]
        query = query.permute(2, 0, 1, 3)  # [completions, kv heads, repeats, dim]

        new = key.transpose(0, 1), value.transpose(0, 1)
        self._completions.write(layer, self._slots, self._offsets, self._completion_size, *new)
        in_completion = attend_part(
            query, *self._completions.read(layer, self._completion_size), completion_bias, options
        )

        grouped = query[self._groups].transpose(1, 2).flatten(2, 3)  # [prompts, kv heads, group * repeats, dim]
        part = attend_part(grouped, *self._prompts.read(layer, self._prompt_size), prompt_bias, options)
        output, weight = (
            tensor.unflatten(2, (-1, repeats))[self._prompt_of, :, self._index_in_group] for tensor in part
        )

        sinks = None if options.sinks is None else options.sinks.view(kv_heads, repeats, 1)
        return join_parts([in_completion, (output, weight)], sinks).permute(1, 2, 0, 3)

    def _bias(self, window: int | None, repeats: int) -> tuple[Tensor, Tensor]:
        in_prompt = torch.arange(self._prompt_size[1], device=self._slots.device)
        prompt = (in_prompt < self._prompt_lengths[:, None])[:, None]  # [prompts, 1, prompt tokens]
        back = self._offsets[:, None] - torch.arange(self._completion_size[1], device=self._slots.device)
        in_completion = back >= 0  # [completions, completion tokens]
        if window:
            query_positions = self.positions[self._groups].repeat_interleave(repeats, 1)
            prompt = prompt & (query_positions[..., None] - in_prompt < window)
            in_completion &= back < window
        return bias_of(prompt)[:, None], bias_of(in_completion)[:, None, None]
