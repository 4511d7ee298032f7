"""Describes a function or an environment for the resume check: by its code, and by the variables that it reads.

The module that defines it cannot serve, since that is a notebook, or a script that also says how long to train.
"""

import dis
import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from rlx.config.fingerprints import comparable, digest
from rlx.process.imports import module_hashes
from rlx.process.user_modules import is_user_source


@dataclass(frozen=True)
class _Variable:
    """This is a variable's description, with the instances, closures or modules that hold a variable of its name."""

    text: str
    owners: tuple[object, ...] = field(default=(), compare=False)

    def key(self, name: str) -> tuple[object, ...]:
        return name, self.text, *map(id, self.owners)


# What a run itself does to a variable, such as a list that a callback appends to, is no change by the user. For the
# next call in this process, this maps a variable as a run left it to its description from before, if it had one.
# The variable is kept too, so that no other object gets the id of its owner.
_before_run: dict[tuple[object, ...], tuple[str | None, _Variable]] = {}


@contextmanager
def describing(objects: Mapping[str, Any]) -> Iterator[dict[str, dict[str, str]]]:
    """Yield the description of each object, by its path, for a block in which a run uses the objects."""
    before = {path: describe(path, value) for path, value in objects.items()}
    try:
        yield before
    finally:
        for path, value in objects.items():
            for name, variable in _variables(path, value).items():
                if variable.text != (first := before[path].get(name)):
                    _before_run[variable.key(name)] = first, variable


def describe(path: str, value: Any) -> dict[str, str]:
    """Return a text for the object's code, and one for each variable. A number is shown, and all else is a digest."""
    described = {}
    for name, variable in _variables(path, value).items():
        text, _ = _before_run.get(variable.key(name), (variable.text, variable))
        if text is not None:
            described[name] = text
    return described


def _variables(path: str, value: Any) -> dict[str, _Variable]:
    walker = _Walker()
    outline = walker.outline(value, name_attributes=True)
    walker.note_settings_that_are_read()
    variables = {f"{path}, its code": _Variable(digest(repr(outline)), (value,))}
    for name, outlines in walker.variables.items():
        is_number = len(outlines) == 1 and isinstance(outlines[0], int | float | None)
        text = str(outlines[0]) if is_number else digest(repr(outlines))
        variables[f"{path}, its variable {name}"] = _Variable(text, tuple(walker.owners[name]))
    return variables


class _Walker:
    """A walker follows an object through the user's code, and stops at what libraries define."""

    def __init__(self) -> None:
        self.variables: dict[str, list[Any]] = {}  # by name, which several functions may use for different things
        self.owners: dict[str, list[object]] = {}  # likewise
        self._names_in_code: set[object] = set()
        self._namespaces: list[tuple[str, object]] = []
        self._entered: set[int] = set()
        self._described: dict[int, tuple[Any, Any]] = {}  # the value is kept, so that its id stays its own

    def outline(self, value: Any, *, name_attributes: bool = False) -> Any:
        """Return plain data whose `repr` is the same for equal objects, in any process."""
        if isinstance(value, str | bytes | int | float | complex | None):
            return value
        if id(value) in self._entered:
            return "a cycle"
        if id(value) not in self._described:
            self._entered.add(id(value))
            outline = self._parts(value, name_attributes)
            self._entered.remove(id(value))
            self._described[id(value)] = value, hashlib.sha256(ascii(outline).encode()).hexdigest()
        return self._described[id(value)][1]

    def note_settings_that_are_read(self) -> None:
        """A script's parsed arguments also say how long to train, so only those that the code names count."""
        while self._namespaces:
            name, namespace = self._namespaces.pop()
            reads_all = self._names_in_code & {"vars", "__dict__"}
            read = {key: item for key, item in vars(namespace).items() if reads_all or key in self._names_in_code}
            self._note_variables({f"{name}.{key}": item for key, item in read.items()}, namespace)

    def _parts(self, value: Any, name_attributes: bool) -> Any:
        if isinstance(value, dict):
            return [(self.outline(name), self.outline(item)) for name, item in list(value.items())]
        if isinstance(value, list | tuple):
            return [self.outline(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(repr(self.outline(item)) for item in value)
        if isinstance(value, CodeType):
            self._names_in_code.update(value.co_names, value.co_consts)
            return value.co_code, value.co_names, value.co_varnames, self.outline(value.co_consts)
        if isinstance(value, ModuleType):
            return value.__name__, module_hashes([value.__name__])
        if isinstance(value, partial):
            self._note_variables(value.keywords, value)
            return self.outline(value.func), self.outline(value.args)
        if isinstance(value, MethodType):
            return self.outline(value.__func__), self.outline(value.__self__, name_attributes=name_attributes)
        if isinstance(value, staticmethod | classmethod):
            return self.outline(value.__func__)
        if isinstance(value, property):
            return self.outline(value.fget)
        if isinstance(value, FunctionType):
            return self._function(value)
        if inspect.isclass(value):
            return self._class(value)
        return self._instance(value, name_attributes)

    def _function(self, function: FunctionType) -> Any:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                self._note_variables({name: cell.cell_contents}, cell)
        if not _is_users(function.__globals__.get("__name__")):  # its closure may still hold the user's settings
            return function.__module__, function.__qualname__
        instructions = list(_instructions(function.__code__))
        read = [each.argval for each in instructions if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
        imported = [each.argval for each in instructions if each.opname == "IMPORT_NAME"]
        scope = function.__globals__
        self._note_variables({name: scope[name] for name in read if name in scope}, scope)
        defaults = [function.__defaults__, function.__kwdefaults__]
        return self.outline(function.__code__), self.outline(defaults), module_hashes(imported)

    def _class(self, kind: type) -> Any:
        if not _is_users(kind.__module__):
            return kind.__name__
        members = {
            name: member
            for name, member in vars(kind).items()
            if not name.startswith(("__", "_abc_")) or name in ("__init__", "__call__", "__post_init__")
        }
        self._note_variables({f"{kind.__name__}.{name}": member for name, member in members.items()}, kind)
        return self.outline(kind.__bases__)

    def _instance(self, value: Any, name_attributes: bool) -> Any:
        torch, pandas = sys.modules.get("torch"), sys.modules.get("pandas")
        if torch and isinstance(value, torch.Tensor):
            value = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
            return value.to_csv()
        if isinstance(value, np.ndarray):
            content = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).hexdigest()
            return value.shape, self.outline(content)
        kind = type(value)
        if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # as under functools.cache
            return self.outline(wrapped)
        attributes = dict(getattr(value, "__dict__", {}))
        if _is_users(kind.__module__) or kind.__module__.startswith("rlx."):
            slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
            attributes |= {name: getattr(value, name, None) for name in slots}
            definition = self.outline(kind)
        else:
            definition = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
            # What can be called may be a library's reward, whose `repr` does not show its settings.
            attributes = {name: item for name, item in attributes.items() if callable(value) and _is_plain(item)}
        if name_attributes:
            self._note_variables({f"self.{name}": item for name, item in attributes.items()}, value)
            return definition
        return definition, self.outline(attributes)

    def _note_variables(self, variables: Mapping[str, Any], owner: object) -> None:
        for name, value in variables.items():
            if isinstance(value, Namespace | SimpleNamespace):
                if id(value) not in self._described:
                    self._described[id(value)] = value, "a namespace"
                    self._namespaces.append((name, value))
                continue
            # A key that is sure to be one may be rotated.
            outline = self.outline(comparable(name, value) if isinstance(value, str) else value)
            if outline not in self.variables.setdefault(name, []):
                self.variables[name].append(outline)
                self.owners.setdefault(name, []).append(owner)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function, and of those that are defined within it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_users(module_name: str | None) -> bool:
    if module_name == "__main__" or module_name not in sys.modules:
        return True
    return is_user_source(getattr(sys.modules[module_name], "__file__", None) or "")
