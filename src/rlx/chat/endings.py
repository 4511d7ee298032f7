"""How a family ends a turn: the tokens at which the model stops, and the marks that its template writes there."""

import itertools
import re
from dataclasses import dataclass
from functools import cached_property, partial

from rlx.chat import probes
from rlx.chat.adapt import TemplateCapabilities
from rlx.chat.formats import CALL_END_TOKENS, NEXT_TURN_TOKENS
from rlx.chat.template import ChatTemplate
from rlx.chat.tokenizer import ModelTokenizer, any_of


@dataclass(frozen=True)
class TurnEndings:
    """These are the ways in which one model's turns end: its end tokens, and what its template writes around them."""

    tokens: dict[str, int]  # those of the end tokens that text can spell, by their text
    token_ids: frozenset[int]  # all at which the model stops
    next_turn_tokens: frozenset[str]  # end tokens that begin the next message, as GLM's <|user|> does
    after_answer: str  # the end token for an answer that the template leaves without one
    after_call: str  # the end token for a turn with calls that the template leaves without one
    before_end_token: str  # what the template writes between an answer and its end token, as Cohere's does
    end_text: str  # what it ends turns with if that is no token, so that the model must add an end token
    next_user: str  # what follows an earlier answer, if that has neither an end token nor an end text
    user_header: str  # what stands between an end token and the user's text
    is_marked: bool  # whether anything but white space follows an answer
    ends_with_token: bool  # whether a last answer has an end token

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """Finds where a turn may end in a rendering."""
        return any_of([*self.tokens, self.end_text, self.next_user])


@dataclass(frozen=True)
class _TextAfterTurns:
    """This is the text that a template writes after each kind of turn, up to the content of the next message."""

    last_answer: str
    earlier_answer: str
    call: str
    question: str | None  # only for a template that begins the next answer even if it is not asked to


def find_endings(tokenizer: ModelTokenizer, template: ChatTemplate, capabilities: TemplateCapabilities) -> TurnEndings:
    """Return the declared end tokens, and those that the template ends turns with.

    A base model declares only the former.
    """
    pretrained_tokenizer = tokenizer.pretrained
    after = _text_after_turns(template, capabilities)
    added = {
        token.content: id
        for id, token in pretrained_tokenizer.added_tokens_decoder.items()
        if id < tokenizer.vocabulary_size
    }
    tokens = {text: id for text, id in added.items() if id in tokenizer.eos_token_ids}
    tokens |= {token: added[token] for token in _undeclared(after, added, tokens, capabilities)}
    eos = (
        pretrained_tokenizer.eos_token
        if pretrained_tokenizer.eos_token in tokens
        else min(tokens, key=tokens.__getitem__, default="")
    )

    end_token = any_of(list(tokens))
    in_last, in_earlier, in_call = map(end_token.search, (after.last_answer, after.earlier_answer, after.call))
    end_text = "" if in_last else after.last_answer.strip()
    begins_next_turn = [in_earlier[0]] if in_earlier and not after.last_answer.strip() else []
    earlier_answer_has_end = in_earlier or (end_text and end_text in after.earlier_answer)
    return TurnEndings(
        tokens=tokens,
        token_ids=tokenizer.eos_token_ids | set(tokens.values()),
        next_turn_tokens=frozenset([*NEXT_TURN_TOKENS, *begins_next_turn]),
        after_answer=begins_next_turn[0] if begins_next_turn else eos,
        after_call=in_call[0] if in_call and not end_text else eos,
        before_end_token=after.last_answer[: in_last.start()].strip() if in_last else "",
        end_text=end_text,
        next_user="" if earlier_answer_has_end else after.earlier_answer.rstrip(),
        user_header=after.earlier_answer[in_earlier.end() :].strip() if in_earlier else "",
        is_marked=bool((after.last_answer + after.earlier_answer).strip()),
        ends_with_token=bool(in_last),
    )


def _text_after_turns(template: ChatTemplate, capabilities: TemplateCapabilities) -> _TextAfterTurns:
    render = partial(probes.try_render, template, capabilities)
    answer = probes.assistant(probes.ANSWER)
    call = probes.assistant("", {"text": probes.VALUE})
    with_next_question = render([probes.USER, answer, probes.USER], add_generation_prompt=True)
    with_result = render([probes.USER, call, *probes.results(call)], [probes.TOOL])
    question = render([probes.USER])
    always_prompts = question == render([probes.USER], add_generation_prompt=True)
    return _TextAfterTurns(
        last_answer=render([probes.USER, answer]).partition(probes.ANSWER)[2],
        earlier_answer=with_next_question.partition(probes.ANSWER)[2].partition(probes.QUESTION)[0],
        call=with_result.partition(probes.VALUE)[2].partition(probes.RESULT)[0],
        question=question.partition(probes.QUESTION)[2] if always_prompts else None,
    )


def _undeclared(
    after: _TextAfterTurns, added: dict[str, int], declared: dict[str, int], capabilities: TemplateCapabilities
) -> list[str]:
    """Return the added tokens that end a turn in this template, where no declared one does."""
    after_calls = [token for token in CALL_END_TOKENS if token in added and token in after.call]
    last, earlier = _leading_tokens(after.last_answer, added), _leading_tokens(after.earlier_answer, added)
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(last, earlier, strict=False))
    after_every_answer = [token for token, _ in pairs]
    if not after_every_answer:
        # Olmo ends the two in different ways. gpt-oss ends an earlier one with the token that also ends its reasoning.
        return [token for token in last[:1] + earlier[:1] if token != capabilities.marks.closing] + after_calls
    if after.question is not None:  # the next answer's header follows too, so take the token that also ends a question
        ends_question = _leading_tokens(after.question, added)[:1]
        after_every_answer = [token for token in after_every_answer if token in ends_question] or after_every_answer
    return after_calls if declared.keys() & after_every_answer else after_every_answer[-1:] + after_calls


def _leading_tokens(text: str, added: dict[str, int]) -> list[str]:
    """Return the added tokens that the text begins with, with at most white space between them."""
    pattern = any_of([token for token in added if token.strip() and token in text])
    leading = []
    text = text.lstrip()
    while token := pattern.match(text):
        leading.append(token[0])
        text = text[token.end() :].lstrip()
    return leading
