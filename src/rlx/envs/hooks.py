"""Calls the `on_step`, `state_dict` and `load_state_dict` of a run's environments, and checks what they return."""

import copy
import inspect
import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, SupportsFloat

from rlx.config import given
from rlx.config.schema import Config
from rlx.envs.base import Env
from rlx.errors import UserError, users_code
from rlx.process.timeouts import fair_timeout
from rlx.records import Group, Metrics, ScoredGroup

log = logging.getLogger(__name__)

_RUN_ENV = "env"

# By id, each instance that `rlx.train` was given, with its state before and after its last run.
_left_by_runs: dict[int, tuple[Env, Any, Any]] = {}


class EnvHooks:
    """This holds each environment of a run once, under the name that its state and its metrics have.

    That is `env` for the run's own, however many sources share it, and `env/SOURCE` for that of one source.
    """

    def __init__(
        self, config: Config, by_source: Mapping[str, Env], unnamed: Env | None, earlier: "EnvHooks | None" = None
    ) -> None:
        """`earlier` is that of the same run before a restart."""
        self._timeout = config.rollout.timeout
        self._names = {source: f"env/{source}" if config.data.sources[source].env else _RUN_ENV for source in by_source}
        self._envs = {self._names[source]: env for source, env in by_source.items()}
        if unnamed:
            self._envs[_RUN_ENV] = unnamed
        self._stateful = {name: env for name, env in self._envs.items() if _has_state(env)}
        # An environment that the user gave as an object outlives a restart, which may go back to step 0.
        self._initial_state: dict[str, Any] | None = earlier._initial_state if earlier else None

    @property
    def has_state(self) -> bool:
        return bool(self._stateful)

    def check(self) -> None:
        """Refuse, in a dry run too, a first state that is not JSON. One that `start` may set is checked after that."""
        for env in self._stateful.values():
            if not _overrides(env, "start"):
                _state_of(env)

    def state(self) -> dict[str, Any]:
        return {name: _state_of(env) for name, env in self._stateful.items()}

    async def current_state(self) -> dict[str, Any]:
        return self.state()

    def restore(self, saved: Mapping[str, Any], step: int) -> None:
        """Give the started environments the state that the checkpoint of this step holds. Step 0 has no checkpoint."""
        if self._initial_state is None:
            self._undo_earlier_runs()
            self._initial_state = self.state()
            if not step:
                return
        self.load(saved if step else self._initial_state)

    def load(self, saved: Mapping[str, Any]) -> None:
        for name in saved.keys() - self._stateful.keys():
            log.warning("The checkpoint holds state for %s, which now has no load_state_dict, so it is dropped.", name)
        for name, env in self._stateful.items():
            if name not in saved:
                log.warning("The checkpoint holds no state for %s, which starts afresh.", type(env).__name__)
                continue
            with users_code(f"{type(env).__name__}.load_state_dict"):
                env.load_state_dict(copy.deepcopy(saved[name]))

    def note_final_state(self) -> None:
        """Call this when the run ends, before the environments close."""
        for name, env in self._stateful.items():
            if self._initial_state and given.holds(type(env)):
                _left_by_runs[id(env)] = env, self._initial_state[name], _state_of(env)

    def _undo_earlier_runs(self) -> None:
        """An instance that was given to an earlier call begins as it did then, unless the user has changed it since."""
        for env in self._stateful.values():
            if id(env) not in _left_by_runs:
                continue
            _, initial, final = _left_by_runs.pop(id(env))
            if initial != final and _state_of(env) == final:
                log.info("%s is put back to the state that it had before its last run.", type(env).__name__)
                with users_code(f"{type(env).__name__}.load_state_dict"):
                    env.load_state_dict(initial)

    async def on_step(self, step: int, groups: Sequence[Group]) -> Metrics:
        return await self.call_on_step(step, self.scored_groups(groups))

    def scored_groups(self, groups: Sequence[Group]) -> dict[str, list[ScoredGroup]]:
        """Return, for each environment that has an `on_step`, what that is to be given."""
        return {
            name: [
                ScoredGroup.of(group.task, group.trajectories)
                for group in groups
                if group.trajectories and self._names.get(group.task.env, _RUN_ENV) == name
            ]
            for name, env in self._envs.items()
            if _overrides(env, "on_step")
        }

    async def call_on_step(self, step: int, groups: Mapping[str, list[ScoredGroup]]) -> Metrics:
        metrics: Metrics = {}
        for name, scored in groups.items():
            env = self._envs[name]
            returned = await self._call_on_step(env, step, scored)
            metrics |= {f"{name}/{key}": value for key, value in _checked_metrics(env, returned).items()}
        return metrics

    async def _call_on_step(self, env: Env, step: int, groups: list[ScoredGroup]) -> object:
        method = f"{type(env).__name__}.on_step"
        try:
            async with fair_timeout(self._timeout) as countdown:
                with users_code(method):
                    returned = env.on_step(step, groups)
                    return await returned if inspect.isawaitable(returned) else returned
        except TimeoutError:
            if not countdown.expired():
                raise
            raise UserError(
                f"{method} did not return within rollout.timeout={self._timeout:g} seconds. Fix it, or raise that key."
            ) from None


def _overrides(env: Env, method: str) -> bool:
    return getattr(getattr(env, method), "__func__", None) is not getattr(Env, method)


def _has_state(env: Env) -> bool:
    """Raises if the environment has only half of what state needs, or a hook that rlx cannot call."""
    name = type(env).__name__
    hooks = {"state_dict": (), "load_state_dict": ("state",), "on_step": ("step", "groups")}
    for method, parameters in hooks.items():
        function = getattr(env, method)
        try:
            inspect.signature(function).bind(*parameters)
        except TypeError:
            raise UserError(f"Define {name}.{method} as {method}({', '.join(['self', *parameters])}).") from None
        if method != "on_step" and inspect.iscoroutinefunction(function):
            raise UserError(f"{name}.{method} is async, so episodes could change the state meanwhile. Use a plain def.")
    saves, loads = _overrides(env, "state_dict"), _overrides(env, "load_state_dict")
    if saves != loads:
        missing = "load_state_dict" if saves else "state_dict"
        raise UserError(f"{name} has no {missing}, so a resume would lose its state. Define both methods, or neither.")
    return saves


def _state_of(env: Env) -> Any:
    """Return a copy of the environment's state, which equals what a resume will read."""
    method = f"{type(env).__name__}.state_dict"
    with users_code(method):
        state = env.state_dict()
    try:
        problem = next(_json_problems(state, "state"), None)
    except RecursionError:
        problem = "it holds itself, or is nested too deeply"
    if problem:
        raise UserError(
            f"{method} returned what JSON would not give back: {problem}. Return only dicts with string keys, lists, "
            "strings, numbers, booleans and None, and convert them back in load_state_dict."
        )
    return json.loads(json.dumps(state))


def _json_problems(value: object, path: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                yield f"{path} has the key {key!r:.80}, of type {type(key).__name__}"
            yield from _json_problems(item, f"{path}[{key!r:.80}]")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _json_problems(item, f"{path}[{index}]")
    elif not isinstance(value, str | int | float | None):
        yield f"{path} is of type {type(value).__name__}"


def _checked_metrics(env: Env, returned: object) -> Metrics:
    def is_metric(name: object, value: object) -> bool:
        try:
            return isinstance(name, str) and isinstance(value, SupportsFloat) and math.isfinite(value)
        except (TypeError, ValueError):  # an array of several numbers
            return False

    if returned is None:
        return {}
    if not isinstance(returned, Mapping) or not all(is_metric(name, value) for name, value in returned.items()):
        raise UserError(
            f"{type(env).__name__}.on_step returned {returned!r:.200}. Return None, or a dict from names to finite "
            "numbers."
        )
    return {name: float(value) for name, value in returned.items()}
