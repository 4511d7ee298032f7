"""Calls reasoning-gym's generators and scorers, in a process of its own, since both can spin without end."""

import contextlib
import decimal
import functools
import io
import json
import math
import pickle
import random
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx.envs.reasoning_gym.catalog import Settings
from rlx.envs.reasoning_gym.scoring import scorer_of
from rlx.errors import first_line
from rlx.process.limits import limit_memory_growth
from rlx.process.pool import KillablePool

BLOCK_SIZE = 100  # tasks from one seed; some data sets make all of theirs at once, and some limit their size
_MEMORY_FOR_A_CALL = 2**30  # bytes

# These data sets have many right answers and give none as `answer`, but keep one in their metadata.
_EXAMPLE_ANSWERS = {
    "graph_color": "possible_answer",
    "propositional_logic": "example_answer",
    "rubiks_cube": "example_correct_answer",
}
# These ask one task in several wordings, so their metadata and their answer tell tasks apart, and their text does not.
_REWORDED = ("bf", "calendar_arithmetic", "sentence_reordering", "simple_geometry")


@dataclass(frozen=True)
class Entry:
    """This is one generated task."""

    question: str
    identity: str  # the same for all wordings of a task
    reference: str | None
    pickled: bytes  # the library's complete entry, for its scorer; JSON would change tuples, fractions and integer keys


def library_pool(
    name: str, settings: Mapping[str, Settings], size: int, timeout: float, *, preload: bool = False
) -> KillablePool:
    """Return processes that each hold a `Library`.

    Some generators draw from sets, whose order follows the hash seed.
    """
    factory = functools.partial(Library, settings, preload)
    variables = {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    return KillablePool(name, factory, size, timeout, by_processor_time=True, variables=variables)


class Library:
    """This is reasoning-gym as a worker process holds it.

    It changes the process that it is in, so only `library_pool` builds one.
    """

    def __init__(self, settings: Mapping[str, Settings], preload: bool) -> None:
        """With `preload`, the scorers are built now, so that the first answer's time limit does not pay for that."""
        from reasoning_gym.factory import create_dataset

        def block(name: str, seed: int, size: int = BLOCK_SIZE) -> Any:
            with _isolated(seed):
                return create_dataset(name, seed=seed, size=size, **settings[name])

        self._block = functools.lru_cache(maxsize=1)(block)
        self._scorer = functools.cache(lambda name: scorer_of(name, block(name, 0, size=1)))
        if preload:
            for name in settings:
                self._scorer(name)
        limit_memory_growth(_MEMORY_FOR_A_CALL)

    def generate(self, name: str, seed: int, index: int) -> Entry | str:
        """Return the entry, or why there is none: some generators give up on some seeds."""
        try:
            block = self._block(name, seed)
            with _isolated(seed + index):
                entry = block[index]
        except Exception as error:
            return f"its generator raised {type(error).__name__}: {first_line(error):.200}"
        reference = entry["metadata"][_EXAMPLE_ANSWERS[name]] if name in _EXAMPLE_ANSWERS else entry["answer"]
        if not isinstance(reference, str | None):
            reference = json.dumps(reference)
        metadata = {key: value for key, value in entry["metadata"].items() if key not in ("source_index", "difficulty")}
        identity = repr((metadata, reference)) if name in _REWORDED else entry["question"]
        return Entry(entry["question"], identity, reference, pickle.dumps(entry))

    def score(self, name: str, pickled: bytes, answer: str) -> float | str:
        """Return the library's score, or why there is none: some scorers raise on an answer that they cannot parse."""
        entry = pickle.loads(pickled)
        scorer = self._scorer(name)
        try:
            with _isolated(0):
                score = scorer(answer, entry)
        except Exception as error:
            return f"{type(error).__name__}: {first_line(error):.200}"
        return score if math.isfinite(score) else f"the score is {score}"


@contextlib.contextmanager
def _isolated(seed: int) -> Iterator[None]:
    """Some data sets draw from the global generators, set the precision of decimals, or print."""
    random.seed(seed)
    np.random.seed(seed)
    with decimal.localcontext(), contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        yield
