"""The tokens of a conversation that someone else wrote, with loss on the assistant's turns."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rlx.chat.adapt import one_call_at_a_time
from rlx.chat.format import ChatFormat
from rlx.chat.messages import plain_tool
from rlx.chat.reasoning import reasoning_and_answer
from rlx.chat.turns import PromptText, TemplateInput, TurnWriter, WrittenTurn, shared_start
from rlx.errors import UserError
from rlx.records import Ints, Message, TokenSequence, Tool

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Span:
    """A span is the range of characters in a turn that carry loss."""

    start: int
    stop: int
    added: str = ""  # an end token that is put after them, since the template writes none there


@dataclass
class _Rendering:
    """This is a conversation rendered up to the end of a trained turn, with its trained spans from last to first."""

    text: str
    spans: list[_Span]


def tokenize_for_training(
    chat_format: ChatFormat, messages: list[Message], first: int, tools: Sequence[Tool]
) -> list[TokenSequence]:
    """Tokenizes a conversation for SFT or DPO, with loss on the assistant's turns from `first` on, unless of weight 0.

    The last of them ends a sequence, which is the template's text of the conversation. An earlier turn is trained in
    that sequence if it stands there in full and after the prompt that it would be sampled from. If not, it ends
    another.
    """
    writer = chat_format.turn_writer
    plain = chat_format.normalize_messages(messages)
    for index, message in enumerate(messages):
        if index >= first and message["role"] == "assistant" and message.get("weight", 1):
            plain[index]["is_trained"] = True
    plain = one_call_at_a_time(plain, writer.capabilities)
    trained = [index for index, message in enumerate(plain) if message.pop("is_trained", False)]
    context = TemplateInput(plain, list(map(plain_tool, tools)))
    if any(reasoning_and_answer(plain[index], writer.marks)[0] for index in trained):
        chat_format.require_reasoning()
    if not writer.template.exists:
        return [_joined_turns(chat_format, context, trained)]
    texts: list[_Rendering] = []
    for index in reversed(trained):
        before = context.of(plain[:index])
        prompt = writer.prompt(before)
        written = functools.cache(functools.partial(_written, writer, before, prompt, plain[index]))
        for later in texts:
            if span := _span_in(later.text, writer, prompt, plain[index : index + 2], written):
                later.spans.append(span)
                break
        else:
            text = prompt.history + written().text + written().end
            texts.append(_Rendering(text, [_Span(_start(prompt, written().text), len(text))]))
    return [_sequence(chat_format, text) for text in reversed(texts)]


def tokenize_for_reward_model(
    chat_format: ChatFormat, messages: Sequence[Message], tools: Sequence[Tool] = ()
) -> TokenSequence:
    """Tokenizes a conversation for a reward model, which is read at the last token that is no padding."""
    tokenizer = chat_format.tokenizer
    context = TemplateInput(chat_format.normalize_messages(list(messages)), list(map(plain_tool, tools)))
    token_ids = tokenizer.encode(chat_format.turn_writer.render(context, add_generation_prompt=False))
    length = int(np.flatnonzero(token_ids != tokenizer.pad_token_id).max(initial=0)) + 1
    return TokenSequence(token_ids[:length], np.arange(length) == length - 1, scored_after=True)


def _written(writer: TurnWriter, context: TemplateInput, prompt: PromptText, message: Message) -> WrittenTurn:
    written = writer.write(context, prompt, message)
    if not any(map(written.end.endswith, writer.endings.tokens)):
        raise UserError("The model has no token to end an answer. Set model.config_overrides.eos_token_id.")
    if not written.found.has_calls:
        raise UserError("The chat template leaves this row's tool calls out. Set another in model.chat_template.")
    if not written.found.has_answer:
        if "tool_calls" not in message and not writer.as_reply(written.text):
            raise UserError("The chat template leaves this row's answer out. Check model.chat_template.")
        _warn_of_changed_text("tool_calls" in message)
    return written


@functools.cache
def _warn_of_changed_text(has_calls: bool) -> None:
    kind = "the text beside tool calls" if has_calls else "some answers"
    log.warning("The chat template changes or leaves out %s, and what it writes is what is trained.", kind)


def _start(prompt: PromptText, turn: str) -> int:
    """Return where the loss begins: after as much of the prompt's opening as the turn has too."""
    return len(prompt.history) + shared_start(prompt.opening, turn)


def _span_in(
    text: str, writer: TurnWriter, prompt: PromptText, messages: list[Message], written: Callable[[], WrittenTurn]
) -> _Span | None:
    """Return the span of the first of the two messages in a later rendering.

    It is None if it cannot be trained there.
    """
    start = len(prompt.history)
    endings = writer.endings
    if not text.startswith(prompt.history):
        return None
    if not (found := writer.find_earlier(text, start, messages[0], messages[1]["role"])):
        return None
    turn = text[start : found.end]
    follows_prompt = turn.startswith(prompt.opening) and not (
        writer.is_open(prompt.opening) and writer.marks.closing not in turn
    )
    has_lost_empty_block = writer.marks.closing in messages[0]["content"] and writer.marks.closing not in turn
    is_doubtful = has_lost_empty_block or writer.second_block.match(turn) or not follows_prompt
    if is_doubtful and turn != written().text:
        return None
    if found.mark in endings.tokens:
        return _Span(_start(prompt, turn), found.end + len(found.mark))
    end_text = found.mark if found.mark == endings.end_text else ""
    return _Span(_start(prompt, turn), found.end + len(end_text), added=endings.after_answer)


def _sequence(chat_format: ChatFormat, rendering: _Rendering) -> TokenSequence:
    text = ""
    spans = []
    position = 0
    for span in reversed(rendering.spans):
        turn, after = _with_learnable_end(chat_format, rendering.text[span.start : span.stop] + span.added)
        text += rendering.text[position : span.start]
        spans.append((len(text), len(text) + len(turn)))
        text += turn + after
        position = span.stop
    token_ids, turns = chat_format.tokenizer.encode_with_spans(text[: spans[-1][1]], spans)
    loss_mask = np.zeros(len(token_ids), bool)
    for tokens in turns:
        loss_mask[tokens] = True
    loss_mask[0] = False  # nothing predicts the first token
    return TokenSequence(token_ids, loss_mask)


def _with_learnable_end(chat_format: ChatFormat, turn: str) -> tuple[str, str]:
    """Return the turn with an end token that the model can learn, and any token that must begin the next message."""
    for token in chat_format.unlearnable_ends:
        if turn.endswith(token):
            after = token if token in chat_format.endings.next_turn_tokens else ""
            return turn.removesuffix(token) + chat_format.tokenizer.pretrained.eos_token, after
    return turn, ""


def _joined_turns(chat_format: ChatFormat, context: TemplateInput, trained: list[int]) -> TokenSequence:
    """Return the sequence for a model without a template. As in a rollout, each answer follows its prompt's tokens."""
    tokenizer, writer = chat_format.tokenizer, chat_format.turn_writer
    pieces: list[Ints] = []  # prompts and answers in turn
    shown = 0  # the characters of the rendering that those cover
    for index in trained:
        before = context.of(context.messages[:index])
        prompt = writer.prompt(before)
        written = _written(writer, before, prompt, context.messages[index])
        pieces.append(
            tokenizer.encode_after(written.end, prompt.text[shown:]) if pieces else tokenizer.encode(prompt.text)
        )
        pieces.append(tokenizer.encode_after("", written.text.removeprefix(prompt.opening) + written.end))
        shown = len(writer.render(context.of(context.messages[: index + 1]), add_generation_prompt=False))
    loss_mask = np.repeat(np.arange(len(pieces)) % 2 == 1, list(map(len, pieces)))
    return TokenSequence(np.concatenate(pieces), loss_mask)
