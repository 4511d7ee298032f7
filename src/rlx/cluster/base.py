"""What a cluster is: it starts policies and engines somewhere, and carries weights between them."""

from typing import Protocol

from rlx.config.schema import Config
from rlx.generation.base import Engine
from rlx.policy.base import Policy


class Cluster(Protocol):
    """Built as `Class(config.cluster)`."""

    async def start_policy(self, config: Config, *, frozen: bool = False) -> Policy: ...

    async def start_engine(self, config: Config, policy: Policy) -> Engine:
        """An engine that samples from this policy."""

    async def sync_weights(self, version: int) -> None:
        """Returns once the engine samples from the policy's present weights."""

    async def close(self) -> None:
        """Stop all that was started."""
