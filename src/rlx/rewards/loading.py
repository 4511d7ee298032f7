"""Loads the user's reward function from an entry of the rewards, and finds out how to call it."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from rlx.config.build import call_target, locate, module_named_in
from rlx.config.given import is_given
from rlx.config.rewards import ENV_REWARD, CustomRewardConfig, RewardEntry
from rlx.config.schema import to_dict
from rlx.errors import UserError, suggest, users_code

log = logging.getLogger(__name__)

_TRL_ARGUMENTS = {"prompts", "completions", "completion_ids"}


@dataclass(frozen=True)
class RewardFunction:
    """This is what the driver knows of a user's reward function.

    A function that the config names by its path is called only in the reward processes.
    """

    key: str  # the config key that names it
    path: str
    load: Callable[[], Callable[..., Any]]  # picklable, since each of those processes loads the function anew
    is_async: bool
    takes_batches: bool  # as TRL's do; if not, it takes (completion, row)
    user_code: list[object]  # the functions, classes and modules that define it
    arguments: Mapping[str, Any]  # those of `env.reward_args` or `rewards.NAME.args`

    @classmethod
    def of(cls, name: str, config: RewardEntry) -> Self:
        """The function is loaded once here, so that a dry run finds a wrong path, argument or signature."""
        path = str(config.function)
        arguments: Mapping[str, Any] = {}
        if isinstance(config, CustomRewardConfig):
            key = f"rewards.{name}._target_"
            load = partial(_instantiate, config, key)
            paths = list(_targets_in(to_dict(config)))
        else:
            key = "env.reward" if name == ENV_REWARD else f"rewards.{name}.function"
            load = partial(locate, path, key)
            paths = [path]
            arguments = config.args
        with users_code(f"{key}={path}"):
            function = load()
        signature = inspect.signature(function)
        takes_batches = _takes_batches(function, signature)
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        arguments_key = "env.reward_args" if name == ENV_REWARD else f"rewards.{name}.args"
        if arguments:
            _check_arguments(signature, arguments, takes_batches, arguments_key, path)
            load = partial(_load_with_arguments, load, arguments)
            function = _WithArguments(function, **arguments)
            signature = inspect.signature(function)
        if not takes_batches and not _takes_two(signature):
            further = "" if isinstance(config, CustomRewardConfig) else f" Give further arguments in {arguments_key}."
            raise UserError(
                f"{key}={path} takes {signature}. It must take (completion, row), or (completions, **kwargs) as in "
                f"TRL.{further}"
            )
        if isinstance(function, _WithArguments):
            _warn_of_unnamed_arguments(function, f"{key}={path}")
        user_code: list[object] = [module_named_in(each) for each in paths]
        if isinstance(config, CustomRewardConfig):
            user_code += [locate(each, key) for each in paths]
        user_code.append(getattr(function, "func", function))  # a partial has a func
        if is_given(path):  # a resume compares such an object by itself
            user_code = []
        return cls(key, path, load, is_async, takes_batches, user_code, arguments)

    @property
    def id(self) -> str:
        """Two entries, or the `env.reward` of two sources, may be one function with different arguments."""
        return f"{self.key}={self.path} {self.arguments!r}"


class _WithArguments(partial[Any]):
    """This partial's keywords win over those of a call, since a batch function is also passed each data column."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **(kwargs | self.keywords))


def _load_with_arguments(load: Callable[[], Callable[..., Any]], arguments: Mapping[str, Any]) -> Callable[..., Any]:
    return _WithArguments(load(), **arguments)


def _check_arguments(
    signature: inspect.Signature, arguments: Mapping[str, Any], takes_batches: bool, key: str, path: str
) -> None:
    """Refuse an argument that the function lacks, or that would take the place of what rlx passes."""
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    passed = _TRL_ARGUMENTS if takes_batches else set(list(signature.parameters)[:2])
    known = [name for name, each in signature.parameters.items() if each.kind in kinds and name not in passed]
    for name in arguments:
        if name in passed:
            raise UserError(f"{key}.{name}: rlx passes {name} to {path} itself. Remove it.")
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            raise UserError(f"{key}.{name}: {path} has no such argument. {suggest(str(name), known)}") from None


def _instantiate(config: CustomRewardConfig, key: str) -> Callable[..., Any]:
    """The `_target_` makes a reward function from the user's arguments, unless it takes completions itself."""
    target = locate(config._target_, key)
    parameters = inspect.signature(target).parameters
    if not inspect.isclass(target) and parameters.keys() & {"completion", *_TRL_ARGUMENTS}:
        return _with_arguments(target, config, key)
    function = call_target(config)
    if not callable(function):
        raise UserError(
            f"{key}={config._target_} gave a value of type {type(function).__name__}. It must give a reward "
            "function, or an object with a method __call__(self, completion, row)."
        )
    return function


def _with_arguments(function: Callable[..., Any], config: CustomRewardConfig, key: str) -> Callable[..., Any]:
    arguments = call_target(replace(config, _target_=f"{__name__}.instantiated_arguments"))
    signature = inspect.signature(function)
    for name in arguments:
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            hint = suggest(name, signature.parameters)
            raise UserError(f"{key}={config._target_} has no argument {name}. {hint}") from None
    return _WithArguments(function, **arguments)


def _warn_of_unnamed_arguments(function: _WithArguments, subject: str) -> None:
    """TRL's functions take `**kwargs`, which would swallow a misspelt argument."""
    parameters = inspect.signature(function.func).parameters
    for name in sorted(function.keywords.keys() - parameters.keys()):
        log.warning("%s has no parameter %s, which goes to its **kwargs. %s", subject, name, suggest(name, parameters))


def instantiated_arguments(**arguments: Any) -> dict[str, Any]:
    """As a `_target_`, this returns its arguments once Hydra has built those that have a `_target_` themselves."""
    return arguments


def _targets_in(value: Any) -> Iterator[str]:
    """Yield each `_target_` in a piece of the config, however deep."""
    if isinstance(value, dict):
        if "_target_" in value:
            yield value["_target_"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _targets_in(item)


def _takes_batches(function: object, signature: inspect.Signature) -> bool:
    """TRL passes every argument by name, so the completions need not be the first parameter, or any."""
    names = list(signature.parameters)
    if "completions" in names or _TRL_ARGUMENTS & set(names[:2]):
        return True
    if _takes_two(signature) or "completion" in names:
        return False
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    if inspect.Parameter.VAR_KEYWORD in kinds and inspect.isfunction(function):
        # f(solution, **kwargs) looks the completions up by name, while f(text, **kwargs) is a mistake.
        names += [constant for constant in function.__code__.co_consts if isinstance(constant, str)]
    return kinds == [inspect.Parameter.VAR_KEYWORD] or bool(_TRL_ARGUMENTS & set(names))


def _takes_two(signature: inspect.Signature) -> bool:
    try:
        signature.bind("completion", {})
    except TypeError:
        return False
    return True
