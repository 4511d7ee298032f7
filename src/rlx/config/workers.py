"""A rollout worker's place among the others, from which its share of each of the run's limits follows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerPlace:
    """The workers take the nodes in turn. The default is the place of the driver, where that plays all episodes."""

    index: int = 0
    count: int = 1
    nodes: int = 1

    @property
    def node(self) -> int:
        return self.index % self.nodes

    @property
    def count_on_node(self) -> int:
        return len(range(self.node, self.count, self.nodes))

    def share(self, limit: int) -> int:
        """Return this worker's part of a limit for the whole run. The parts add up to it, so one may be 0."""
        return len(range(self.index, limit, self.count))

    def share_of_node(self, limit: int) -> int:
        """Return this worker's part of a limit for each node."""
        return len(range(self.index // self.nodes, limit, self.count_on_node))


@dataclass(frozen=True)
class WorkerLimit:
    """This is a setting that only so many rollout workers can share, since each needs at least one of its slots."""

    setting: str  # such as "env.sandbox.max_concurrent=2"
    most: int
