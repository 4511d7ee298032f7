"""Token ids to text. For a byte-level vocabulary a table does it, many times as fast as the tokenizer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.records import Ints


def speller(tokenizer: Any, vocabulary: int) -> Callable[[Ints], str]:
    # SentencePiece turns each ▁ into a space, also inside marks such as DeepSeek's.
    marks = {
        id: token.content for id, token in tokenizer.added_tokens_decoder.items() if "▁" in token.content.strip("▁")
    }

    def by_tokenizer(token_ids: Ints) -> str:
        text = tokenizer.decode(token_ids.tolist(), clean_up_tokenization_spaces=False)
        for id in marks.keys() & token_ids.tolist():
            text = text.replace(marks[id].replace("▁", " "), marks[id])
        return text

    if type(getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)).__name__ != "ByteLevel":
        return by_tokenizer
    # GPT-2's alphabet: a printable byte stands for itself, and the others are counted on from 256.
    unprintable = [*range(33), *range(127, 161), 173]
    alphabet = {byte: byte for byte in range(256) if byte not in unprintable} | dict(enumerate(unprintable, 256))
    letters, table = set(map(chr, alphabet)), [b""] * max(vocabulary, len(tokenizer))
    for token, id in tokenizer.get_vocab().items():
        if id < len(table):
            table[id] = token.translate(alphabet).encode("latin-1") if letters.issuperset(token) else token.encode()
    # One flat array, since joining a Python object for each token takes twice as long.
    spellings, sizes = np.frombuffer(b"".join(table), np.uint8), np.array([len(token) for token in table])
    ends = sizes.cumsum()

    def by_table(token_ids: Ints) -> str:
        lengths = sizes.take(token_ids)
        offsets = (ends.take(token_ids) - lengths.cumsum()).repeat(lengths)
        return spellings.take(offsets + np.arange(len(offsets))).tobytes().decode(errors="replace")

    probe = np.append(
        np.random.RandomState(0).randint(len(tokenizer), size=1000), list(tokenizer.added_tokens_decoder)
    ).astype(np.int32)
    return by_table if by_table(probe) == by_tokenizer(probe) else by_tokenizer  # a class may decode in its own way
