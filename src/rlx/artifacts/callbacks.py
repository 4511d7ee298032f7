"""Calls the user's functions in `run.callbacks` after a step."""

import inspect
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from rlx.config.plugins import Plugin
from rlx.errors import UserError, users_code
from rlx.records import Metrics


async def call_callbacks(callbacks: Sequence[Plugin], metrics: Metrics) -> tuple[Metrics, str | None]:
    """Return the metrics that the callbacks add, and why the run is to finish, if one returned True.

    Each sees what those before it have added, and all are called.
    """
    added: Metrics = {}
    cause = None
    for callback in callbacks:
        known = metrics | added
        changed = dict(known)
        with users_code(str(callback)):
            returned = callback(int(metrics["step"]), changed)
            if inspect.isawaitable(returned):
                returned = await returned
        if isinstance(returned, Mapping):
            changed |= returned
        elif _unwrapped(returned) is True:  # and not any true value, such as what a lambda's `file.write` returns
            cause = cause or f"the callback {callback.path} returned True"
        for name, value in changed.items():
            if name not in known:
                added[name] = _checked(callback, name, value)
            elif value is not known[name] and value != known[name]:
                raise UserError(f"{callback} changed the metric {name}. Give your own figure another name.")
    return added, cause


def _checked(callback: Plugin, name: object, value: Any) -> float:
    number = _unwrapped(value)
    if not isinstance(name, str) or not isinstance(number, numbers.Real) or not math.isfinite(number):
        raise UserError(f"{callback} added {name!r}: {value!r:.80}. A metric has a name, and is one finite number.")
    return float(number)


def _unwrapped(value: Any) -> Any:
    """Return the Python value in a scalar of NumPy or torch."""
    return value.item() if getattr(value, "ndim", None) == 0 else value
