"""The inputs of a masked model's forward passes, which the sampler and the trainer both build here.

The canvas is the span after the prompt that starts as mask tokens and becomes the answer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from rlx.config.diffusion import Diffusion
from rlx.records import Ints
from rlx.seeds import derive_seed


@dataclass(frozen=True)
class ForwardInput:
    """This is the input of one forward pass: a prompt, and at the end a part of the canvas that has masks in it."""

    token_ids: Ints
    shift: int  # from a position on the canvas to its index here
    # Only under block-causal attention, where the finished blocks stand between those two:
    position_ids: Ints | None = None
    levels: Ints | None = None  # a query sees a key of its level, and one of any lower even level


@dataclass(frozen=True)
class ScoringPass:
    """This is a forward pass that scores the tokens at some positions of the canvas."""

    inputs: ForwardInput
    positions: NDArray[np.intp]
    weights: NDArray[np.float32] | float = 1.0


@dataclass(frozen=True)
class MaskBuilder:
    """A `MaskBuilder` decides which tokens are masked in each forward pass, for sampling and for scoring."""

    diffusion: Diffusion
    mask_id: int
    max_seq_len: int

    def blank(self, prompt: Ints) -> Ints:
        """Returns a canvas of masks. Its length ignores a request's limit, which the trainer would not know."""
        return np.full(min(self.diffusion.canvas, self.max_seq_len - len(prompt)), self.mask_id, np.int32)

    def sampling_input(self, prompt: Ints, canvas: Ints, block: range) -> ForwardInput:
        if not self.diffusion.block_causal:
            return ForwardInput(np.concatenate([prompt, canvas]), len(prompt))
        return self._by_blocks(prompt, canvas[: block.start], canvas[block.start : block.stop], block.start)

    def scoring_passes(
        self, prompt: Ints, answer: Ints, wanted: NDArray[np.bool_], seed: int = 0
    ) -> Iterator[ScoringPass]:
        """Yields the passes that score an answer. Each wanted token is scored in at most one."""
        diffusion = self.diffusion
        canvas = self.blank(prompt)
        canvas[: len(answer)] = answer
        wanted = np.pad(wanted, (0, len(canvas) - len(answer)))
        if diffusion.scoring == "exact":
            yield from self._exact(prompt, canvas, wanted)
            return
        # Seeded by the tokens, so that the sampler, the reference and every update see the same masks.
        content = xxh3_64_intdigest(prompt.tobytes() + answer.tobytes())
        random = np.random.RandomState(derive_seed(diffusion.seed, seed, content) % 2**32)
        if diffusion.scoring == "one_pass":
            prompt = np.where(random.rand(len(prompt)) < diffusion.prompt_mask, np.int32(self.mask_id), prompt)
            yield ScoringPass(self._with_masks(prompt, canvas, np.ones(len(canvas), bool)), np.flatnonzero(wanted))
            return
        weights = np.zeros(len(canvas), np.float32)
        for block in diffusion.blocks(len(canvas)) if diffusion.block_causal else [range(len(canvas))]:
            count = math.ceil((1 - random.rand()) * len(block))  # t of the bound on the likelihood, whose weight is 1/t
            weights[random.choice(block, count, replace=False)] = len(block) / count
        positions = np.flatnonzero(wanted & (weights > 0))
        yield ScoringPass(self._with_masks(prompt, canvas, weights > 0), positions, weights[positions])

    def _exact(self, prompt: Ints, canvas: Ints, wanted: NDArray[np.bool_]) -> Iterator[ScoringPass]:
        """Scores each token as the left-to-right sampler saw it. Blocks that cannot see ahead share their passes."""
        diffusion = self.diffusion
        positions = np.arange(len(canvas))
        # For each block, its steps that score a wanted token, each with the end of what is masked during that step.
        by_block = [
            [(step, block.stop) for step in diffusion.steps(block) if wanted[step].any()]
            for block in diffusion.blocks(len(canvas))
        ]
        if diffusion.block_causal:
            most_steps = max(map(len, by_block))
            passes = [[steps[number] for steps in by_block if number < len(steps)] for number in range(most_steps)]
        else:
            passes = [[(step, len(canvas))] for steps in by_block for step, _ in steps]
        for steps in passes:
            is_masked = np.any([(step.start <= positions) & (positions < stop) for step, stop in steps], 0)
            scored = np.array([position for step, _ in steps for position in step if wanted[position]])
            yield ScoringPass(self._with_masks(prompt, canvas, is_masked), scored)

    def _with_masks(self, prompt: Ints, canvas: Ints, is_masked: NDArray[np.bool_]) -> ForwardInput:
        noisy = np.where(is_masked, np.int32(self.mask_id), canvas)
        if not self.diffusion.block_causal:
            return ForwardInput(np.concatenate([prompt, noisy]), len(prompt))
        return self._by_blocks(prompt, canvas[: self.diffusion.blocks(len(canvas))[-1].start], noisy, 0)

    def _by_blocks(self, prompt: Ints, finished: Ints, noisy: Ints, first: int) -> ForwardInput:
        clean = np.arange(len(finished))
        unfinished = first + np.arange(len(noisy))
        size = self.diffusion.block_size
        return ForwardInput(
            np.concatenate([prompt, finished, noisy]),
            len(prompt) + len(finished) - first,
            np.concatenate([np.arange(len(prompt)), len(prompt) + clean, len(prompt) + unfinished], dtype=np.int32),
            np.concatenate(
                [np.zeros_like(prompt), 2 * (clean // size) + 2, 2 * (unfinished // size) + 1], dtype=np.int32
            ),
        )
