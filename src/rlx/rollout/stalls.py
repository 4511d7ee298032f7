"""Ends a wait for rollouts in which nothing moves."""

from collections.abc import Awaitable
from typing import TypeVar

from rlx.config.schema import Config
from rlx.errors import RunError
from rlx.process import progress
from rlx.rollout.groups import GroupPlayer

T = TypeVar("T")


async def unless_stalled(rollouts: Awaitable[T], worker: GroupPlayer, config: Config) -> T:
    """Episodes and other processes have limits of their own. This one ends the waits that those do not cover."""
    seconds = config.cluster.stall_timeout + config.rollout.timeout

    def report() -> RunError:
        return RunError(
            f"The run stalled: the trainer waited for rollouts, and nothing moved for {seconds:g} s "
            f"(cluster.stall_timeout + rollout.timeout). {worker.waits()}"
        )

    return await progress.unless_stalled(rollouts, seconds, report)
