"""Keys and values for a changing set of owners, packed at the front of one tensor for each layer."""

from collections.abc import Hashable, Iterable
from typing import Any, Generic, TypeVar

from torch import Tensor

Owner = TypeVar("Owner", bound=Hashable)

_FEWEST_TOKENS = 256


class KVCache(Generic[Owner]):
    """A `KVCache` holds keys and values in a slot for each owner, which is a prompt or a completion."""

    def __init__(self, moves_rarely: bool = False) -> None:
        """With `moves_rarely` it grows in large steps, since each move costs a GPU its recorded graphs."""
        self._moves_rarely = moves_rarely
        self.slots: dict[Owner, int] = {}  # in the order of the slots
        self.moves = 0  # of its tensors to new memory
        self._layers: list[list[Tensor]] = []  # keys and values, each [slots, kv heads, tokens, dim]

    def assign(self, owners: Iterable[Owner]) -> list[Owner]:
        """Keep just these owners, moving as few as possible to close the gaps. Returns those that are new."""
        wanted = dict.fromkeys(owners)
        new = [owner for owner in wanted if owner not in self.slots]
        kept = {slot: owner for owner, slot in self.slots.items() if owner in wanted}
        gaps = [slot for slot in range(len(kept)) if slot not in kept]
        beyond = [slot for slot in kept if slot >= len(kept)]
        for gap, slot in zip(gaps, beyond, strict=True):
            kept[gap] = kept.pop(slot)
            for layer in self._layers:
                for tensor in layer:
                    tensor[gap] = tensor[slot]
        self.slots = {owner: slot for slot, owner in enumerate([*(kept[slot] for slot in sorted(kept)), *new])}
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
        if not self._layers:
            self._layers = [[_without_tokens(tensor) for tensor in layer] for layer in like._layers]
        slots, _, tokens, _ = self._layers[0][0].shape
        if size[0] > slots or size[1] > tokens:
            for layer in range(len(self._layers)):
                self.read(layer, size)

    def read(self, layer: int, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
        """Returns views of so many slots and tokens. Beyond an owner's tokens they hold stale but finite numbers."""
        key, value = (self._grown(tensor, *size) for tensor in self._layers[layer])
        if key is not self._layers[layer][0]:
            self.moves += 1
        self._layers[layer] = [key, value]
        return key[: size[0], :, : size[1]], value[: size[0], :, : size[1]]

    def allocated(self, layer: int) -> list[Tensor]:
        """Returns a layer's keys and values with all their spare room, for a kernel that knows each owner's length."""
        return self._layers[layer]

    def copy_of(self, owner: Owner, length: int) -> list[list[Tensor]]:
        """Copies the owner's keys and values of [kv heads, tokens, dim] for each layer."""
        return [[tensor[self.slots[owner], :, :length].clone() for tensor in layer] for layer in self._layers]

    def _grown(self, tensor: Tensor, slots: int, length: int) -> Tensor:
        old_slots, heads, old_length, dim = tensor.shape
        if slots <= old_slots and length <= old_length:
            return tensor
        if self._moves_rarely:
            slots, length = rounded(slots, 64), rounded(max(length, _FEWEST_TOKENS), 1024)
        else:
            length += length // 4 + 16
        larger = tensor.new_zeros(slots, heads, max(old_length, length), dim)
        larger[: min(slots, old_slots), :, :old_length] = tensor[:slots]
        return larger


def rounded(size: int, fine_above: int) -> int:
    """Rounds up to a power of two, or above `fine_above` to a quarter of one, which wastes less."""
    unit = 1 << ((size - 1).bit_length() - (3 if size > fine_above else 0))
    return -(-size // unit) * unit


def _without_tokens(tensor: Tensor) -> Tensor:
    return tensor.new_zeros(0, tensor.shape[1], 0, tensor.shape[3])
