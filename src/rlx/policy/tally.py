"""For a batch that is worked through in parts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from rlx.records import Floats, Scores


class Tally:
    def __init__(self, samples: int) -> None:
        self._values: list[Floats] = [np.empty(0, np.float32)] * samples
        self._tokens, self._sums = 0, Counter[str]()

    def add(self, indices: Sequence[int], part: Scores) -> None:
        for index, row in zip(indices, part.values, strict=True):
            self._values[index] = row
        self._tokens += part.tokens_computed
        self._sums.update(part.sums)

    def scores(self) -> Scores:
        return Scores(self._values, self._tokens, dict(self._sums))


def most(counts: list[int]) -> list[int]:
    """Place by place, the highest of all ranks' counts."""
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, counts)
    return [max(own[i] for own in everyones if i < len(own)) for i in range(max(map(len, everyones)))]
