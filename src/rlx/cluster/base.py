"""What a cluster is."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from rlx.cluster.nodes import Node


class Cluster(Protocol):
    """A cluster is a source of nodes. It is built as `Class(config.cluster)`."""

    is_local: bool  # whether its only node is the driver's machine

    def allocate(self, folder: Path) -> AbstractAsyncContextManager[list[Node]]:
        """Hold `cluster.nodes` nodes that have equally many GPUs and see `folder`, until the block ends."""
