"""The functions, environments and rows that `rlx.train` was given as objects.

A config holds only text, so each object gets a dotted path, such as rlx.given.reward, under which `locate` finds it.
"""

import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle

from rlx.errors import UserError, first_line
from rlx.process.user_modules import imported_sources

_PREFIX = "rlx.given."


@dataclass(frozen=True)
class GivenObject:
    """This is an object from a Python call, with what a resume compares of it."""

    value: Any
    settings: Mapping[str, str]  # its code and the variables that it reads, as they were when the call began
    user_class: type | None = None  # where `value` hands out an environment, the class of that


_objects: dict[str, GivenObject] = {}  # by path, while a call lasts


def path_for(name: str) -> str:
    return _PREFIX + name


def is_given(path: str) -> bool:
    return path.startswith(_PREFIX)


@contextmanager
def providing(objects: Mapping[str, GivenObject]) -> Iterator[None]:
    """Within the block, `find` knows these objects by their paths."""
    _objects.update(objects)
    try:
        yield
    finally:
        _objects.clear()


def provided() -> dict[str, GivenObject]:
    return dict(_objects)


def find(path: str, key: str) -> Any:
    if path not in _objects:
        raise UserError(
            f"{key}={path} stands for an object that was passed to rlx.train or rlx.evaluate. Pass it again in such "
            "a call, or name a function or a file in its place."
        )
    return _objects[path].value


def holds(definition: object) -> bool:
    """Return whether this function or class was given. A resume then compares it alone, and not its whole module."""
    return any(definition is each.value or definition is each.user_class for each in _objects.values())


def settings() -> dict[str, str]:
    """Return what a resume compares of all the objects."""
    return {name: value for each in _objects.values() for name, value in each.settings.items()}


def pickled(value: Any, subject: str, destination: str) -> bytes:
    """Pickle lambdas and closures too. The user's modules go along, since the receiver may not find them."""
    already_by_value = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as registered:
        for name in imported_sources(already_by_value):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            registered.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        try:
            return cloudpickle.dumps(value)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise UserError(
                f"{subject} cannot be sent to {destination}: {first_line(error)}. Have it open files, locks and "
                "connections when it is called, or put it in a module and pass its dotted path."
            ) from None
