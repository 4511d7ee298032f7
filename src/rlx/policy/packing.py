"""Splits samples between ranks and into micro-batches, keeping those that share a prefix together."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from rlx.models.forest import common_prefix
from rlx.records import Ints

_CHEAP_CUT = 0.04  # the share of a micro-batch that may be computed again in the next
_FIRST_BLOCK = 256  # tokens by which sequences are sorted at first


def pack(units: Sequence[Sequence[Ints]], budget: int, share: bool, limit: int = 0) -> list[list[int]]:
    """Returns the indices of the units in each micro-batch. A unit is the token sequences of one sample.

    A unit is never split, and one above the budget goes alone.

    A micro-batch may pass the budget, up to `limit`, where a cut would have a long prefix computed twice.
    """
    order, sizes, overlaps = _order_by_prefix(units, share)
    batches = []
    start = 0
    while start < len(order):
        end = start + 1
        tokens = sizes[start]
        cuts: list[int] = []
        while end < len(order):
            costly = overlaps[end] > _CHEAP_CUT * tokens and all(overlaps[cut] > _CHEAP_CUT * tokens for cut in cuts)
            if tokens + sizes[end] - overlaps[end] > (max(limit, budget) if costly else budget):
                break
            if 2 * tokens >= budget:
                cuts.append(end)
            tokens += sizes[end] - overlaps[end]
            end += 1
        if end < len(order):  # what is shared across a cut is computed twice, so cut where that is least
            end = min([end, *reversed(cuts)], key=overlaps.__getitem__)
        batches.append(order[start:end])
        start = end
    return batches


def balance(units: Sequence[Sequence[Ints]], parts: int, share: bool, hidden_size: int) -> list[list[int]]:
    """Returns the indices of the units in each of so many parts, which cost about the same. Some may be empty."""
    if parts == 1:
        return [list(range(len(units)))]

    def cost(tokens: Sequence[int]) -> np.ndarray:
        """Attention over n tokens costs as much as the matrices do when n is six times the hidden size."""
        return np.array(tokens, float) * (1 + np.array(tokens, float) / (6 * hidden_size))

    order, sizes, overlaps = _order_by_prefix(units, share)
    repeated = np.append(cost(overlaps), 0.0)  # what a cut before each unit adds
    before = np.append(0.0, np.cumsum(cost(sizes) - repeated[:-1]))  # the cost of all units before each
    relief = before - repeated  # how much less is left for the later parts, after a cut there

    def cuts_within(limit: float) -> list[int]:
        cuts = [0]
        for _ in range(parts):
            reach = np.searchsorted(before, relief[cuts[-1]] + limit, side="right")
            cuts.append(cuts[-1] + int(np.argmax(relief[cuts[-1] : max(int(reach), cuts[-1] + 1)])))
        return cuts

    low, high = 0.0, before[-1] + 1.0  # the slowest part decides, so search for the lowest limit that covers all
    while high - low > 1e-3 * high + 0.5:
        middle = (low + high) / 2
        if cuts_within(middle)[-1] == len(order):
            high = middle
        else:
            low = middle
    return [order[start:end] for start, end in itertools.pairwise([*cuts_within(high)[:-1], len(order)])]


def distinct_tokens(sequences: Sequence[Ints], share: bool) -> int:
    """Counts the tokens that a pass over these sequences runs over."""
    if len(sequences) == 1:
        return len(sequences[0])
    ordered = sorted(sequences, key=lambda sequence: sequence.tobytes())
    return sum(map(len, ordered)) - (sum(map(common_prefix, ordered, ordered[1:])) if share else 0)


def _order_by_prefix(units: Sequence[Sequence[Ints]], share: bool) -> tuple[list[int], list[int], list[int]]:
    """Orders the units so that those with a common prefix are neighbours.

    Returns that order, the number of tokens of each, and how many of those it shares with the one before.
    """
    order = _sorted_by_bytes([unit[0] for unit in units], list(range(len(units))))
    sizes, overlaps = [], []
    for position, index in enumerate(order):
        sizes.append(distinct_tokens(units[index], share))
        overlaps.append(common_prefix(units[order[position - 1]][0], units[index][0]) if share and position else 0)
    return order, sizes, overlaps


def _sorted_by_bytes(sequences: Sequence[Ints], indices: list[int], start: int = 0) -> list[int]:
    """Sort the indices by the bytes of their sequences, which agree before `start`.

    This reads a block at a time, and goes on only among those that tie, since whole keys would copy the entire batch.
    """
    ties = defaultdict(list)
    stop = 2 * start + _FIRST_BLOCK
    for index in indices:
        ties[sequences[index][start:stop].tobytes()].append(index)
    order = []
    for block in sorted(ties):
        order += _sorted_by_bytes(sequences, ties[block], stop) if block and len(ties[block]) > 1 else ties[block]
    return order
