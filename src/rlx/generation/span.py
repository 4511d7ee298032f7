"""How the parts of an engine that spans nodes find each other."""

import os

from torch.distributed import TCPStore

from rlx.cluster.spanning import EnginePart
from rlx.policy import rendezvous
from rlx.records import required


class Span:
    """This is one part's view of an engine that spans nodes: its place among them, and the store where they meet.

    The leader holds that store. The engine would open its own on every interface, and on a port that was only guessed
    to be free.
    """

    def __init__(self, part: EnginePart) -> None:
        self.nodes, self.node_rank = len(part.addresses), part.node_rank
        self.address, self.leader_address = part.addresses[part.node_rank], part.addresses[0]
        self._store: TCPStore | None = None if self.follows else rendezvous.open_store(self.address)

    @property
    def follows(self) -> bool:
        return self.node_rank > 0

    @property
    def port(self) -> int:
        return required(self._store).port

    def join(self, port: int) -> None:
        """Reach the leader's store, and have the workers that this process starts form their group through it."""
        if self.follows:
            self._store = rendezvous.join_store(self.leader_address, port)
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # as under torchrun, rank 0 then opens no store

    def largest(self, name: str, value: float) -> float:
        """Return the largest of the parts' values. It blocks until all have called it, or the driver kills this one."""
        store = required(self._store)
        store.set(f"rlx/{name}/{self.node_rank}", repr(value))
        return max(float(store.get(f"rlx/{name}/{node_rank}")) for node_rank in range(self.nodes))
