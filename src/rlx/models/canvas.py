"""What a masked model sees in one pass. The sampler and the trainer both lay their passes out here."""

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
class View:
    """A prompt, and last a stretch of the canvas that has masks in it."""

    token_ids: Ints
    shift: int  # from a place on the canvas to its index here
    # Only under block-causal attention, where the finished blocks stand between those two:
    positions: Ints | None = None
    levels: Ints | None = None  # q sees k if k's is even and not above q's, or if the two are equal


@dataclass(frozen=True)
class Reading:
    """A pass that scores some of an answer's tokens."""

    view: View
    places: NDArray[np.intp]
    weights: NDArray[np.float32] | float = 1.0


@dataclass(frozen=True)
class Painter:
    diffusion: Diffusion
    mask_id: int
    max_seq_len: int

    def blank(self, prompt: Ints) -> Ints:
        """Its length does not depend on a request's own limit, which the trainer would not know."""
        return np.full(min(self.diffusion.canvas, self.max_seq_len - len(prompt)), self.mask_id, np.int32)

    def sampling_view(self, prompt: Ints, canvas: Ints, block: range) -> View:
        if not self.diffusion.block_causal:
            return View(np.concatenate([prompt, canvas]), len(prompt))
        return self._by_blocks(prompt, canvas[: block.start], canvas[block.start : block.stop], block.start)

    def readings(self, prompt: Ints, answer: Ints, wanted: NDArray[np.bool_], seed: int = 0) -> Iterator[Reading]:
        """Each wanted token is scored in at most one."""
        diffusion, whole = self.diffusion, self.blank(prompt)
        whole[: len(answer)] = answer
        wanted = np.pad(wanted, (0, len(whole) - len(answer)))
        if diffusion.scoring == "exact":
            yield from self._exact(prompt, whole, wanted)
            return
        # Seeded by the tokens, so that the sampler, the reference and every update see the same masks.
        content = xxh3_64_intdigest(prompt.tobytes() + answer.tobytes())
        random = np.random.RandomState(derive_seed(diffusion.seed, seed, content) % 2**32)
        if diffusion.scoring == "one_pass":
            prompt = np.where(random.rand(len(prompt)) < diffusion.prompt_mask, np.int32(self.mask_id), prompt)
            yield Reading(self._view(prompt, whole, np.ones(len(whole), bool)), np.flatnonzero(wanted))
            return
        weights = np.zeros(len(whole), np.float32)
        for block in diffusion.blocks(len(whole)) if diffusion.block_causal else [range(len(whole))]:
            count = math.ceil((1 - random.rand()) * len(block))  # t of the bound on the likelihood, whose weight is 1/t
            weights[random.choice(block, count, replace=False)] = len(block) / count
        places = np.flatnonzero(wanted & (weights > 0))
        yield Reading(self._view(prompt, whole, weights > 0), places, weights[places])

    def _exact(self, prompt: Ints, whole: Ints, wanted: NDArray[np.bool_]) -> Iterator[Reading]:
        """Each token as the left-to-right sampler saw it. Blocks that cannot see ahead step side by side."""
        diffusion, places = self.diffusion, np.arange(len(whole))
        by_block = [
            [(step, block.stop) for step in diffusion.steps(block) if wanted[step].any()]
            for block in diffusion.blocks(len(whole))
        ]
        if diffusion.block_causal:
            passes = [[own[n] for own in by_block if n < len(own)] for n in range(max(map(len, by_block)))]
        else:
            passes = [[(step, len(whole))] for own in by_block for step, _ in own]
        for steps in passes:
            hidden = np.any([(step.start <= places) & (places < stop) for step, stop in steps], 0)
            scored = np.array([place for step, _ in steps for place in step if wanted[place]])
            yield Reading(self._view(prompt, whole, hidden), scored)

    def _view(self, prompt: Ints, whole: Ints, hidden: NDArray[np.bool_]) -> View:
        noisy = np.where(hidden, np.int32(self.mask_id), whole)
        if not self.diffusion.block_causal:
            return View(np.concatenate([prompt, noisy]), len(prompt))
        return self._by_blocks(prompt, whole[: self.diffusion.blocks(len(whole))[-1].start], noisy, 0)

    def _by_blocks(self, prompt: Ints, finished: Ints, noisy: Ints, first: int) -> View:
        clean, open_ = np.arange(len(finished)), first + np.arange(len(noisy))
        size = self.diffusion.block_size
        return View(
            np.concatenate([prompt, finished, noisy]),
            len(prompt) + len(finished) - first,
            np.concatenate([np.arange(len(prompt)), len(prompt) + clean, len(prompt) + open_], dtype=np.int32),
            np.concatenate([0 * prompt, 2 * (clean // size) + 2, 2 * (open_ // size) + 1], dtype=np.int32),
        )
