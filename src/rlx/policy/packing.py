"""Splits samples into micro-batches under a token budget, keeping those that share a prefix together."""

from collections.abc import Sequence

from rlx.models.forest import common_prefix
from rlx.records import Ints

_CHEAP_CUT = 0.04  # the share of a micro-batch that may be computed again in the next


def pack(units: Sequence[Sequence[Ints]], budget: int, share: bool, limit: int = 0) -> list[list[int]]:
    """The indices of the units in each micro-batch. A unit is never split; one above the budget goes alone.

    A micro-batch may pass the budget, up to `limit`, where a cut would have a long prefix computed twice.
    """
    order = sorted(range(len(units)), key=lambda index: units[index][0].tobytes())
    sizes, overlaps = [], []  # a unit's tokens, and how many of them the unit before it brings already
    for place, index in enumerate(order):
        sequences = sorted(units[index], key=lambda sequence: sequence.tobytes())
        repeated = sum(map(common_prefix, sequences, sequences[1:])) if share else 0
        sizes.append(sum(map(len, sequences)) - repeated)
        overlaps.append(common_prefix(units[order[place - 1]][0], units[index][0]) if share and place else 0)

    batches, start = [], 0
    while start < len(order):
        end, tokens = start + 1, sizes[start]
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
