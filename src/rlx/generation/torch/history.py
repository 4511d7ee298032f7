"""The keys and values of episodes that are between turns, so that a history is not prefilled again."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rlx.models.forest import common_prefix
from rlx.records import Ints, Request

Span = list[list[Tensor]]  # for each layer, keys and values of [kv heads, tokens, dim]


@dataclass(frozen=True)
class History:
    """A `History` is the KV cache of an episode's turns so far."""

    token_ids: Ints
    spans: list[Span]  # end to end; the prompt's is shared by all that answered it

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
        if len(history.token_ids) <= self._room:
            self._kept[request.episode] = history
            self._room -= len(history.token_ids)

    def take(self, request: Request) -> tuple[History, int] | None:
        """Removes the episode's history, and returns it with the number of the prompt's tokens that it covers.

        The prompt's last token is never among those, so that there is one to draw from.
        """
        if not (history := self.drop(request.episode)):
            return None
        known = common_prefix(history.token_ids, request.prompt_ids[:-1])
        return (history, known) if known else None

    def drop(self, episode: int | None) -> History | None:
        history = self._kept.pop(episode, None)
        self._room += len(history.token_ids) if history else 0
        return history

    def clear(self) -> None:
        self._kept = {}
        self._room = self.max_tokens
