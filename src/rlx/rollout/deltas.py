"""Sequences that are stored as what they add to another, since each prompt of an episode repeats the one before."""

import itertools
import zlib
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from rlx.chat.tokenizer import shared_length
from rlx.records import Ints, Message

S = TypeVar("S", Ints, list[Message])


@dataclass(frozen=True, slots=True, eq=False)
class Delta(Generic[S]):
    """A delta is a sequence that consists of the first `shared` items of `base`, and then `new`."""

    base: "Delta[S] | None"
    shared: int
    new: S

    def __len__(self) -> int:
        return self.shared + len(self.new)

    def pieces(self) -> list[S]:
        pieces = []
        length = len(self)
        delta: Delta[S] | None = self
        while delta is not None:
            if (needed := length - delta.shared) > 0:
                pieces.append(delta.new if needed == len(delta.new) else delta.new[:needed])
                length = delta.shared
            delta = delta.base
        return pieces[::-1]


def messages_of(delta: Delta[list[Message]]) -> list[Message]:
    return list(itertools.chain(*delta.pieces()))


def token_delta(base: Delta[Ints] | None, token_ids: Ints) -> Delta[Ints]:
    if base is None:
        return Delta(None, 0, token_ids)  # not a copy, since the episodes of a group share their first prompt
    shared = shared_length(np.concatenate(base.pieces()), token_ids)
    return Delta(base, shared, token_ids[shared:].copy())


def message_delta(
    base: Delta[list[Message]] | None, earlier: list[Message], messages: list[Message]
) -> Delta[list[Message]]:
    """`earlier` are the messages of `base`."""
    shared = len(earlier)
    if messages[:shared] != earlier:
        pairs = zip(earlier, messages, strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
    return Delta(base, shared, messages[shared:])


@dataclass(frozen=True, slots=True)
class TextDigest:
    """A digest is the length and the checksum of a text, which are enough to tell whether another begins with it."""

    length: int = 0
    checksum: int = 0

    def extended(self, text: str) -> "TextDigest":
        return TextDigest(self.length + len(text), zlib.crc32(text.encode(errors="surrogatepass"), self.checksum))

    def begins(self, text: str) -> bool:
        return TextDigest().extended(text[: self.length]) == self
