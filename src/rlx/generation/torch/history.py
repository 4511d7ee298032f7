"""The keys and values of episodes that are between turns, so that a history is not prefilled again."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlx.generation.torch.states import Snapshot
from rlx.models.forest import common_prefix
from rlx.records import Ints, Request
from rlx.routes import Routes

Span = list[list[Tensor]]  # for each layer, keys and values of [kv heads, tokens, dim]

_USUAL_TOKEN_BYTES = 2**15  # for a model without attention


@dataclass(frozen=True)
class History:
    """A `History` is the KV cache of an episode's turns so far."""

    token_ids: Ints
    spans: list[Span]  # end to end; the prompt's is shared by all that answered it
    # A recurrent state cannot be cut back, so a hybrid model goes on only from one of these, the shortest first.
    snapshots: list[Snapshot] = field(default_factory=list)
    routes: Routes | None = None  # of `token_ids`, under router replay

    @property
    def size(self) -> int:
        """Count its tokens, and its recurrent states as the tokens whose keys and values would take their memory."""
        state_bytes = sum(state.nbytes for snapshot in self.snapshots for state in snapshot.states)
        token_bytes = sum(tensor[:, 0].nbytes for layer in self.spans[0] for tensor in layer) or _USUAL_TOKEN_BYTES
        return len(self.token_ids) + state_bytes // token_bytes

    def usable(self, known: int) -> int:
        """Return after how many tokens a sequence can go on, if it begins with `known` of these."""
        if not self.snapshots:
            return known
        return max((snapshot.length for snapshot in self.snapshots if snapshot.length <= known), default=0)

    def states_after(self, length: int) -> list[Tensor]:
        return next(snapshot.states for snapshot in self.snapshots if snapshot.length == length)

    def layer(self, layer: int, length: int) -> list[Tensor]:
        """Returns the keys and values of the first tokens, each [tokens, kv heads, dim]."""
        parts = zip(*(span[layer] for span in self.spans), strict=True)
        return [torch.cat(tensors, 1)[:, :length].transpose(0, 1) for tensors in parts]


class Histories:
    """This is the prefix cache. An episode is served only its `History`, since sharing would make timing matter."""

    def __init__(self, max_tokens: int) -> None:
        self._room = self.max_tokens = max_tokens
        self._kept: dict[int | None, History] = {}

    def has_room(self, request: Request, generated: int) -> bool:
        return request.episode is not None and len(request.prompt_ids) + generated <= self._room

    def keep(self, request: Request, history: History) -> None:
        """When full, the newcomer is turned away: episodes take turns, so evicting the oldest would serve none."""
        self.drop(request.episode)
        if history.size <= self._room:
            self._kept[request.episode] = history
            self._room -= history.size

    def take(self, request: Request) -> tuple[History, int] | None:
        """Removes the episode's history, and returns it with the number of the prompt's tokens that it covers.

        The prompt's last token is never among those, so that there is one to draw from.
        """
        if not (history := self.drop(request.episode)):
            return None
        known = history.usable(common_prefix(history.token_ids, request.prompt_ids[:-1]))
        return (history, known) if known else None

    def drop(self, episode: int | None) -> History | None:
        history = self._kept.pop(episode, None)
        self._room += history.size if history else 0
        return history

    def clear(self) -> None:
        self._kept = {}
        self._room = self.max_tokens
