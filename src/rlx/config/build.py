"""Instantiates a component through its `_target_`."""

import importlib
import inspect
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from rlx.config.fields import Component
from rlx.config.schema import to_dict
from rlx.errors import UserError, first_line, suggest


def build(component: Component, **context: Any) -> Any:
    """A backend or a trainer: its class gets its config, what the caller provides, and any arguments of its own."""
    return _call(component._target_, component.own_arguments, component, **context)


def call_target(component: Component, **context: Any) -> Any:
    """Call a trainer's function with what the caller provides, and with any arguments of its own."""
    return _call(component._target_, component.own_arguments, **context)


def factory(component: Component, **context: Any) -> Callable[..., Any]:
    """A picklable callable that builds a backend or an engine in another process, with any further keywords."""
    return partial(build, component, **context)


def build_from_keys(component: Component) -> Any:
    """An environment: its class gets its keys as keyword arguments, and nothing else."""
    keys = to_dict(component)
    return _call(keys.pop("_target_"), keys)


def check_own_class(component: Component, group: str) -> None:
    """Import a user's own backend early, so that a slip in its path or arguments shows before anything starts."""
    if component._target_ != type(component)._target_:
        _check_keys(component._target_, locate(component._target_, f"{group}._target_"), component.own_arguments)


def _check_keys(target: str, factory: Any, keys: dict[str, Any]) -> None:
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in keys.keys() - parameters.keys():
            raise UserError(f"{target} has no argument {name}. {suggest(name, parameters)}")


def _call(target: str, keys: dict[str, Any], /, *args: Any, **context: Any) -> Any:
    factory = locate(target, "_target_")
    _check_keys(target, factory, keys)
    try:
        inspect.signature(factory).bind(*args, **context, **keys)
    except TypeError as error:
        raise UserError(f"{target} cannot be built: {error}. Compare its constructor with the config.") from None
    return factory(*args, **context, **(keys and _instantiate(target, keys)))


def _instantiate(target: str, keys: dict[str, Any]) -> dict[str, Any]:
    """An argument may have a `_target_` of its own. Hydra is imported late, since an engine's virtualenv lacks it."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(keys, _convert_="all")
    except InstantiationException as error:
        raise UserError(f"An argument of {target} could not be built: {error}") from None


def locate(path: str, key: str) -> Any:
    """The function or class at a dotted path, which may start from the working directory."""
    module_name, _, name = path.rpartition(".")
    if not module_name or not all(part.isidentifier() for part in path.split(".")):
        raise UserError(f"{key}={path} is not a dotted path. For `score` in ./rewards.py, write rewards.score.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            hint = suggest(module_name, (file.stem for file in Path.cwd().glob("*.py")))
            raise UserError(f"{key}={path}: no module {error.name} in {Path.cwd()} or installed. {hint}") from None
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise UserError(
            f"{key}={path}: importing {module_name} raised {type(error).__name__}: {first_line(error)}{where}"
        ) from None
    if not callable(found := getattr(module, name, None)):
        public = [known for known, value in vars(module).items() if callable(value) and not known.startswith("_")]
        raise UserError(f"{key}={path}: {module_name} has no function or class {name}. {suggest(name, public)}")
    return found
