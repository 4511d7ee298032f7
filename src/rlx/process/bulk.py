"""Large values that go from one Ray actor to another without passing through the driver."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Bulk:
    """An actor wraps a part of its result in this, to leave that part in Ray's object store.

    The caller finds a `Stored` in its place.
    """

    value: Any


@dataclass(frozen=True, slots=True)
class Stored:
    """This stands for a value in the object store. An actor that is sent it finds the value in its place."""

    reference: Any  # Ray's, to a list of values
    index: int
