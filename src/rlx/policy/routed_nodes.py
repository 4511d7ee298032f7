"""What routers must know about the nodes of a micro-batch: the sampler's routes, and the sequences through each."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rlx.bulk import fetched
from rlx.errors import RunError
from rlx.models.device import to_device
from rlx.models.forest import Indices
from rlx.models.routers import RouterShape
from rlx.records import TokenSequence
from rlx.routes import Routes, is_reported


class RoutedNodes:
    """These are the nodes that this rank's routers see in one pass. All tensors have a row for each of them.

    A shared node counts once for each sequence through it, and a node of padding not at all.
    """

    def __init__(
        self,
        sequences: Sequence[TokenSequence],
        paths: Sequence[Indices],
        local: slice,
        shape: RouterShape,
        device: torch.device,
        *,
        replay: bool,
    ) -> None:
        """`paths` holds the node of each token that the model reads, and `local` is a slice of the padded forest."""
        self._device, self._size = device, local.stop - local.start
        self.lengths = to_device([len(path) for path in paths], device, torch.float32)  # [sequences], on all ranks
        # Along a path the nodes rise, so the tokens that lie on this rank are one run.
        tokens = [slice(*np.searchsorted(path, [local.start, local.stop])) for path in paths]
        self._paths = [path[run] - local.start for path, run in zip(paths, tokens, strict=True)]
        self.multiplicity = to_device(np.bincount(np.concatenate(self._paths), minlength=self._size), device)
        self.conflicts = 0  # the routes that a sequence reported for a shared node, and that were not taken
        self._routes: Tensor | None = None
        self.reporters = torch.zeros_like(self.multiplicity)  # the sequences that reported the node's routes
        if replay:
            reported = [
                (path, fetched(sequence.routed_experts)[run])
                for sequence, path, run in zip(sequences, self._paths, tokens, strict=True)
                if sequence.routed_experts is not None
            ]
            if reported:
                self._lay_out(reported, shape)

    def _lay_out(self, reported: list[tuple[Indices, Routes]], shape: RouterShape) -> None:
        """A node takes the first row that is reported for it."""
        routes = np.zeros((self._size, shape.layers, shape.experts_per_token), reported[0][1].dtype)
        reporters = np.zeros(self._size, np.int64)
        for path, rows in reported:
            if rows.shape != (len(path), *routes.shape[1:]):
                raise RunError(
                    f"The engine reported routes of the shape {rows.shape} for {len(path)} tokens, and the model has "
                    f"{shape.layers} layers that each choose {shape.experts_per_token} experts. "
                    "Set policy.router_replay=false, or choose another engine."
                )
            has_row, is_taken = is_reported(rows), reporters[path] > 0
            routes[path[has_row & ~is_taken]] = rows[has_row & ~is_taken]
            self.conflicts += _differing(routes[path[has_row & is_taken]], rows[has_row & is_taken])
            reporters[path] += has_row
        if routes.max() >= shape.experts:
            raise RunError(
                f"The engine reported a route to expert {routes.max()}, and the model has {shape.experts} experts. "
                "Set policy.router_replay=false, or choose another engine."
            )
        # torch has few operations for uint16.
        self._routes = to_device(routes if routes.dtype == np.uint8 else routes.view(np.int16), self._device)
        self.reporters = to_device(reporters, self._device)

    def ids(self, layer: int, own_ids: Tensor) -> Tensor:
        """Return [nodes, experts for each token]: the sampler's ids, and the trainer's own where it reported none."""
        if self._routes is None:
            return own_ids
        return torch.where(self.reporters[:, None] > 0, self._routes[:, layer].to(own_ids.dtype), own_ids)

    @cached_property
    def membership(self) -> Tensor:
        """This is [sequences, nodes], with 1 where the sequence passes through the node."""
        sequences = np.repeat(np.arange(len(self._paths)), list(map(len, self._paths)))
        membership = torch.zeros(len(self._paths), self._size, dtype=torch.float32, device=self._device)
        membership[to_device(sequences, self._device), to_device(np.concatenate(self._paths), self._device)] = 1
        return membership


def _differing(first: Routes, second: Routes) -> int:
    """Count the routes that differ as sets of experts. Nearly all are equal as they stand, and need no sorting."""
    unequal = (first != second).any(axis=-1)
    return int((np.sort(first[unequal]) != np.sort(second[unequal])).any(axis=-1).sum())
