"""Large arrays that go from one Ray actor to another without passing through the driver.

An actor marks an array of its result with `as_bulk`, and the driver finds a `Stored` in its place. The driver can
select rows of that, join it with others, and send it on. An actor that is sent it finds the array.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

T = TypeVar("T")
Array = TypeVar("Array", bound=np.ndarray)

_has_object_store = ContextVar("has_object_store", default=False)


class Stored:
    """This stands for an array in Ray's object store, which this process cannot read."""

    __slots__ = ()

    def __getitem__(self, rows: slice | np.ndarray) -> "Stored":
        return _Derived(operator.getitem, (self, rows))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        """Without this, numpy would wrap the object in an array."""
        _refuse_reading()

    def __iter__(self) -> NoReturn:
        """Without this, Python would select one row after another for ever."""
        _refuse_reading()


@dataclass(frozen=True, slots=True, eq=False)
class Bulk(Stored):
    """This is an array of an actor's result that is about to be left in the object store."""

    array: np.ndarray


@dataclass(frozen=True, slots=True, eq=False)
class _Derived(Stored):
    """This is the result of a function of stored arrays. It is computed where it is unpickled with those arrays."""

    function: Callable[..., np.ndarray]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return where_fetched, (self.function, *self.arguments)


@contextmanager
def answering_through_object_store() -> Iterator[None]:
    """A Ray actor runs each call in this block."""
    token = _has_object_store.set(True)
    try:
        yield
    finally:
        _has_object_store.reset(token)


def as_bulk(array: Array | Stored) -> Array | Stored:
    """Mark an array of a call's result to be left in the object store. Outside a Ray actor, it stays as it is."""
    return Bulk(array) if isinstance(array, np.ndarray) and _has_object_store.get() else array


def where_fetched(function: Callable[..., Array], *arguments: Any) -> Array | Stored:
    """Call the function now, or if an argument is stored, in each actor that is sent the result."""
    if any(isinstance(argument, Stored) for argument in arguments):
        return _Derived(function, arguments)
    return function(*arguments)


def concatenate(parts: Sequence[Array | Stored]) -> Array | Stored:
    return parts[0] if len(parts) == 1 else where_fetched(_concatenate, *parts)


def fetched(array: T | Stored) -> T:
    """Return an array that this process has made or was sent, and so can read."""
    if isinstance(array, Stored):
        _refuse_reading()
    return array


def _concatenate(*parts: np.ndarray) -> Any:
    return np.concatenate(parts)


def _refuse_reading() -> NoReturn:
    raise TypeError("This array is in Ray's object store, and only an actor that is sent it can read it.")
