"""A plug-in is a function of the user's that the config names by its path, such as a loss or a callback."""

import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from rlx.config import given
from rlx.config.build import locate
from rlx.errors import UserError, suggest


@dataclass(frozen=True)
class Plugin:
    """This is a user's function, with the keyword arguments that the config gives it."""

    key: str  # the config key that names it
    path: str
    function: Callable[..., Any]
    arguments: Mapping[str, Any]

    @classmethod
    def of(cls, key: str, path: str, parameters: tuple[str, ...], arguments: Mapping[str, Any]) -> Self:
        """Import the function, and check that it takes rlx's `parameters` by position and the `arguments` by name."""
        function = locate(path, key)
        signature = inspect.signature(function)
        for name in arguments:
            try:
                signature.bind_partial(**{name: None})
            except TypeError:
                known = list(signature.parameters)[len(parameters) :]
                raise UserError(f"{key}_args.{name}: {path} has no such argument. {suggest(name, known)}") from None
        try:
            signature.bind(*parameters, **arguments)
        except TypeError as error:
            call = ", ".join([*parameters, *(f"{name}=..." for name in arguments)])
            raise UserError(f"{key}={path} takes {signature}, but is called with ({call}): {error}.") from None
        return cls(key, path, function, arguments)

    def __call__(self, *values: Any) -> Any:
        return self.function(*values, **self.arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        """A given function may be a closure. It is pickled for each call, so the ranks see its variables change."""
        function = _ByValue(self.function, str(self)) if given.is_given(self.path) else self.function
        return type(self), (self.key, self.path, function, self.arguments)

    def __str__(self) -> str:
        return f"{self.key}={self.path}"


@dataclass(frozen=True)
class _ByValue:
    """This is unpickled as the function that it holds, which the receiver need not be able to import."""

    function: Callable[..., Any]
    subject: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (given.pickled(self.function, self.subject, "the training ranks"),)
