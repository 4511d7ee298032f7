"""The tasks of several sources, interleaved evenly."""

import copy
import hashlib
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Self

import numpy as np

from rlx.data.tasks import TaskSet
from rlx.records import Task


def interleaved(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """Return the source at this position, and how many tasks it had before.

    Its n-th is due at time (n + 1/2) / share.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    half = Fraction(1, 2)
    # Start from the counts a little before the position, and step on from there.
    counts = [math.floor(max(position - len(shares), 0) * share + half) for share in shares]
    while True:
        source = min(range(len(shares)), key=lambda index: (counts[index] + half) / shares[index])
        if sum(counts) == position:
            return source, counts[source]
        counts[source] += 1


class Mixture:
    """A mixture is the tasks of several sources. Training draws from them by `weights`.

    By index it holds each task once, and any prefix of it has the sources in proportion to their sizes.
    """

    def __init__(
        self, sources: Mapping[str, TaskSet], weights: Mapping[str, float], max_prompts: int | None = None
    ) -> None:
        """The first `max_prompts` tasks include one of each source, however small it is."""
        self.names, self.sets = list(sources), list(sources.values())
        self.weights = [weights[name] for name in sources]
        self.envs = {env for name, tasks in sources.items() for env in ([name] if name else tasks.envs)}
        self._swapped = _swaps(list(map(len, self.sets)), max_prompts) if max_prompts else {}
        self.prompt_hashes = np.concatenate([tasks.prompt_hashes for tasks in self.sets])
        contents = [(name, tasks.fingerprint) for name, tasks in sources.items()]
        self.fingerprint = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    def with_sets(self, sets: Sequence[TaskSet]) -> Self:
        """Return the same mixture, of copies of its sets."""
        mixture = copy.copy(self)
        mixture.sets = list(sets)
        return mixture

    def __len__(self) -> int:
        return len(self.prompt_hashes)

    def __getitem__(self, position: int) -> Task:
        if not 0 <= position < len(self):
            raise IndexError(position)
        source, index = interleaved(self._swapped.get(position, position), list(map(len, self.sets)))
        return self.sets[source][index]


def _swaps(sizes: list[int], limit: int) -> dict[int, int]:
    """Exchanges of positions that bring each source's first task within the limit, at the cost of the last there."""
    firsts = [_first_position(source, sizes) for source in range(len(sizes))]
    spare = (position for position in reversed(range(limit)) if position not in firsts)
    swaps = dict(zip([position for position in firsts if position >= limit], spare, strict=False))
    return swaps | {inside: outside for outside, inside in swaps.items()}


def _first_position(source: int, sizes: list[int]) -> int:
    """Return how many tasks are due before this source's first.

    Of two that are due at once, the earlier source's leads.
    """
    position = 0
    for other, size in enumerate(sizes):
        due = Fraction(size, 2 * sizes[source]) - Fraction(1, 2)  # the other's count at that time
        position += math.floor(due) + 1 if other < source else math.ceil(due)
    return position


Tasks = TaskSet | Mixture
