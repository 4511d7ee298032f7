"""Decoding for a masked model: each pass fills some places of each answer's canvas."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlx.config.diffusion import Diffusion
from rlx.generation.torch.answer import Answer
from rlx.models.canvas import Painter, View
from rlx.models.head import Query
from rlx.models.masked_lm import MaskedLM

# From logits, and the answer that each of their rows belongs to, a token id and its log-probability for each row.
Draw = Callable[[Tensor, list[Answer]], tuple[list[int], list[float]]]


class Canvas:
    def __init__(self, painter: Painter, answer: Answer) -> None:
        self._painter, self._prompt, diffusion = painter, answer.request.prompt_ids, painter.diffusion
        self.token_ids = painter.blank(self._prompt)
        self._steps = deque(
            (own, step) for own in diffusion.blocks(len(self.token_ids)) for step in diffusion.steps(own)
        )
        self.filled: dict[int, tuple[int, float, int]] = {}  # by place: the token, its log-probability and version

    def view(self) -> View:
        return self._painter.sampling_view(self._prompt, self.token_ids, self._steps[0][0])

    def open_places(self) -> NDArray[np.intp]:
        block, step = self._steps[0]
        return np.array([n for n in (block if self._painter.diffusion.by_confidence else step) if n not in self.filled])

    def fill(self, token_ids: Sequence[int], logprobs: Sequence[float], version: int) -> None:
        """From a draw for each open place, keep the likeliest."""
        places, (_, step) = self.open_places(), self._steps.popleft()
        for n in np.argsort(np.negative(logprobs), kind="stable")[: len(step)]:
            self.token_ids[places[n]] = token_ids[n]
            self.filled[int(places[n])] = token_ids[n], logprobs[n], version


class MaskedDecoder:
    """This decoder keeps a canvas for each running answer, and unmasks a step of each in one pass."""

    def __init__(self, model: MaskedLM, diffusion: Diffusion, tokenizer: Any, draw: Draw) -> None:
        self._model, self._diffusion, self._tokenizer, self._draw = model, diffusion, tokenizer, draw
        self._painter = model.painter(diffusion)
        self._canvases: dict[Answer, Canvas] = {}

    @torch.no_grad()
    def advance(self, answers: list[Answer], version: int) -> None:
        self._canvases = {answer: self._canvases.get(answer) or Canvas(self._painter, answer) for answer in answers}
        passes = {answer: (canvas.view(), canvas.open_places()) for answer, canvas in self._canvases.items()}
        for group, logits in self._logits(passes):
            token_ids, logprobs = self._draw(logits, [answer for answer in group for _ in passes[answer][1]])
            start = 0
            for answer in group:
                canvas, own = self._canvases[answer], slice(start, start := start + len(passes[answer][1]))
                canvas.fill(token_ids[own], logprobs[own], version)
                while not answer.reason and len(answer.token_ids) in canvas.filled:  # it ends at its first end mark
                    answer.append(*canvas.filled[len(answer.token_ids)], self._tokenizer)
        if self._diffusion.scoring == "one_pass":
            self._rescore([answer for answer in answers if answer.reason])

    def _rescore(self, answers: list[Answer]) -> None:
        """Report what the trainer will compute, so that the gap and the importance weights compare like with like."""
        passes = {}
        for answer in answers:
            token_ids = np.array(answer.token_ids, np.int32)
            [reading] = self._painter.readings(answer.request.prompt_ids, token_ids, np.ones(len(token_ids), bool))
            passes[answer] = reading.view, reading.places
        for group, logits in self._logits(passes):
            for answer, own in zip(group, logits.split([len(answer.token_ids) for answer in group]), strict=True):
                query = Query(self._model.tensor(answer.token_ids), answer.request.sampling.temperature or 1.0)
                answer.logprobs = query.of_logits(own).values.tolist()

    def _logits(self, passes: dict[Answer, tuple[View, NDArray[np.intp]]]) -> Iterator[tuple[list[Answer], Tensor]]:
        by_length = defaultdict(list)
        for answer, (view, _) in passes.items():
            by_length[len(view.token_ids)].append(answer)
        for group in by_length.values():
            yield group, self._model.logits([passes[own][0] for own in group], [passes[own][1] for own in group])
