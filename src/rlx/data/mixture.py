"""The tasks of several sources, interleaved evenly."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from rlx.data.tasks import TaskSet
from rlx.records import Task


def interleaved(place: int, weights: Sequence[float]) -> tuple[int, int]:
    """Which source has this place, and how many it had before. Its n-th task is due at time (n + 1/2) / share."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares, half = [weight / sum(exact) for weight in exact], Fraction(1, 2)
    counts = [math.floor(max(place - len(shares), 0) * share + half) for share in shares]  # a little before the place
    while True:
        source = min(range(len(shares)), key=lambda index: (counts[index] + half) / shares[index])
        if sum(counts) == place:
            return source, counts[source]
        counts[source] += 1


class Mixture:
    """By index it holds each task once, and any start of it has the sources in proportion. Training uses `weights`."""

    def __init__(self, sources: Mapping[str, TaskSet], weights: Mapping[str, float]) -> None:
        self._names, self.sets = list(sources), list(sources.values())
        self.weights = [weights[name] for name in sources]
        self.envs = set(sources)
        self.prompt_hashes = np.concatenate([tasks.prompt_hashes for tasks in self.sets])
        contents = [(name, tasks.fingerprint) for name, tasks in sources.items()]
        self.fingerprint = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return len(self.prompt_hashes)

    def __getitem__(self, position: int) -> Task:
        if not 0 <= position < len(self):
            raise IndexError(position)
        source, index = interleaved(position, list(map(len, self.sets)))
        return self.sets[source][index]

    def __str__(self) -> str:
        return "; ".join(f"{name}, {tasks}" for name, tasks in zip(self._names, self.sets, strict=True))


Tasks = TaskSet | Mixture
