"""The benchmarks within one validation set: its files, or the values of verl's `data_source` column."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

COLUMN = "data_source"
MAX_BENCHMARKS = 100  # with more, the column or the files stand for something else

Origin = tuple[str, str]  # a row's file and its data source, either of which may be empty


def benchmark_names(origins: Sequence[Origin]) -> list[str]:
    """Return the shortest names that tell these apart, as they may stand in the name of a metric."""
    files, sources = zip(*origins, strict=True)
    for names in (sources, files):
        if all(names) and len(set(names)) == len(origins):
            break
    else:
        names = tuple("_".join(part for part in origin if part) or "other" for origin in origins)
    return [re.sub(r"[^\w.-]+", "_", name) for name in names]


def in_proportion(groups: NDArray[np.intp]) -> NDArray[np.intp]:
    """Indices in an order that begins with one of each group, and whose every prefix has the groups in proportion."""
    due = np.zeros(len(groups))
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        due[members] = np.arange(len(members)) / len(members)
    return np.argsort(due, kind="stable")
