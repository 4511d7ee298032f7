"""Token sequences laid out as a forest of their prefixes, each distinct prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlx.records import Ints

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Forest:
    """A `Forest` is a set of prefix trees, packed into one sequence of nodes so that shared prefixes are computed once.

    The nodes are in depth-first order. Node q may attend to node k exactly when k <= q < ends[k].
    """

    token_ids: Indices  # [nodes]
    positions: Indices  # [nodes], the depth of each
    ends: Indices  # [nodes], one past the last node of its subtree
    paths: list[Indices]  # for each sequence as given, the node of each of its tokens

    def __len__(self) -> int:
        return len(self.token_ids)

    def parents(self) -> Indices:
        """Return the parent of each node, and -1 for a root."""
        parents = np.full(len(self), -1)
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        return parents

    def padded(self, multiple: int) -> "Forest":
        """Appends lone nodes, which no sequence passes through, until `multiple` divides the length."""
        extra = -len(self) % multiple
        ends = np.concatenate([self.ends, len(self) + 1 + np.arange(extra)])
        return Forest(np.pad(self.token_ids, (0, extra)), np.pad(self.positions, (0, extra)), ends, self.paths)


def common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    different = first[:length] != second[:length]
    return int(different.argmax()) if different.any() else length


def grow_forest(sequences: Sequence[Ints], share: bool = True) -> Forest:
    """Packs the sequences into a forest. Without `share` each is a separate tree, which is plain sequence packing."""
    # Any lexicographic order is depth-first: a sequence shares with its predecessor all that it shares with any.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    token_ids, positions, ends = (np.empty(sum(map(len, sequences)), np.int64) for _ in range(3))
    paths: dict[int, Indices] = {}
    size = 0
    previous = np.empty(0, np.int32)  # the last sequence
    path = np.empty(0, np.int64)  # its nodes
    for index in order:
        sequence = sequences[index]
        shared = common_prefix(previous, sequence) if share else 0
        ends[path[shared:]] = size
        new = np.arange(size, size + len(sequence) - shared)
        token_ids[new], positions[new] = sequence[shared:], np.arange(shared, len(sequence))
        paths[index] = path = np.concatenate([path[:shared], new])
        size += len(new)
        previous = sequence
    ends[path] = size
    return Forest(token_ids[:size], positions[:size], ends[:size], [paths[index] for index in range(len(sequences))])
