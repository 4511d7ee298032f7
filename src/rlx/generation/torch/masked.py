"""Decoding for a masked model: each pass fills some positions of each completion's canvas."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlx.config.diffusion import Diffusion
from rlx.generation.torch.running_completion import RunningCompletion
from rlx.models.canvas import ForwardInput, MaskBuilder
from rlx.models.head import ScoreRequest
from rlx.models.masked_lm import MaskedLM

# From logits, and the completion that each of their rows belongs to, a token id and its log-probability for each row.
Draw = Callable[[Tensor, list[RunningCompletion]], tuple[list[int], list[float]]]


class Canvas:
    """A `Canvas` is a masked model's completion in progress: mask tokens, which are filled in step by step."""

    def __init__(self, mask_builder: MaskBuilder, completion: RunningCompletion) -> None:
        self._mask_builder = mask_builder
        self._prompt = completion.request.prompt_ids
        self.token_ids = mask_builder.blank(self._prompt)
        diffusion = mask_builder.diffusion
        blocks = diffusion.blocks(len(self.token_ids))
        self._steps = deque((block, step) for block in blocks for step in diffusion.steps(block))
        self.filled: dict[int, tuple[int, float, int]] = {}  # by position: the token, its log-probability and version

    def inputs(self) -> ForwardInput:
        return self._mask_builder.sampling_input(self._prompt, self.token_ids, self._steps[0][0])

    def open_positions(self) -> NDArray[np.intp]:
        block, step = self._steps[0]
        candidates = block if self._mask_builder.diffusion.by_confidence else step
        return np.array([position for position in candidates if position not in self.filled])

    def fill(self, token_ids: Sequence[int], logprobs: Sequence[float], version: int) -> None:
        """Takes a draw for each open position, and keeps the most probable ones."""
        positions = self.open_positions()
        _, step = self._steps.popleft()
        for index in np.argsort(np.negative(logprobs), kind="stable")[: len(step)]:
            self.token_ids[positions[index]] = token_ids[index]
            self.filled[int(positions[index])] = token_ids[index], logprobs[index], version


class MaskedDecoder:
    """This decoder keeps a canvas for each running completion, and unmasks a step of each in one pass."""

    def __init__(self, model: MaskedLM, diffusion: Diffusion, tokenizer: Any, draw: Draw) -> None:
        self._model, self._diffusion, self._tokenizer, self._draw = model, diffusion, tokenizer, draw
        self._mask_builder = model.mask_builder(diffusion)
        self._canvases: dict[RunningCompletion, Canvas] = {}

    @torch.no_grad()
    def advance(self, completions: list[RunningCompletion], version: int) -> None:
        self._canvases = {
            completion: self._canvases.get(completion) or Canvas(self._mask_builder, completion)
            for completion in completions
        }
        passes = {
            completion: (canvas.inputs(), canvas.open_positions()) for completion, canvas in self._canvases.items()
        }
        for group, logits in self._logits(passes):
            owner_of_row = [completion for completion in group for _ in passes[completion][1]]
            token_ids, logprobs = self._draw(logits, owner_of_row)
            start = 0
            for completion in group:
                canvas = self._canvases[completion]
                end = start + len(passes[completion][1])
                canvas.fill(token_ids[start:end], logprobs[start:end], version)
                start = end
                # The completion grows from the left, and ends at its first end-of-sequence token.
                while not completion.finish_reason and len(completion.token_ids) in canvas.filled:
                    completion.append(*canvas.filled[len(completion.token_ids)], self._tokenizer)
        if self._diffusion.scoring == "one_pass":
            self._rescore([completion for completion in completions if completion.finish_reason])

    def _rescore(self, completions: list[RunningCompletion]) -> None:
        """Report what the trainer will compute, so that the gap and the importance weights compare like with like."""
        passes = {}
        for completion in completions:
            token_ids = np.array(completion.token_ids, np.int32)
            [scoring_pass] = self._mask_builder.scoring_passes(
                completion.request.prompt_ids, token_ids, np.ones(len(token_ids), bool)
            )
            passes[completion] = scoring_pass.inputs, scoring_pass.positions
        for group, logits in self._logits(passes):
            lengths = [len(completion.token_ids) for completion in group]
            for completion, rows in zip(group, logits.split(lengths), strict=True):
                temperature = completion.request.sampling.temperature or 1.0
                request = ScoreRequest(self._model.tensor(completion.token_ids), temperature)
                completion.logprobs = request.of_logits(rows).values.tolist()

    def _logits(
        self, passes: dict[RunningCompletion, tuple[ForwardInput, NDArray[np.intp]]]
    ) -> Iterator[tuple[list[RunningCompletion], Tensor]]:
        by_length = defaultdict(list)
        for completion, (inputs, _) in passes.items():
            by_length[len(inputs.token_ids)].append(completion)
        for group in by_length.values():
            batch, positions = zip(*(passes[completion] for completion in group), strict=True)
            yield group, self._model.logits(batch, positions)
