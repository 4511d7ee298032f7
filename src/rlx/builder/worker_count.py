"""Decides how many rollout workers a run has. The dry run knows that too."""

from collections.abc import Collection

from rlx.config import given
from rlx.config.clusters import ClusterConfig, RayConfig
from rlx.config.schema import Config
from rlx.envs.base import Env
from rlx.errors import UserError


def worker_count(config: Config, envs: Collection[Env]) -> int:
    """Return the number of actors that play episodes, or 0 if the driver plays them."""
    if not config.needs_engines:
        return 0
    wanted, nodes = config.rollout.workers, config.cluster.nodes
    limits = [limit for env in envs for limit in env._worker_limits(nodes)]
    if wanted is None:
        is_on_ray = config.cluster._target_ == RayConfig._target_ or config.cluster.submit
        if (
            nodes == 1
            or not is_on_ray
            or any(given.holds(part) for env in envs for part in (type(env), *env._tool_functions))
        ):
            return 0
        if all(type(env).__module__.startswith("rlx.envs.") for env in envs):
            return min([nodes, *(limit.most for limit in limits)])
        return 1 if config.episodes_have_bulk else 0  # one instance, and yet no bulk in the driver
    for limit in limits:
        if wanted > limit.most:
            raise UserError(
                f"rollout.workers={wanted} is more than the {limit.most} that can share {limit.setting}. Lower the "
                "first, or raise the second."
            )
    is_one_machine = config.cluster._target_ == ClusterConfig._target_ or (config.cluster.submit and nodes == 1)
    return 0 if wanted == 1 and is_one_machine else wanted
