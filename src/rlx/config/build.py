"""This module builds components from their `_target_`, and finds what dotted paths name. Hydra does both.

This module adds the error messages, and keeps Hydra from reading values that are already resolved as interpolations.
"""

import inspect
import logging
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from rlx.config import given
from rlx.config.engines import GenerationConfig
from rlx.config.fields import Component
from rlx.config.interpolation import escape_interpolations
from rlx.config.schema import to_dict
from rlx.config.secrets import map_texts
from rlx.errors import RunError, UserError, first_line, suggest


def build(component: Component, **context: Any) -> Any:
    """Call the target with its config, what the caller provides, and any further arguments that the user wrote."""
    return _call(component._target_, component.extra_arguments, component, **context)


def call_target(component: Component, **context: Any) -> Any:
    """Call a trainer's function with what the caller provides, and any further arguments that the user wrote."""
    return _call(component._target_, component.extra_arguments, **context)


def build_from_keys(component: Component) -> Any:
    """Call the target with the config's keys as keyword arguments, and nothing else. Environments are built so."""
    keys = to_dict(component)
    return _call(keys.pop("_target_"), keys)


def factory(component: Component, **context: Any) -> Callable[..., Any]:
    """Return a picklable callable that builds a backend or an engine in another process, with any further keywords.

    A training backend is imported only in that process. An engine's virtualenv has no Hydra, so its class is found
    here; the adapters of the engines import their libraries only once they are built.
    """
    if isinstance(component, GenerationConfig) and (component.package or component.python):
        target = locate(component._target_, "generation._target_")
        _check_names(component._target_, target, component.extra_arguments)
        return partial(target, component, **context, **_built_arguments(component._target_, component.extra_arguments))
    return partial(build, component, **context)


def check_user_target(component: Component, group: str) -> None:
    """Import a target of the user's early, so that a slip in its path or its arguments shows before anything starts."""
    if component._target_ != type(component)._target_:
        _check_names(component._target_, locate(component._target_, f"{group}._target_"), component.extra_arguments)


def _call(path: str, arguments: dict[str, Any], /, *args: Any, **context: Any) -> Any:
    target = locate(path, "_target_")
    _check_names(path, target, arguments)
    try:
        inspect.signature(target).bind(*args, **context, **arguments)
    except TypeError as error:
        raise UserError(f"{path} cannot be built: {error}. Compare its constructor with the config.") from None
    # Arguments that follow `_partial_` do not pass through OmegaConf, and Hydra does not wrap the target's errors.
    if not given.is_given(path) and not _hidden_module(path):
        try:
            target = instantiate({"_target_": path, "_partial_": True})
        except InstantiationException as error:
            raise UserError(f"Hydra refuses _target_={path}: {error}") from None
    return target(*args, **context, **_built_arguments(path, arguments))


def _check_names(path: str, target: Callable[..., Any], arguments: dict[str, Any]) -> None:
    if special := sorted(arguments.keys() & {"_recursive_", "_convert_", "_partial_", "_args_"}):
        raise UserError(
            f"Remove {special[0]} beside _target_={path}. rlx always calls that target itself, with plain values as "
            "keywords. Hydra's special keys work beside the _target_ of an argument."
        )
    try:
        parameters = inspect.signature(target).parameters
    except ValueError:
        raise UserError(f"_target_={path} has no signature to check. Wrap it in a function of your own.") from None
    takes_any_name = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    unknown = [name for name in arguments if name not in parameters]
    if unknown and not takes_any_name:
        raise UserError(f"{path} has no argument {unknown[0]}. {suggest(unknown[0], parameters)}")


def _built_arguments(path: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Instantiate the arguments that hold a `_target_` themselves. The others stay as they are."""
    nested = {name: _escaped(value) for name, value in arguments.items() if _holds_target(value)}
    try:
        return arguments | instantiate(nested, _convert_="all") if nested else arguments
    except InstantiationException as error:
        if isinstance(error.__cause__, RunError):
            raise error.__cause__ from None
        raise UserError(f"An argument of {path} could not be built: {error}") from None


def _holds_target(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" in value or any(map(_holds_target, value.values()))
    return isinstance(value, list) and any(map(_holds_target, value))


def _escaped(value: Any) -> Any:
    """`instantiate` reads each text twice: when it resolves the config, and when it takes the value out."""
    return map_texts(value, lambda text: escape_interpolations(escape_interpolations(text)))


def locate(path: str, key: str) -> Any:
    """Return the function, class or method at a dotted path, which may start from the working directory."""
    if given.is_given(path):
        return given.find(path, key)
    names = path.split(".")
    if len(names) < 2 or not all(name.isidentifier() for name in names):
        raise UserError(f"{key}={path} is not a dotted path. For `score` in ./rewards.py, write rewards.score.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    hydra_log = logging.getLogger("hydra.utils")
    was_disabled, hydra_log.disabled = hydra_log.disabled, True  # it would log the error that it raises
    try:
        found = get_object(path)
    except ImportError as error:
        if not hasattr(module := _hidden_module(path), names[-1]):
            raise UserError(f"{key}={path}: {_why_not_found(path, error.__cause__ or error)}") from None
        found = getattr(module, names[-1])
    finally:
        hydra_log.disabled = was_disabled
    if not callable(found):
        parent = ".".join(names[:-1])
        raise UserError(f"{key}={path}: {_lacks(parent, get_object(parent), names[-1])}")
    return found


def module_named_in(path: str) -> object:
    """Return the module in which a dotted path was looked up. It may only import what the path names."""
    parts = path.split(".")
    prefixes = [".".join(parts[:length]) for length in range(1, len(parts))]
    return next(sys.modules[prefix] for prefix in reversed(prefixes) if prefix in sys.modules)


def _hidden_module(path: str) -> ModuleType | None:
    """Return the path's module if its package hides it from Hydra, as `from .score import score` does."""
    module_name = path.rpartition(".")[0]
    package, _, name = module_name.rpartition(".")
    module = sys.modules.get(module_name)
    return module if getattr(sys.modules.get(package), name, module) is not module else None


def _why_not_found(path: str, cause: BaseException) -> str:
    frames = traceback.extract_tb(cause.__traceback__)
    if isinstance(cause, AttributeError) and len(frames) == 1:  # from Hydra's own getattr, and not from an import
        parent = path.rpartition(f".{cause.name}")[0]
        return _lacks(parent, cause.obj, str(cause.name))
    if isinstance(cause, ModuleNotFoundError) and f"{path}.".startswith(f"{cause.name}."):
        parent, _, name = str(cause.name).rpartition(".")
        is_in_package = hasattr(sys.modules.get(parent), "__path__")
        if parent and (cause.name == path or not is_in_package):
            return _lacks(parent, sys.modules[parent], name)
        hint = suggest(str(cause.name), (file.stem for file in Path.cwd().glob("*.py")))
        return f"no module {cause.name} in {Path.cwd()} or installed. {hint}"
    where = "" if isinstance(cause, SyntaxError) else f" ({frames[-1].filename}, line {frames[-1].lineno})"
    return f"importing {path.rpartition('.')[0]} raised {type(cause).__name__}: {first_line(cause)}{where}"


def _lacks(parent_path: str, parent: object, name: str) -> str:
    public = [known for known in dir(parent) if not known.startswith("_") and callable(getattr(parent, known, None))]
    return f"{parent_path} has no function or class {name}. {suggest(name, public)}"
