"""Recurrent mixers over a forest: forked from the parent's state, or along each path from its root."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlx.models.device import to_device
from rlx.models.forest import Indices
from rlx.models.recurrent.operations import Convolution, Scan
from rlx.models.recurrent.runs import RunBatch, cut_into_runs

SHORTEST_FORK = 32  # answers often share their first few tokens, and scanning those again is cheaper than a level


class _Layout:
    """This moves a forest's tokens into padded batches of runs, and the results back."""

    def __init__(self, batches: Sequence[RunBatch], device: torch.device) -> None:
        self._shapes = [batch.shape for batch in batches]
        nodes = np.concatenate([batch.padded_nodes().ravel() for batch in batches])
        places = np.empty(nodes.max() + 1, np.int64)  # a node that is in several runs is read from one of them
        places[nodes[nodes >= 0]] = np.flatnonzero(nodes >= 0)
        self._nodes, self._places = to_device(nodes.clip(0), device), to_device(places, device)
        self._is_padding = to_device(nodes < 0, device)

    def spread(self, tokens: Tensor, zero_padding: bool = False) -> list[Tensor]:
        """Turn [tokens, ...] into [runs, longest, ...] for each batch."""
        rows = tokens.index_select(0, self._nodes)
        if zero_padding:
            rows = rows.masked_fill(self._is_padding[:, None], 0)
        parts = rows.split([runs * longest for runs, longest in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def collect(self, batches: Sequence[Tensor]) -> Tensor:
        return torch.cat([batch.flatten(0, 1) for batch in batches]).index_select(0, self._places)


@dataclass(frozen=True)
class _Level:
    """This says where the runs of one level get their states, and which of their last states are kept."""

    sources: list[Tensor]  # for each batch, rows of the previous level's last states, or of the roots' states
    stops: Tensor  # rows of its own last states


class ForkedRecurrence:
    """This is the `Recurrence` of a forest, in which each branch begins with its parent's state.

    The states stay in autograd's graph, so a shared prefix gets the gradient of all its branches. For the engine,
    `initial` gives the states before the roots, and `states` gains those after the nodes in `stops`. Each has a tensor
    for each call of the pass, with a row for each root or stop.
    """

    def __init__(
        self,
        parents: Indices,
        device: torch.device,
        *,
        initial: Sequence[Tensor] | None = None,
        stops: Sequence[int] = (),
        shortest_fork: int | None = None,
    ) -> None:
        self.states: list[Tensor] = []
        self._parents, self._device, self._stops = parents, device, list(stops)
        self._initial = None if initial is None else iter(initial)
        self._windows: dict[int, list[Tensor]] = {}  # by a convolution's width
        levels = cut_into_runs(parents, shortest_fork or SHORTEST_FORK, stops)
        self._layout = _Layout([batch for level in levels for batch in level], device)
        self._levels: list[_Level] = []
        rows = {node: row for row, node in enumerate(np.flatnonzero(parents < 0).tolist())}
        stops_by_level: list[int] = []
        for level in levels:
            sources = [self._indices([rows[run.source] for run in batch.runs]) for batch in level]
            rows = {run.nodes[-1]: row for row, run in enumerate(run for batch in level for run in batch.runs)}
            reached = [index for index, stop in enumerate(stops) if stop in rows]
            self._levels.append(_Level(sources, self._indices([rows[stops[index]] for index in reached])))
            stops_by_level += reached
        self._stop_order = self._indices(np.argsort(stops_by_level))

    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        """The forest is convolved as one sequence, in which each branch is preceded by copies of its ancestors."""
        reach = convolution.width - 1
        if reach not in self._windows:
            self._windows[reach] = self._window_indices(reach)
        sequence, places, at_stops = self._windows[reach]
        before = inputs.new_zeros(reach, inputs.shape[1]) if self._initial is None else next(self._initial)
        inputs = torch.cat([inputs, before.view(-1, inputs.shape[1])])
        if self._stops:
            self.states.append(inputs[at_stops])
        return convolution(inputs.index_select(0, sequence)).index_select(0, places)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        batches = zip(*(self._layout.spread(tensor, zero_padding=tensor.ndim == 2) for tensor in inputs), strict=True)
        previous = None if self._initial is None else next(self._initial)
        outputs, at_stops = [], []
        for level in self._levels:
            states = []
            for sources in level.sources:
                output, state = scan(next(batches), None if previous is None else previous.index_select(0, sources))
                outputs.append(output)
                states.append(state)
            previous = torch.cat(states)
            if self._stops:
                at_stops.append(previous[level.stops])
        if self._stops:
            self.states.append(torch.cat(at_stops)[self._stop_order])
        return self._layout.collect(outputs)

    def _window_indices(self, reach: int) -> list[Tensor]:
        """Return the rows of the sequence that is convolved, each node's place in it, and the window at each stop.

        The `reach` rows before a root come after the nodes: zeros for all roots, or an initial state for each.
        """
        count = len(self._parents)
        roots = np.flatnonzero(self._parents < 0)
        chains = np.arange(len(roots)) if self._initial is not None else np.zeros_like(roots)
        parents = np.append(self._parents, count - 1 + np.arange((chains[-1] + 1) * reach))
        parents[roots] = count + (chains + 1) * reach - 1

        def windows(last: Indices) -> Indices:
            columns = np.empty((len(last), reach), np.int64)
            for column in reversed(range(reach)):
                columns[:, column], last = last, parents[last]
            return columns

        nodes = np.arange(count)
        begins_branch = parents[:count] != nodes - 1
        starts = nodes[begins_branch]
        sequence = np.insert(nodes, starts.repeat(reach), windows(parents[starts]).ravel())
        places = nodes + reach * begins_branch.cumsum()
        return [self._indices(array) for array in (sequence, places, windows(np.array(self._stops, np.int64)))]

    def _indices(self, values: Any) -> Tensor:
        return to_device(values, self._device, torch.int64)


class AlongPaths:
    """This runs any mixer untouched on each path of a forest, from the root. A prefix is shared only outside it."""

    def __init__(self, parents: Indices, device: torch.device) -> None:
        self._tokens = len(parents)
        (self._batches,) = cut_into_runs(parents, math.inf)
        self._layout = _Layout(self._batches, device)

    def mix(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the mixer for each batch of paths. Padding lies after a path's end, where a causal mixer never looks."""
        positional, named = list(map(self._spread, args)), {name: self._spread(value) for name, value in kwargs.items()}
        results = [
            forward(*(value[batch] for value in positional), **{name: value[batch] for name, value in named.items()})
            for batch in range(len(self._batches))
        ]
        if isinstance(results[0], tuple):
            return self._layout.collect([result[0] for result in results])[None], *results[0][1:]
        return self._layout.collect(results)[None]

    def _spread(self, argument: Any) -> list[Any]:
        if isinstance(argument, Tensor) and argument.shape[:2] == (1, self._tokens):
            return self._layout.spread(argument[0])
        return [argument] * len(self._batches)
