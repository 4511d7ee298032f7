"""How a family ends a turn: the tokens at which the model stops, and the marks that its template writes there."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property

from rlx.chat import probes
from rlx.chat.adapt import Traits
from rlx.chat.codec import Codec, any_of
from rlx.chat.formats import CALL_END_TOKENS, OPENING_END_TOKENS
from rlx.chat.template import ChatTemplate


@dataclass(frozen=True)
class Endings:
    tokens: dict[str, int]  # those of the end tokens that text can spell, by their text
    token_ids: frozenset[int]  # all at which the model stops
    openers: frozenset[str]  # end tokens that begin the next message
    after_answer: str  # the end token for an answer that the template leaves without one
    after_call: str  # the same for a turn with calls
    trailer: str  # what the template writes between an answer and its end token
    closing: str  # what it ends turns with if that is no token, so that the model must add an end token
    next_user: str  # what follows an earlier answer, if that has neither an end token nor a closing
    is_marked: bool  # whether anything but white space follows an answer
    ends_with_token: bool  # whether a last answer has an end token

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Finds where a turn may end in a rendering."""
        return any_of([*self.tokens, self.closing, self.next_user])


def find_endings(codec: Codec, template: ChatTemplate, traits: Traits) -> Endings:
    """The declared end tokens, and those that the template ends turns with. A base model declares only the former."""
    tokenizer = codec.tokenizer
    added = {token.content: id for id, token in tokenizer.added_tokens_decoder.items() if id < codec.vocabulary_size}
    tokens = {text: id for text, id in added.items() if id in codec.eos_token_ids}
    answer, call = probes.assistant(probes.ANSWER), probes.assistant("", {"text": probes.VALUE})

    def shown(*messages: dict[str, str], tools: bool = False, for_answer: bool = False) -> str:
        return probes.attempt(template, traits, [probes.USER, *messages], [probes.TOOL] * tools, for_answer=for_answer)

    last = shown(answer).partition(probes.ANSWER)[2]
    earlier = shown(answer, probes.USER, for_answer=True).partition(probes.ANSWER)[2].partition(probes.QUESTION)[0]
    called = shown(call, *probes.results(call), tools=True).partition(probes.VALUE)[2].partition(probes.RESULT)[0]

    last_tokens, earlier_tokens = _leading_tokens(last, added), _leading_tokens(earlier, added)
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(last_tokens, earlier_tokens, strict=False))
    if shared := [token for token, _ in pairs]:
        if shown() == shown(for_answer=True):  # it always begins the next answer, so other tokens follow its end token
            after_question = _leading_tokens(shown().partition(probes.QUESTION)[2], added)[:1]
            shared = [token for token in shared if token in after_question] or shared
        undeclared = [] if tokens.keys() & shared else shared[-1:]
    else:
        # gpt-oss ends an earlier answer with the token that also ends its reasoning.
        undeclared = [token for token in last_tokens[:1] + earlier_tokens[:1] if token != traits.marks.closing]
    undeclared += [token for token in CALL_END_TOKENS if token in added and token in called]
    tokens |= {token: added[token] for token in undeclared}

    end_token = any_of(list(tokens))
    eos = next((text for text in (tokenizer.eos_token, *sorted(tokens, key=added.__getitem__)) if text in tokens), "")
    in_last, in_earlier, in_called = (end_token.search(text) for text in (last, earlier, called))
    closing = "" if in_last else last.strip()
    opens_next = in_earlier if not last.strip() else None
    return Endings(
        tokens=tokens,
        token_ids=codec.eos_token_ids | set(tokens.values()),
        openers=frozenset([*OPENING_END_TOKENS, *([opens_next[0]] if opens_next else [])]),
        after_answer=opens_next[0] if opens_next else eos,
        after_call=in_called[0] if in_called and not closing else eos,
        trailer=last[: in_last.start()].strip() if in_last else "",
        closing=closing,
        next_user="" if in_earlier or (closing and closing in earlier) else earlier.rstrip(),
        is_marked=bool((last + earlier).strip()),
        ends_with_token=bool(in_last),
    )


def _leading_tokens(text: str, added: dict[str, int]) -> list[str]:
    """The added tokens that the text begins with, with at most white space between them."""
    pattern, leading = any_of([token for token in added if token.strip() and token in text]), []
    while token := pattern.match(text := text.lstrip()):
        leading.append(token[0])
        text = text[token.end() :]
    return leading
