"""Batched decoding in which a prompt is prefilled once, stored once and read once for all of its answers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from rlx.generation.torch.answer import Answer
from rlx.generation.torch.cache import Cache
from rlx.generation.torch.graphs import GpuDecoding
from rlx.generation.torch.history import History, Span
from rlx.generation.torch.patterns import Continuation, DecodeStep, Prefill, PromptKey
from rlx.models.causal_lm import CausalLM
from rlx.records import Ints

_PREFILL_TOKENS = 8192


class Decoder(Protocol):
    def next_logits(self, answers: Sequence[Answer]) -> Tensor:
        """[answers, vocabulary]. Each answer is new or has gained a token; those no longer listed are forgotten."""

    def history(self, answer: Answer) -> History | None:
        """What a later turn can build on, for an answer that has just drawn its last token."""


class SharedPromptDecoder:
    def __init__(self, model: CausalLM) -> None:
        self._model = model
        on_gpu = _is_gpu(model.device)
        self._prompts: Cache[PromptKey] = Cache(moves_rarely=on_gpu)
        self._answers: Cache[Answer] = Cache(moves_rarely=on_gpu)
        self._gpu = GpuDecoding(model, self._prompts, self._answers) if on_gpu else None
        self._prompt_ends: dict[PromptKey, Tensor] = {}  # the hidden state from which first tokens are drawn
        self._prompt_spans: dict[PromptKey, Span] = {}  # copied once for all the histories of a prompt

    def next_logits(self, answers: Sequence[Answer]) -> Tensor:
        prompts = {answer.prompt_key: answer.request.prompt_ids for answer in answers}
        self._prompt_ends = {key: state for key, state in self._prompt_ends.items() if key in prompts}
        self._prompt_spans = {key: span for key, span in self._prompt_spans.items() if key in prompts}
        pasts = {answer.prompt_key: answer.past for answer in answers if answer.past}
        new = self._prompts.assign(prompts)
        for chunk in _chunks({key: prompts[key] for key in new if key not in pasts}):
            self._prefill(chunk, Prefill(self._model, self._prompts, chunk))
        for chunk in _chunks({key: prompts[key] for key in new if key in pasts}):
            self._prefill(chunk, Continuation(self._model, self._prompts, chunk, pasts))
        for answer in answers:
            answer.past = None

        self._answers.assign(answer for answer in answers if answer.token_ids)
        slots = self._answers.slots
        states = [self._decode()[: len(slots)]] if slots else []
        beginners = [answer for answer in answers if not answer.token_ids]
        states += [self._prompt_ends[answer.prompt_key][None] for answer in beginners]
        rows = slots | {answer: len(slots) + index for index, answer in enumerate(beginners)}
        return self._model.head.logits(torch.cat(states)[self._model.tensor([rows[answer] for answer in answers])])

    def history(self, answer: Answer) -> History:
        prompt, seen = answer.request.prompt_ids, answer.token_ids[:-1]
        if answer.prompt_key not in self._prompt_spans:
            self._prompt_spans[answer.prompt_key] = self._prompts.copy_of(answer.prompt_key, len(prompt))
        own = [self._answers.copy_of(answer, len(seen))] if seen else []
        return History(np.array([*prompt, *seen], np.int32), [self._prompt_spans[answer.prompt_key], *own])

    def _prefill(self, prompts: dict[PromptKey, Ints], pattern: Prefill | Continuation) -> None:
        ends = self._model.hidden(pattern.token_ids, pattern.positions, pattern)[pattern.ends]
        self._prompt_ends.update(zip(prompts, ends, strict=True))

    def _decode(self) -> Tensor:
        """A row for each answer, and perhaps spare ones after them."""
        if self._gpu:
            return self._gpu.decode()
        step = DecodeStep(self._model, self._prompts, self._answers)
        return self._model.hidden(step.token_ids, step.positions, step)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def _chunks(prompts: dict[PromptKey, Ints]) -> Iterator[dict[PromptKey, Ints]]:
    totals = dict(zip(prompts, itertools.accumulate(map(len, prompts.values())), strict=True))
    for _, keys in itertools.groupby(prompts, lambda key: totals[key] // _PREFILL_TOKENS):
        yield {key: prompts[key] for key in keys}
