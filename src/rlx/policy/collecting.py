"""Helpers for a batch that is worked through in parts, by several ranks or in several micro-batches."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch.distributed as dist

from rlx.bulk import Stored
from rlx.records import Floats, Ints, Scores
from rlx.routes import RouterStats


class ScoreCollector:
    """A collector puts the scores of a batch's parts back into the order of its samples, and adds up their figures."""

    def __init__(self, samples: int, top_k: int) -> None:
        # A sample that has nothing to score is in no part, and keeps these empty arrays.
        self._values: list[Floats] = [np.empty(0, np.float32)] * samples
        self._top_k = top_k
        self._top_k_ids: list[Ints | Stored] = [np.empty((0, top_k), np.int32)] * samples
        self._top_k_logprobs: list[Floats | Stored] = [np.empty((0, top_k), np.float32)] * samples
        self._kept_logprobs: dict[int, Floats] = {}
        self._tokens = 0
        self._sums = Counter[str]()
        self._router_stats: RouterStats | None = None

    def add(self, indices: Sequence[int], part: Scores) -> None:
        for index, values in zip(indices, part.values, strict=True):
            self._values[index] = values
        if self._top_k:
            for index, ids, logprobs in zip(indices, part.top_k_ids or [], part.top_k_logprobs or [], strict=True):
                self._top_k_ids[index], self._top_k_logprobs[index] = ids, logprobs
        if part.kept_logprobs is not None:
            self._kept_logprobs.update(zip(indices, part.kept_logprobs, strict=True))
        self._tokens += part.tokens_computed
        self._sums.update(part.sums)
        self._router_stats = RouterStats.total([self._router_stats, part.router_stats])

    def scores(self) -> Scores:
        kept = None
        if self._kept_logprobs:
            kept = [self._kept_logprobs.get(index, np.empty(0, np.float32)) for index in range(len(self._values))]
        ids, logprobs = (self._top_k_ids, self._top_k_logprobs) if self._top_k else (None, None)
        return Scores(self._values, self._tokens, dict(self._sums), ids, kept, self._router_stats, logprobs)


def max_over_ranks(counts: list[int]) -> list[int]:
    """Returns the highest of all ranks' counts at each index. The ranks' lists may differ in length."""
    counts_by_rank: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(counts_by_rank, counts)
    return [max(column) for column in zip_longest(*counts_by_rank, fillvalue=0)]
