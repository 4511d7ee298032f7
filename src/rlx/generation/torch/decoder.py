"""Batched decoding in which a prompt is prefilled once, stored once and read once for all of its answers."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlx.generation.torch.answer import Answer
from rlx.generation.torch.cache import Cache
from rlx.models.attention import LayerOptions, attend_part, bias_of, join_parts
from rlx.models.causal_lm import CausalLM
from rlx.models.forest import grow_forest

PromptKey = tuple[int, bytes]

_PREFILL_TOKENS = 8192


class Decoder(Protocol):
    def next_logits(self, answers: Sequence[Answer]) -> Tensor:
        """[answers, vocabulary]. Each answer is new or has gained a token; those no longer listed are forgotten."""


class SharedPromptDecoder:
    def __init__(self, model: CausalLM) -> None:
        self._model = model
        self._prompts: Cache[PromptKey] = Cache()
        self._answers: Cache[Answer] = Cache()
        self._prompt_ends: dict[PromptKey, Tensor] = {}  # the hidden state from which first tokens are drawn

    def next_logits(self, answers: Sequence[Answer]) -> Tensor:
        prompts = {answer.prompt_key: answer.request.prompt_ids for answer in answers}
        self._prompt_ends = {key: state for key, state in self._prompt_ends.items() if key in prompts}
        new = self._prompts.assign(prompts)
        totals = dict(zip(new, itertools.accumulate(len(prompts[key]) for key in new), strict=True))
        for _, chunk in itertools.groupby(new, lambda key: totals[key] // _PREFILL_TOKENS):
            self._prefill({key: prompts[key] for key in chunk})

        self._answers.assign(answer for answer in answers if answer.token_ids)
        states = dict(zip(self._answers.slots, self._decode(), strict=True)) if self._answers.slots else {}
        rows = [states[answer] if answer.token_ids else self._prompt_ends[answer.prompt_key] for answer in answers]
        return self._model.head.logits(torch.stack(rows))

    def _prefill(self, prompts: dict[PromptKey, np.ndarray]) -> None:
        """As a forest, so that what different prompts have in common is computed once too."""
        model, forest = self._model, grow_forest(list(prompts.values()))
        token_ids, positions, tree = model.inputs_of(forest)
        lengths = [len(path) for path in forest.paths]
        nodes = model.tensor(np.concatenate(forest.paths))
        slots = model.tensor(np.repeat([self._prompts.slots[key] for key in prompts], lengths))
        layers = itertools.count()

        def attend(query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
            stored = (tensor.transpose(0, 1)[nodes] for tensor in (key, value))
            self._prompts.write(next(layers), slots, positions[nodes], max(lengths), *stored)
            return tree(query, key, value, options)

        ends = model.hidden(token_ids, positions, attend)[model.tensor([path[-1] for path in forest.paths])]
        self._prompt_ends.update(zip(prompts, ends, strict=True))

    def _decode(self) -> Tensor:
        step = _DecodeStep(self._model, self._prompts, self._answers)
        token_ids = self._model.tensor([answer.token_ids[-1] for answer in self._answers.slots])
        return self._model.hidden(token_ids, step.positions, step)


class _DecodeStep:
    """An `Attend` for one new token of each answer: to its prompt in one product, to its own tokens in another."""

    def __init__(self, model: CausalLM, prompts: Cache[PromptKey], answers: Cache[Answer]) -> None:
        self._prompts, self._answers = prompts, answers
        self._layers = itertools.count()
        self._biases: dict[int | None, tuple[Tensor, Tensor]] = {}

        # The answers of a prompt are its seats. Empty seats repeat answer 0, and their results are never read.
        seats, taken = [], Counter[int]()
        for answer in answers.slots:
            prompt = prompts.slots[answer.prompt_key]
            seats.append((prompt, taken[prompt]))
            taken[prompt] += 1
        self._prompt_of, self._seat_of = model.tensor(seats).T
        self._slots = model.tensor(range(len(seats)))
        self._seated = model.tensor(np.zeros((len(prompts.slots), max(taken.values()))))
        self._seated[self._prompt_of, self._seat_of] = self._slots

        prompt_lengths = [len(token_bytes) // 4 for _, token_bytes in prompts.slots]
        offsets = [len(answer.token_ids) - 1 for answer in answers.slots]
        self._prompt_lengths, self._offsets = model.tensor(prompt_lengths), model.tensor(offsets)
        self._prompt_width, self._answer_width = max(prompt_lengths), max(offsets) + 1
        self.positions = self._prompt_lengths[self._prompt_of] + self._offsets

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        layer, (kv_heads, repeats, _, _) = next(self._layers), query.shape
        if options.window not in self._biases:
            self._biases[options.window] = self._bias(options.window, repeats)
        prompt_bias, answer_bias = self._biases[options.window]
        query = query.permute(2, 0, 1, 3)  # [answers, kv heads, repeats, dim]

        new = key.transpose(0, 1), value.transpose(0, 1)
        self._answers.write(layer, self._slots, self._offsets, self._answer_width, *new)
        own = attend_part(query, *self._answers.read(layer, self._answer_width), answer_bias, options)

        seated = query[self._seated].transpose(1, 2).flatten(2, 3)  # [prompts, kv heads, seats * repeats, dim]
        part = attend_part(seated, *self._prompts.read(layer, self._prompt_width), prompt_bias, options)
        output, weight = (tensor.unflatten(2, (-1, repeats))[self._prompt_of, :, self._seat_of] for tensor in part)

        sinks = None if options.sinks is None else options.sinks.view(kv_heads, repeats, 1)
        return join_parts([own, (output, weight)], sinks).permute(1, 2, 0, 3)

    def _bias(self, window: int | None, repeats: int) -> tuple[Tensor, Tensor]:
        in_prompt = torch.arange(self._prompt_width, device=self._slots.device)
        prompt = (in_prompt < self._prompt_lengths[:, None])[:, None]  # [prompts, 1, prompt tokens]
        back = self._offsets[:, None] - torch.arange(self._answer_width, device=self._slots.device)
        own = back >= 0  # [answers, answer tokens]
        if window:
            prompt = prompt & (
                self.positions[self._seated].repeat_interleave(repeats, 1)[..., None] - in_prompt < window
            )
            own &= back < window
        return bias_of(prompt)[:, None], bias_of(own)[:, None, None]
