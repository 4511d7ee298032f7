"""Calls a user's reward function in either of its two forms, and checks what it returns."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsFloat

from rlx.records import Reward, Row
from rlx.rollout.scores import checked_reward

Run = Callable[..., Any]  # calls a function with the arguments that follow it, in the way that its process needs


async def score_one(run: Run, function: Callable[..., Any], completion: str, row: Row) -> list[Reward | None]:
    reward = run(function, completion, row)
    return [checked_reward(await reward if inspect.isawaitable(reward) else reward)]


async def score_batch(run: Run, function: Callable[..., Any], arguments: dict[str, Any]) -> list[Reward | None]:
    columns: dict[str, list[Any]] = defaultdict(list)
    metrics: dict[str, list[float]] = defaultdict(list)
    count = len(arguments["completions"])
    parameters = inspect.signature(function).parameters
    # As in TRL, further calls under one name add to a column, and a metric is the mean of its values.
    arguments["log_extra"] = lambda column, values: columns[column].extend(values)
    arguments["log_metric"] = lambda name, value: metrics[name].append(float(value))
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    returned = run(function, **arguments)
    values = _one_for_each(await returned if inspect.isawaitable(returned) else returned, count, "its rewards")
    columns = {name: _one_for_each(column, count, f"log_extra({name!r})") for name, column in columns.items()}
    means = {name: sum(each) / len(each) for name, each in metrics.items()}
    logged = {name: mean for name, mean in means.items() if math.isfinite(mean)}  # the mean of nothing is NaN
    return [
        None
        if value is None or (isinstance(value, SupportsFloat) and math.isnan(value))
        else checked_reward(Reward(value, logged, {name: column[index] for name, column in columns.items()}))
        for index, value in enumerate(values)
    ]


def _one_for_each(values: Any, count: int, what: str) -> list[Any]:
    if isinstance(values, Iterable) and not isinstance(values, Mapping | str):
        values = list(values)
    if not isinstance(values, list) or len(values) != count:
        raise ValueError(f"{what} must be a list with a value for each of {count} completions, not {values!r:.80}.")
    return values
