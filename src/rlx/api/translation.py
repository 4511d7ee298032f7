"""Translates a Python call into Hydra's overrides. An object gets a path, which stands for it in the config."""

import inspect
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rlx.api.call import Call
from rlx.api.descriptions import describing
from rlx.config import compose, given
from rlx.config.given import GivenObject
from rlx.config.overrides import quoted
from rlx.config.rewards import COMPONENTS, ENV_REWARD
from rlx.config.schema import GROUPS, all_keys, documented_keys
from rlx.config.sections import GENERATED
from rlx.envs.base import Env
from rlx.errors import UserError

log = logging.getLogger(__name__)

_ROWS_KEY = re.compile(r"data\.(sources\.[^.]+\.)?(train|validation)")
_ENV_KEY = re.compile(r"(data\.sources\.[^.]+\.)?env")
# These are called in the driver, or sent from there. Anything else is imported where it runs, and so needs a path.
_FUNCTION_KEY = re.compile(
    r"algorithm\.(loss|advantage)|run\.callbacks|rewards\.[^.]+\.function|(data\.sources\.[^.]+\.)?env\.(reward|tools)"
)


class Translation:
    """A translation is the overrides of a call, with the objects that they name."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}  # in Hydra's grammar, by key
        self._objects: dict[str, tuple[str, Any]] = {}  # by path: the key, and the object

    @property
    def arguments(self) -> list[str]:
        return [key if key.startswith("~") else f"{key}={value}" for key, value in self._values.items()]

    def has(self, key: str) -> bool:
        return key in self._values or f"+{key}" in self._values or f"++{key}" in self._values

    def set(self, key: str, value: Any) -> None:
        name = key.lstrip("+~")
        if self.has(name):
            raise UserError(f"{name} is given twice, by overrides or by a keyword of the call. Remove one.")
        if _ROWS_KEY.fullmatch(name) and not isinstance(value, str | os.PathLike | None):
            self._values[key] = quoted(f"{GENERATED}:{self._path(name, value)}")
        elif _ENV_KEY.fullmatch(name) and not isinstance(value, str | Mapping | None):
            self._set_env(name, value)
        elif isinstance(value, Mapping) and value and all(map(_is_key, value)):
            for inner, item in value.items():
                self.set(f"{key}.{inner}", item)
        elif name == "logger" and value is None:
            self._values[key] = "[]"
        else:
            self._values["+recipe" if name == "recipe" else key] = self._spelled(name, value)

    def choose_evaluation(self) -> None:
        """The arguments of `train` serve `evaluate` too, so those of a training algorithm are dropped, with a word."""
        of_training = {key for key in all_keys() if key.startswith("algorithm.")}
        of_training -= {key for key, _ in documented_keys(GROUPS["algorithm"]["eval"], "algorithm.")}
        dropped = [key for key in self._values if ".".join(key.lstrip("+").split(".")[:2]) in of_training]
        if self._values.get("algorithm", quoted("eval")) != quoted("eval"):
            dropped.append("algorithm")
        if dropped:
            log.warning("An evaluation does not use %s.", ", ".join(dropped))
        self._values = {key: value for key, value in self._values.items() if key not in dropped} | {"algorithm": "eval"}
        self._objects = {path: entry for path, entry in self._objects.items() if entry[0] not in dropped}

    def _set_env(self, key: str, env: Any) -> None:
        if not (isinstance(env, Env) or (inspect.isclass(env) and issubclass(env, Env))):
            raise UserError(f"{key} must be an rlx.Env, its class or a built-in one's name, and is {env!r:.80}.")
        if key == "env":  # this drops the keys that a recipe has for its own environment
            self._values[key] = "prompts"
        self._values[f"{key}._target_"] = quoted(self._path(key, env))

    def _spelled(self, key: str, value: Any) -> str:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None:
            return "null"
        if isinstance(value, str | os.PathLike):
            return quoted(os.fspath(value))
        if isinstance(value, int | float):
            return repr(value)
        if isinstance(value, Mapping):
            items = [f"{_escaped(str(name))}:{self._spelled(key, item)}" for name, item in value.items()]
            return "{" + ",".join(items) + "}"
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            return "[" + ",".join(self._spelled(key, item) for item in value) + "]"
        if callable(value) and _FUNCTION_KEY.fullmatch(key):
            return quoted(self._path(key, value))
        if callable(value) and (path := _importable_path(value)):
            return quoted(path)
        if _FUNCTION_KEY.fullmatch(key):
            example = " such as f(step, metrics)," if key == "run.callbacks" else ""
            raise UserError(f"{key} takes a function,{example} or its dotted path, and got {value!r:.80}.")
        remedy = "Put it in a module, and pass it from there." if callable(value) else "Pass numbers, text and lists."
        raise UserError(f"{key} cannot take {value!r:.80}, since the run's config must hold it. {remedy}")

    def _path(self, key: str, value: Any) -> str:
        """The name follows from the key alone, so that the same call gives the same config."""
        name = re.sub(r"\W", "_", re.sub(r"^(algorithm|run|env)\.|\.function$", "", key))
        path, number = given.path_for(name), 1
        while path in self._objects:
            number += 1
            path = given.path_for(f"{name}_{number}")
        self._objects[path] = key, value
        return path

    @contextmanager
    def described_objects(self) -> Iterator[dict[str, GivenObject]]:
        """Yield the objects by path, for a block in which the run uses them."""
        code = {path: value for path, (key, value) in self._objects.items() if not _ROWS_KEY.fullmatch(key)}
        with describing(code) as settings:  # rows count by their content, as a file's do
            yield {path: _given(value, settings.get(path, {})) for path, (_, value) in self._objects.items()}


def translate(call: Call) -> Translation:
    translation = Translation()
    if call.recipe is not None:
        translation.set("recipe", call.recipe)
    for key, value in (call.overrides or {}).items():
        if not isinstance(key, str) or "=" in key:
            raise UserError(f"overrides has the key {key!r}. Write a dotted key alone, as in {{'optim.lr': 1e-5}}.")
        translation.set(key, value)

    keywords = {"model.name": call.model, "data.train": call.data, "data.validation": call.validation, "env": call.env}
    keywords |= {"algorithm.loss": call.loss, "algorithm.advantage": call.advantage}
    if call.callbacks is not None:
        keywords["run.callbacks"] = _as_list(call.callbacks)
    for key, value in keywords.items():
        if value is not None:
            translation.set(key, value)

    if call.function == "evaluate":
        translation.choose_evaluation()
    if call.data is not None and not translation.has("data.validation"):
        _drop_recipes_validation(translation, call)
    if call.reward is not None:
        _set_reward(translation, call.reward)
    return translation


def _drop_recipes_validation(translation: Translation, call: Call) -> None:
    """A recipe's validation set would be evaluated in place of `data`, and generated tasks are of another kind."""
    validation = str(compose.unchecked_values(translation.arguments).get("data.validation") or "")
    is_generated = validation.startswith(GENERATED) and not (isinstance(call.data, str) and GENERATED in call.data)
    if validation and (call.function == "evaluate" or is_generated):
        log.info("With this data, the recipe's data.validation no longer applies.")
        translation.set("data.validation", None)


def _set_reward(translation: Translation, reward: Any) -> None:
    """The functions take the place of the environment's reward. The environment stays if it makes or plays tasks."""
    values = compose.unchecked_values(translation.arguments)
    options = [name for name, schema in GROUPS["env"].items() if schema._target_ == values.get("env._target_")]
    has_sources = any(key.startswith("data.sources.") for key in values)
    generates = (values.get("data.train") or GENERATED) == GENERATED or values.get("data.validation") == GENERATED
    only_grades = options in (["function"], ["prompts"]) or (options == ["math"] and not generates)
    is_one = not isinstance(reward, Mapping | list | tuple)

    if is_one and not has_sources and options in (["function"], ["tools"]):
        translation.set("env.reward", reward)
    elif only_grades and not has_sources and not translation.has("env"):
        translation.set("env", "function" if is_one else "prompts")
        if is_one:
            translation.set("env.reward", reward)
        else:
            _set_named_rewards(translation, reward)
    else:
        _set_named_rewards(translation, reward)
        if options != ["prompts"] and not translation.has(f"rewards.{ENV_REWARD}.weight"):
            translation.set(f"rewards.{ENV_REWARD}.weight", 0.0)


def _set_named_rewards(translation: Translation, reward: Any) -> None:
    named = dict(reward) if isinstance(reward, Mapping) else {}
    for function in [] if isinstance(reward, Mapping) else _as_list(reward):
        stem = function.rpartition(".")[2] if isinstance(function, str) else getattr(function, "__name__", "")
        stem = stem if stem.isidentifier() and stem.isascii() and stem not in (ENV_REWARD, COMPONENTS) else "reward"
        names = (stem, *(f"{stem}_{number}" for number in range(2, len(named) + 2)))
        named[next(name for name in names if name not in named)] = function
    if not named:
        raise UserError("reward is empty. Pass a function, or leave the argument out.")
    for name, function in named.items():
        if not re.fullmatch(r"[\w-]+", str(name), re.ASCII):
            raise UserError(f"reward has the name {name!r}. A name has only letters, digits, _ and -.")
        translation.set(f"rewards.{name}.function", function)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_key(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z_][\w.-]*", name))


def _escaped(name: str) -> str:
    """Hydra's grammar has no quotes for the keys of a dict."""
    return re.sub(r"([\\()\[\]{}:=, \t])", r"\\\1", name)


def _importable_path(value: Any) -> str | None:
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
    if module and module != "__main__" and getattr(sys.modules.get(module), name, None) is value:
        return f"{module}.{name}"
    return None


def _given(value: Any, settings: Mapping[str, str]) -> GivenObject:
    """In the place of an environment's class, the config gets a function that returns the user's instance."""
    if isinstance(value, Env):
        return GivenObject(lambda: value, settings, type(value))
    return GivenObject(value, settings)
