"""A forest cut into runs of tokens, which a recurrence takes in padded batches, each from its parent's state."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rlx.models.forest import Indices

_PADDING_SHARE, _FREE_PADDING = 0.25, 128  # a batch may have so much padding, since each batch costs a call


@dataclass(frozen=True)
class Run:
    """A `Run` is a stretch of one path through the forest."""

    nodes: Indices
    level: int  # the number of runs before it on its path
    source: int  # the last node of the run before it, or its own root at level 0


@dataclass(frozen=True)
class RunBatch:
    """A `RunBatch` holds runs of one level and of similar length, the longest first."""

    runs: list[Run]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.runs), len(self.runs[0].nodes)

    def padded_nodes(self) -> Indices:
        """Return [runs, longest], with -1 after the end of each run."""
        nodes = np.full(self.shape, -1)
        for row, run in zip(nodes, self.runs, strict=True):
            row[: len(run.nodes)] = run.nodes
        return nodes


def cut_into_runs(parents: Indices, shortest_fork: float, stops: Sequence[int] = ()) -> list[list[RunBatch]]:
    """Return the batches of each level, for nodes in depth-first order whose roots have the parent -1.

    A run ends at a leaf, at a stop, or where the forest branches. One that would branch after fewer than
    `shortest_fork` tokens is repeated at the start of each branch instead, which saves a level.
    """
    children = np.bincount(parents[parents >= 0], minlength=len(parents))
    must_end = children == 0
    must_end[list(stops)] = True
    boundaries = np.flatnonzero(must_end | (children > 1)) + 1
    runs: list[Run] = []
    begun: dict[int, Run] = {}  # by node: the run that its children go on with
    for start, end in itertools.pairwise([0, *boundaries.tolist()]):
        before = begun[parents[start]] if parents[start] >= 0 else Run(parents[:0], 0, start)
        run = Run(np.append(before.nodes, np.arange(start, end)), before.level, before.source)
        if must_end[end - 1] or len(run.nodes) >= shortest_fork:
            runs.append(run)
            run = Run(parents[:0], run.level + 1, end - 1)
        begun[end - 1] = run
    runs.sort(key=lambda run: (run.level, -len(run.nodes)))
    return [list(_batches(list(level))) for _, level in itertools.groupby(runs, lambda run: run.level)]


def _batches(runs: list[Run]) -> Iterator[RunBatch]:
    first = tokens = 0
    for index, run in enumerate(runs):
        tokens += len(run.nodes)
        padded = (index - first + 1) * len(runs[first].nodes)
        if padded > (1 + _PADDING_SHARE) * tokens + _FREE_PADDING:
            yield RunBatch(runs[first:index])
            first, tokens = index, len(run.nodes)
    yield RunBatch(runs[first:])
