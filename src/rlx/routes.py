"""The routes of tokens through a mixture of experts, and the figures of what its routers did."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

# The experts that tokens were sent to: [tokens, layers with experts, experts for each token]. See `route_dtype`.
Routes = NDArray[np.unsignedinteger[Any]]


def route_dtype(experts: int, experts_per_token: int) -> type[np.uint8] | type[np.uint16]:
    """Return the dtype of all of a model's `Routes`.

    A row that nobody reported is filled with the dtype's highest value. No route names an expert twice, so one byte
    still serves 256 experts, unless a token goes to only one.
    """
    return np.uint8 if experts + (experts_per_token == 1) <= 256 else np.uint16


def missing_routes(tokens: int, like: Routes) -> Routes:
    """Return so many rows that are marked as missing, for the model that `like` is of."""
    return np.full((tokens, *like.shape[1:]), np.iinfo(like.dtype).max, like.dtype)


def is_reported(routes: Routes) -> NDArray[np.bool_]:
    """Return for each token whether its row holds a route. A row is missing in all layers, or in none."""
    return np.asarray((routes[:, 0, :2] != np.iinfo(routes.dtype).max).any(axis=1))


def routes_of_sequence(parts: Sequence[Routes | None], tokens: int) -> Routes | None:
    """Join what the requests of a sequence reported, and mark its last tokens, which no pass has read, as missing."""
    if not (reported := [part for part in parts if part is not None]):
        return None
    return np.concatenate([*reported, missing_routes(tokens - sum(map(len, reported)), reported[0])])


@dataclass(frozen=True, slots=True)
class RouterStats:
    """This is what the routers did in a batch. A token counts once for each sequence that holds it.

    A route is the set of experts for one token in one layer.
    """

    counts: NDArray[np.int64]  # [layers with experts, experts], the tokens that each expert was sent
    balance: float = 0.0  # the balancing loss without its coefficient, summed over layers
    reported: int = 0  # the routes that the sampler reported
    differing: int = 0  # those among them for which the trainer would have chosen otherwise
    conflicts: int = 0  # those among them that gave way to another sequence's route for a shared token

    @classmethod
    def total(cls, parts: Iterable[Self | None]) -> Self | None:
        present = [part for part in parts if part is not None]
        sums: list[Any] = [sum(getattr(part, entry.name) for part in present) for entry in fields(cls)]
        return cls(*sums) if present else None

    def metrics(self, optimizer_steps: int = 1) -> dict[str, float]:
        """Return the figures of load and of replay, for the total of so many optimizer steps."""
        metrics = {}
        if self.counts.any():
            metrics["train/expert_load_max"] = float((self.counts.max(axis=1) / self.counts.mean(axis=1)).mean())
            metrics["train/experts_unused"] = float((self.counts == 0).mean())
        if self.balance:
            metrics["train/router_balance_loss"] = self.balance / len(self.counts) / optimizer_steps
        return metrics | self.replay_metrics()

    def replay_metrics(self) -> dict[str, float]:
        sums = {"train/router_mismatch": self.differing, "train/router_conflicts": self.conflicts}
        return {name: total / self.reported for name, total in sums.items()} if self.reported else {}
