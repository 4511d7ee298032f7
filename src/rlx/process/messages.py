"""What holds for the arguments, the result and the error of a call, however they travel to another process."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from rlx.errors import RunError, first_line

CREATE = "<create>"  # in place of a method, while the object is built


class SerializationError(RunError):
    """The arguments, the result or the error of a call could not be pickled or unpickled. Only that call fails."""


@contextmanager
def pickling(description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # an object's __reduce__ may raise anything
        raise SerializationError(
            f"{description} could not be pickled: {type(error).__name__}: {first_line(error)}\n"
            "Only plain data, and functions and classes from the top level of a module, can go to another process."
        ) from error


@contextmanager
def unpickling(description: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # unpickling imports modules, and a script among them may exit
        raise SerializationError(
            f"{description} could not be unpickled: {type(error).__name__}: {first_line(error)}\n"
            "Both processes must be able to import its classes and functions, and to build its objects again."
        ) from None


def describe_arguments(method: str, name: str) -> str:
    return f"The constructor for the {name}" if method == CREATE else f"The arguments of `{method}` for the {name}"


def describe_result(method: str, name: str) -> str:
    return f"The result of `{method}` in the {name}"


def describe_error(error: BaseException, name: str) -> str:
    return f"An error of the {name} ({type(error).__name__}: {first_line(error)})"


def portable(error: BaseException) -> BaseException:
    """Return the error as one that the caller can unpickle. That may lack other classes, so it gets their traceback."""
    if isinstance(error, RunError) or type(error) is OSError:
        return error
    return RuntimeError(f"in process {os.getpid()}:\n{''.join(traceback.format_exception(error))}")
