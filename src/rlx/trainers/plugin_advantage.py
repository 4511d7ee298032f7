"""Calls the function that `algorithm.advantage` names, and checks what it returns."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlx.config.plugins import Plugin
from rlx.errors import BeforeUpdateError, RunError, first_line, users_code
from rlx.records import Metrics, ScoredGroup
from rlx.rollout.metrics import means

_LARGEST = float(np.finfo(np.float32).max)  # advantages are trained on in float32


class PluginAdvantage:
    """This is the user's advantage function during one step. It keeps the figures that the function reports."""

    def __init__(self, plugin: Plugin) -> None:
        self._plugin = plugin
        self._figures: list[Metrics] = []  # for each group that had any

    def __call__(self, group: ScoredGroup, *, keep_figures: bool = True) -> list[float]:
        # The function may change the group's lists, so these are noted first.
        count, where = len(group.rewards), f"On {group.task.origin}, with the rewards {group.rewards!r:.200}"
        try:
            with users_code(str(self._plugin)):
                returned = self._plugin(group)
        except RunError as error:
            raise BeforeUpdateError(f"{where}, {error}") from None
        except Exception as error:  # from an installed package, which users_code takes for a library
            raise BeforeUpdateError(
                f"{where}, {self._plugin} raised {type(error).__name__}: {first_line(error)}"
            ) from None

        if isinstance(returned, tuple | list) and len(returned) == 2 and isinstance(returned[1], Mapping):
            returned, figures = returned
            if keep_figures:
                self._figures.append(self._checked_figures(figures, where))
        return self._checked_advantages(returned, count, where)

    def metrics(self) -> Metrics:
        """Return the mean of each figure over the groups that reported it."""
        return {f"train/advantage/{name}": value for name, value in means(self._figures).items()}

    def _checked_advantages(self, returned: Any, count: int, where: str) -> list[float]:
        subject, values = f"{where}, {self._plugin} returned", _plain(returned)
        if not isinstance(values, Sequence) or not all(isinstance(_plain(value), numbers.Real) for value in values):
            raise BeforeUpdateError(
                f"{subject} {returned!r:.200}. It must return a number for each episode, in a list, an array or a "
                "tensor, or else a pair of those and a dict of figures."
            )
        if len(values) != count:
            raise BeforeUpdateError(f"{subject} {len(values)} numbers for {count} episodes. Return one for each.")
        advantages = [float(_plain(value)) for value in values]
        if not all(abs(advantage) <= _LARGEST for advantage in advantages):
            raise BeforeUpdateError(
                f"{subject} {advantages!r:.200}, which are not all finite. It is also called for groups whose rewards "
                "are equal and for groups of one, so guard any division by a deviation."
            )
        return advantages

    def _checked_figures(self, figures: Mapping[Any, Any], where: str) -> Metrics:
        plain = {name: _plain(value) for name, value in figures.items()}
        for name, value in plain.items():
            if not isinstance(name, str) or not isinstance(value, numbers.Real) or not np.isfinite(float(value)):
                raise BeforeUpdateError(
                    f"{where}, {self._plugin} returned the figure {name!r}: {value!r:.80}. A figure is one finite "
                    "number under a name. Leave it out for a group that has none."
                )
        return {name: float(value) for name, value in plain.items()}


def _plain(value: Any) -> Any:
    """Turn an array or a tensor into Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
