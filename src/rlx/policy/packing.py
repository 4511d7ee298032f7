"""Splits samples into micro-batches under a token budget, keeping those that share a prefix together."""

from collections.abc import Sequence

from rlx.models.forest import common_prefix
from rlx.records import Ints


def pack(units: Sequence[Sequence[Ints]], budget: int, share: bool) -> list[list[int]]:
    """The indices of the units in each micro-batch. A unit is never split; one above the budget goes alone."""
    order = sorted(range(len(units)), key=lambda index: units[index][0].tobytes())
    sizes, overlaps = [], []  # a unit's tokens, and how many of them the unit before it brings already
    for place, index in enumerate(order):
        sequences = sorted(units[index], key=lambda sequence: sequence.tobytes())
        repeated = sum(map(common_prefix, sequences, sequences[1:])) if share else 0
        sizes.append(sum(map(len, sequences)) - repeated)
        overlaps.append(common_prefix(units[order[place - 1]][0], units[index][0]) if share and place else 0)

    batches, start = [], 0
    while start < len(order):
        end, tokens, cuts = start + 1, sizes[start], []
        while end < len(order) and tokens + sizes[end] - overlaps[end] <= budget:
            if 2 * tokens >= budget:
                cuts.append(end)
            tokens += sizes[end] - overlaps[end]
            end += 1
        if end < len(order):  # what is shared across a cut is computed twice, so cut where that is least
            end = min([end, *reversed(cuts)], key=overlaps.__getitem__)
        batches.append(order[start:end])
        start = end
    return batches
