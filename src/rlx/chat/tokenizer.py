"""Text to token ids, and token ids to text."""

import functools
import re
from collections.abc import Sequence

import numpy as np

from rlx.config.sections import ModelConfig
from rlx.errors import UserError
from rlx.models import pretrained
from rlx.records import Ints

_CHARACTERS_PER_TOKEN = 6  # more than in most text
_PIECE_CHARS = 2**15  # how much of a very long text is encoded at a time, to count its tokens
_TOKENS_PER_CUT = 64  # the most tokens that a cut between two pieces adds
_CONTEXT_TOKENS = 4  # enough to hold a whole character


class ModelTokenizer:
    """This is a model's tokenizer, together with the limits of the model's vocabulary and context."""

    def __init__(self, model: ModelConfig) -> None:
        config = pretrained.load_config(model)
        self.pretrained = pretrained.load_tokenizer(model)
        self.eos_token_ids = pretrained.eos_token_ids(model, config, self.pretrained)  # those that its files declare
        self.max_seq_len = pretrained.context_length(model, config)
        self.has_experts = pretrained.has_experts(config)
        self.pad_token_id: int | None = getattr(config.get_text_config(), "pad_token_id", None)
        self.vocabulary_size: int = config.get_text_config().vocab_size
        self._encode_cached = functools.lru_cache(maxsize=256)(self.encode)
        special = [token.content for token in self.pretrained.added_tokens_decoder.values() if token.special]
        self._special_token = any_of(special)
        # SentencePiece decodes each ▁ as a space, also inside a special token such as DeepSeek's.
        self._tokens_with_word_separator = {
            id: token.content
            for id, token in self.pretrained.added_tokens_decoder.items()
            if "▁" in token.content.strip("▁")
        }

    def encode(self, text: str) -> Ints:
        """Return the tokens of a text from its start."""
        # A template writes its own BOS; the tokenizer would add a second.
        token_ids = self._encode(text, add_special_tokens=not self.pretrained.chat_template)
        if not len(token_ids):
            raise UserError("A prompt became no tokens. Check model.tokenizer and model.chat_template.")
        return token_ids

    def encode_shared(self, text: str) -> Ints:
        """Encodes a prompt that all episodes of a group begin with, and remembers it."""
        return self.encode(text) if self._may_be_far_too_long(text) else self._encode_cached(text)

    def encode_after(self, before: str, text: str) -> Ints:
        """Return the tokens of a text that follows `before`.

        On its own, SentencePiece would put a space in front of it.
        """
        start = self._encode(before, add_special_tokens=False)
        together = self._encode(before + text, add_special_tokens=False)
        if np.array_equal(together[: len(start)], start):
            return together[len(start) :]
        return self._encode(text, add_special_tokens=False)

    def encode_with_spans(self, text: str, spans: Sequence[tuple[int, int]]) -> tuple[Ints, list[slice]]:
        """Return the tokens of a full rendering, and for each span of characters the tokens that hold any of them."""
        if self._may_be_far_too_long(text) and len(token_ids := self.encode(text)) > self.max_seq_len:
            return token_ids, [slice(self.max_seq_len, None)]  # too long for any use
        if not self.pretrained.is_fast:  # it gives no offsets
            token_ids = self.encode(text)
            return token_ids, [
                slice(shared_length(self.encode(text[:start]), token_ids), len(self.encode(text[:stop])))
                for start, stop in spans
            ]
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        encoding = self.pretrained(_well_formed(text), **options)
        ends = np.maximum.accumulate([end for _, end in encoding["offset_mapping"]])
        tokens = [slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1) for start, stop in spans]
        return self._in_vocabulary(np.array(encoding["input_ids"], np.int32), text), tokens

    def _may_be_far_too_long(self, text: str) -> bool:
        return len(text) > max(_CHARACTERS_PER_TOKEN * self.max_seq_len, _PIECE_CHARS)

    def _prefix_beyond_context(self, text: str) -> str:
        """Return the text, or a prefix of it that already seems to exceed the context, since encoding all would take
        long.
        """
        if not self._may_be_far_too_long(text):
            return text
        tokens = 0
        for start in range(0, len(text), _PIECE_CHARS):
            piece = self.pretrained.encode(text[start : start + _PIECE_CHARS], add_special_tokens=False, verbose=False)
            tokens += len(piece) - _TOKENS_PER_CUT
            if tokens > self.max_seq_len:
                return text[: start + _PIECE_CHARS]
        return text

    def _encode(self, text: str, add_special_tokens: bool) -> Ints:
        text = _well_formed(text)
        encode = functools.partial(self.pretrained.encode, add_special_tokens=add_special_tokens, verbose=False)
        start = self._prefix_beyond_context(text)
        token_ids = np.array(encode(start), np.int32)
        if len(start) < len(text) and len(token_ids) <= self.max_seq_len:  # one token may swallow whole pieces
            token_ids = np.array(encode(text), np.int32)
        return self._in_vocabulary(token_ids, text)

    def _in_vocabulary(self, token_ids: Ints, text: str) -> Ints:
        if token_ids.max(initial=0) >= self.vocabulary_size:
            raise UserError(
                f"The prompt {text!r:.80} has tokens outside the model's {self.vocabulary_size}. "
                "Check that model.tokenizer and model.chat_template belong to this model."
            )
        return token_ids

    def decode(self, token_ids: Ints, preceding_tokens: Ints | None = None) -> str:
        """Return the text of these tokens.

        SentencePiece drops a space at the start, unless there are `preceding_tokens`.
        """
        if preceding_tokens is not None:
            context = preceding_tokens[-_CONTEXT_TOKENS:]
            before = self._decode(context)
            together = self._decode(np.concatenate([context, token_ids]))
            if together.startswith(before):
                return together[len(before) :]
        return self._decode(token_ids)

    def _decode(self, token_ids: Ints) -> str:
        ids = token_ids.tolist()
        text = self.pretrained.decode(ids, clean_up_tokenization_spaces=False)
        for id in self._tokens_with_word_separator.keys() & ids:
            token = self._tokens_with_word_separator[id]
            text = text.replace(token.replace("▁", " "), token)
        return text

    def without_special_tokens(self, text: str) -> str:
        return self._special_token.sub("", text)


def any_of(texts: Sequence[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of these texts, and the longest where several begin at one position."""
    longest_first = sorted((text for text in texts if text), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")  # the latter matches nothing


def shared_length(first: Ints, second: Ints) -> int:
    """Return how many tokens two sequences have in common at their start."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


def _well_formed(text: str) -> str:
    """Return the text without halves of surrogate pairs, which JSON can carry and tokenizers refuse."""
    return text.encode(errors="replace").decode()
