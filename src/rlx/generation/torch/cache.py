"""This module holds the KV cache of the built-in engine."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor

SequenceKey = TypeVar("SequenceKey", bound=Hashable)

_MIN_TOKENS = 256
_FREE_ROWS = 128  # up to here a matrix product takes as long as reading its weights, whatever its rows


class KVCache(Generic[SequenceKey]):
    """A `KVCache` holds keys and values in a slot for each sequence, which is a prompt or a completion.

    The slots in use are packed at the front of one tensor for each layer. Recurrent states have the same slots.
    """

    def __init__(self, for_cuda_graphs: bool = False) -> None:
        """With `for_cuda_graphs` it grows in large steps, since each reallocation invalidates the CUDA graphs."""
        self._for_cuda_graphs = for_cuda_graphs
        self.slots: dict[SequenceKey, int] = {}  # in the order of the slots
        self.reallocations = 0
        self.states: list[Tensor] = []  # each [slots, ...], in the order of a `Snapshot`'s
        self._layers: list[list[Tensor]] = []  # keys and values, each [slots, kv heads, tokens, dim]

    def assign(self, sequences: Iterable[SequenceKey]) -> list[SequenceKey]:
        """Keep just these sequences, moving as few as possible to close the gaps. Returns those that are new."""
        wanted = dict.fromkeys(sequences)
        new = [sequence for sequence in wanted if sequence not in self.slots]
        kept = {slot: sequence for sequence, slot in self.slots.items() if sequence in wanted}
        gaps = [slot for slot in range(len(kept)) if slot not in kept]
        beyond = [slot for slot in kept if slot >= len(kept)]
        for gap, slot in zip(gaps, beyond, strict=True):
            kept[gap] = kept.pop(slot)
            for tensors in (*self._layers, self.states):
                for tensor in tensors:
                    tensor[gap] = tensor[slot]
        in_order = [kept[slot] for slot in sorted(kept)] + new
        self.slots = {sequence: slot for slot, sequence in enumerate(in_order)}
        return new

    def write(
        self, layer: int, slots: Tensor, offsets: Tensor, size: tuple[int, int], key: Tensor, value: Tensor
    ) -> None:
        """Store [tokens, kv heads, dim] at these slots and offsets, all of which are below `size`."""
        if layer == len(self._layers):
            self._layers.append([tensor.new_zeros(0, tensor.shape[1], 0, tensor.shape[2]) for tensor in (key, value)])
        for stored, tensor in zip(self.read(layer, size), (key, value), strict=True):
            stored[slots, :, offsets] = tensor

    def reserve(self, like: "KVCache[Any]", size: tuple[int, int]) -> None:
        """Make room for so many slots and tokens in each layer that the other cache has."""
        if not like._layers:  # a model without attention
            return
        if not self._layers:
            self._layers = [[_without_tokens(tensor) for tensor in layer] for layer in like._layers]
        slots, _, tokens, _ = self._layers[0][0].shape
        if size[0] > slots or size[1] > tokens:
            for layer in range(len(self._layers)):
                self._ensure_capacity(layer, size)

    def write_states(self, slots: Tensor, states: list[Tensor]) -> None:
        """Give all these slots the same recurrent states."""
        if not self.states:
            self.states = [state.new_zeros(0, *state.shape) for state in states]
        rows = graph_rows(len(self.slots), recurrent=True) if self._for_cuda_graphs else len(self.slots)
        if rows > len(self.states[0]):
            self.reallocations += 1
            for index, stored in enumerate(self.states):  # one at a time, so that the memory does not double
                self.states[index] = stored.new_zeros(rows, *stored.shape[1:])
                self.states[index][: len(stored)] = stored
        for stored, state in zip(self.states, states, strict=True):
            stored[slots] = state

    def read(self, layer: int, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Returns views of so many slots and tokens. Beyond a sequence's tokens they hold stale but finite numbers."""
        self._ensure_capacity(layer, size)
        key, value = self._layers[layer]
        return key[: size[0], :, : size[1]], value[: size[0], :, : size[1]]

    def allocated(self, layer: int) -> list[Tensor]:
        """Returns a layer's keys and values with all their spare room, for a kernel that knows the lengths."""
        return self._layers[layer]

    def copy_of(self, sequence: SequenceKey, length: int) -> list[list[Tensor]]:
        """Copies the sequence's keys and values of [kv heads, tokens, dim] for each layer."""
        return [[tensor[self.slots[sequence], :, :length].clone() for tensor in layer] for layer in self._layers]

    def _ensure_capacity(self, layer: int, size: tuple[int, int]) -> None:
        key, value = (self._grown(tensor, *size) for tensor in self._layers[layer])
        if key is not self._layers[layer][0]:
            self.reallocations += 1
        self._layers[layer] = [key, value]

    def _grown(self, tensor: Tensor, slots: int, length: int) -> Tensor:
        old_slots, heads, old_length, dim = tensor.shape
        if slots <= old_slots and length <= old_length:
            return tensor
        if self._for_cuda_graphs:
            slots, length = round_to_bucket(slots, 64), round_to_bucket(max(length, _MIN_TOKENS), 1024)
        else:
            length += length // 4 + 16
        larger = tensor.new_zeros(slots, heads, max(old_length, length), dim)
        larger[: min(slots, old_slots), :, :old_length] = tensor[:slots]
        return larger


def graph_rows(completions: int, recurrent: bool) -> int:
    """Return the rows of the CUDA graph that decodes so many. A spare row costs its recurrent state's traffic."""
    if recurrent:
        return round_to_bucket(max(completions, 8), fine_threshold=64)
    return round_to_bucket(max(completions, _FREE_ROWS), fine_threshold=256)


def round_to_bucket(size: int, fine_threshold: int) -> int:
    """Round up to the next power of two. Above `fine_threshold`, a multiple of an eighth of it wastes less."""
    next_power_of_two = 2 ** (size - 1).bit_length()
    unit = next_power_of_two // 8 if size > fine_threshold else next_power_of_two
    return math.ceil(size / unit) * unit


def _without_tokens(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(0, tensor.shape[1], 0, tensor.shape[3])
