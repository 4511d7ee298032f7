"""The tokens of an episode. Sampled ids are kept, and only what is new in a conversation is encoded.

A prompt continues an earlier turn if the client echoed that turn's answer and the template still shows the history as
it was sampled. Otherwise the episode branches, so every token is trained in the context that it was sampled in.
"""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rlx.chat.format import ChatFormat
from rlx.chat.messages import plain_tool, says_the_same
from rlx.chat.template import Variables
from rlx.chat.turns import PromptText, TemplateInput
from rlx.records import Completion, Ints, Message, Reply, TokenSequence, Tool
from rlx.rollout.deltas import Delta, TextDigest, message_delta, messages_of, token_delta
from rlx.routes import Routes, routes_of_sequence


@dataclass(frozen=True, slots=True)
class TurnStart:
    """A turn's start is what its prompt ends with, and what is needed to know that prompt again."""

    history: TextDigest  # of the template's text before the turn; the ids may spell earlier answers otherwise
    settings: TextDigest  # of the tools and the template's variables
    text: str  # the start of the turn that the prompt holds: an opening of the reasoning, or a prefill
    answer_so_far: str  # the same as the start of a reply
    prefill: Message | None = None


@dataclass(frozen=True)
class Prompt:
    """A prompt is a request as the model will see it. It lives only until it is answered."""

    context: TemplateInput
    token_ids: Ints
    start: TurnStart
    continues: "StoredTurn | None" = None
    new_text: str = ""  # what was encoded: all after the turn that it continues, or else all of the prompt

    @property
    def prefill(self) -> str:
        """Return the start of the reply, if the client wrote one."""
        return self.start.answer_so_far if self.start.prefill else ""

    @property
    def known_routes(self) -> int:
        """Return for how many of the first tokens an earlier turn has reported the routes."""
        return sum(map(len, self.continues.routes())) if self.continues else 0


@dataclass(frozen=True)
class Turn:
    """A turn is a prompt and its answer."""

    number: int  # in the order of the requests
    prompt: Prompt
    completion: Completion
    reply: Reply


@dataclass(frozen=True, slots=True, eq=False)
class StoredTurn:
    """This is a turn as the transcript keeps it, with only the part of its prompt that is new."""

    number: int
    continues: "StoredTurn | None"
    depth: int  # how many turns its chain has, up to this one
    messages: Delta[list[Message]]
    prompt_ids: Delta[Ints]
    start: TurnStart
    completion: Completion
    reply: Reply

    def token_ids(self) -> Ints:
        """Return the tokens of its prompt and of its answer."""
        return np.concatenate([*self.prompt_ids.pieces(), self.completion.token_ids])

    def routes(self) -> list[Routes]:
        """Return the routes of those tokens, in the parts that this turn and those that it continues have added."""
        parts = []
        turn: StoredTurn | None = self
        while turn is not None and turn.completion.routed_experts is not None:
            parts.append(turn.completion.routed_experts)
            turn = turn.continues
        return parts[::-1]


class Transcript:
    """A transcript holds the turns of one episode, and builds each new prompt on the tokens that were sampled."""

    def __init__(self, chat_format: ChatFormat) -> None:
        self.chat_format = chat_format
        self.turns: list[StoredTurn] = []
        # The turn that was added last, and its prompt's messages in one list. The next prompt usually begins with them.
        self._latest: StoredTurn | None = None
        self._latest_messages: list[Message] = []

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = (), variables: Variables = None) -> Prompt:
        """Return the prompt for the assistant's next turn."""
        plain = self._without_answered_prefills(self._normalized_like_latest(messages))
        if not plain:
            raise ValueError("There are no messages to answer.")
        context = TemplateInput(plain, list(map(plain_tool, tools)), variables)
        settings = TextDigest().extended(repr((context.tools, variables or {})))
        latest = next(self._echoed_turns(plain), None)
        if latest and (prompt := self._from_window(latest, context, settings)):
            return prompt
        if self._latest:  # a template can tell equal messages apart, as by the order of a call's arguments
            plain = self._without_answered_prefills(self.chat_format.normalize_messages(messages))
            context = context.of(plain)
        rendered = self.chat_format.turn_writer.prompt(context)
        for turn in self._echoed_turns(plain):
            tail = PromptText(rendered.history[turn.start.history.length :], rendered.opening)
            is_shown = turn.reply.reasoning in tail.history  # the quickest check, and the one that fails most often
            if not (is_shown and turn.start.history.begins(rendered.history)):
                continue
            if prompt := self._after(turn, context, settings, tail):
                return prompt
        start = self._turn_start(TextDigest().extended(rendered.history), settings, rendered.opening)
        return Prompt(context, self._encoded(None, rendered.text), start, None, rendered.text)

    def prefilled(self, prompt: Prompt, message: Message) -> Prompt:
        """Return the prompt for an answer that goes on from where this assistant's message ends."""
        if message.get("role") != "assistant" or message.get("tool_calls"):
            raise ValueError("Only a last message of the assistant, without tool calls, can be continued.")
        [prefill] = self.chat_format.normalize_messages([message])
        writer = self.chat_format.turn_writer
        is_empty = not prefill["content"] and "reasoning_content" not in prefill
        text = prompt.start.text if is_empty else writer.prefill(prompt.context, prefill)
        start = replace(prompt.start, text=text, answer_so_far=writer.as_reply(text), prefill=prefill)
        for turn in reversed(self.turns):  # an answer that was cut off goes on from its sampled ids
            if turn.start.history != start.history or self.chat_format.has_ended(turn.completion.token_ids):
                continue
            written = turn.start.text + turn.reply.text
            if not text.startswith(written) and says_the_same(prefill, turn.reply.message, writer.marks):
                start = replace(start, text=written, answer_so_far=turn.start.answer_so_far + turn.reply.text)
            if turn.reply.text and start.text.startswith(written):
                last = self.chat_format.tokenizer.decode(turn.completion.token_ids[-1:])
                new_text = start.text.removeprefix(written)
                new = self.chat_format.tokenizer.encode_after(last, new_text)
                return Prompt(prompt.context, np.concatenate([turn.token_ids(), new]), start, turn, new_text)
        if is_empty:
            return prompt
        new_text = prompt.new_text.removesuffix(prompt.start.text) + text
        return replace(prompt, token_ids=self._encoded(prompt.continues, new_text), start=start, new_text=new_text)

    def add(self, turn: Turn) -> None:
        prompt = turn.prompt
        continues = prompt.continues
        base = continues or (self.turns[-1] if self.turns else None)
        earlier = self._messages_of(base) if base else []
        messages = message_delta(base.messages if base else None, earlier, prompt.context.messages)
        if continues:  # then the prompt begins with all of that turn's, which saves comparing them
            shared = len(continues.prompt_ids)
            prompt_ids = Delta(continues.prompt_ids, shared, prompt.token_ids[shared:].copy())
        else:
            prompt_ids = token_delta(base.prompt_ids if base else None, prompt.token_ids)
        stored = StoredTurn(
            turn.number,
            continues,
            continues.depth + 1 if continues else 1,
            messages,
            prompt_ids,
            prompt.start,
            turn.completion,
            turn.reply,
        )
        bisect.insort(self.turns, stored, key=lambda each: each.number)
        self._latest, self._latest_messages = stored, earlier[: messages.shared] + messages.new

    def discard(self, turn: Turn) -> None:
        """Drops a turn whose answer never reached the agent, and so had no part in the episode's reward."""
        self.turns = [stored for stored in self.turns if stored.number != turn.number]

    def messages(self) -> list[Message]:
        """Return the conversation of the last turn, with its reply."""
        last = self.turns[-1]
        return self.chat_format.for_graders([*messages_of(last.messages), last.reply.message])

    def first_answer(self) -> int:
        """Return where the model's own answers begin among the messages of the last turn.

        Before that may stand examples.
        """
        messages = messages_of(self.turns[-1].messages)
        for turn in self.turns:
            index = len(turn.messages)
            if index < len(messages) and messages[index]["role"] == "assistant":
                return index
        return len(messages)

    def branches(self) -> list[list[StoredTurn]]:
        """Chains of turns that continue each other. Each turn is in exactly one."""
        chains: list[list[StoredTurn]] = []
        for turn in self.turns:
            if chain := next((chain for chain in chains if chain[-1] is turn.continues), None):
                chain.append(turn)
            else:
                chains.append([turn])
        return chains

    def _messages_of(self, turn: StoredTurn) -> list[Message]:
        return self._latest_messages if turn is self._latest else messages_of(turn.messages)

    def _normalized_like_latest(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages in their plain form. Those that equal the latest prompt's are in that form already."""
        normalize, known = self.chat_format.normalize_messages, self._latest_messages
        pairs = zip(messages, known, strict=False)
        earlier = [plain if message == plain else normalize([message])[0] for message, plain in pairs]
        return earlier + normalize(messages[len(known) :])

    def _without_answered_prefills(self, messages: list[Message]) -> list[Message]:
        """Return the messages without the prefills that the client has left before their replies, which begin with
        them.
        """
        for turn in self.turns:
            if not turn.start.prefill:
                continue
            index = len(turn.messages)
            if index + 1 < len(messages) and messages[index] == turn.start.prefill:
                is_answered = says_the_same(messages[index + 1], turn.reply.message, self.chat_format.reasoning_marks)
                if is_answered:
                    messages = messages[:index] + messages[index + 1 :]
        return messages

    def _echoed_turns(self, messages: list[Message]) -> Iterator[StoredTurn]:
        """Yield the turns whose replies stand at their indices among these messages, the latest first."""
        for turn in reversed(self.turns):
            index = len(turn.messages)
            if index + 1 < len(messages) and says_the_same(
                messages[index], turn.reply.message, self.chat_format.reasoning_marks
            ):
                yield turn

    def _from_window(self, turn: StoredTurn, context: TemplateInput, settings: TextDigest) -> Prompt | None:
        """Return the prompt after this turn, without rendering the full conversation, if that gives the same."""
        index = len(turn.messages)
        # A probe cannot see all that a template does, so at turns 1, 2, 4 and so on the full rendering is checked.
        if turn.depth.bit_count() == 1 or settings != turn.start.settings:
            return None
        if self._messages_of(turn) != context.messages[:index]:
            return None
        tail = self.chat_format.incremental_renderer.tail(context, index)
        # A message outside the window may have switched reasoning on or off.
        if tail is None or (tail.opening != turn.start.text and not turn.start.prefill):
            return None
        return self._after(turn, context, settings, tail)

    def _after(self, turn: StoredTurn, context: TemplateInput, settings: TextDigest, tail: PromptText) -> Prompt | None:
        """Return the prompt that keeps this turn's ids.

        `tail` is the template's text from the start of that turn on.
        """
        writer = self.chat_format.turn_writer
        next_role = context.messages[len(turn.messages) + 1]["role"]
        if not (found := writer.find_earlier(tail.history, 0, turn.reply.message, next_role)):
            return None
        # An empty block of reasoning that the template drops is worth a branch only when the user speaks again.
        closing = writer.marks.closing
        lost_block = closing in turn.start.text + turn.reply.text and closing not in tail.history[: found.end]
        if lost_block and next_role != "tool":
            return None
        start = self._turn_start(turn.start.history.extended(tail.history), settings, tail.opening)
        new_text = tail.text[found.end :]
        return Prompt(context, self._encoded(turn, new_text), start, turn, new_text)

    def _turn_start(self, history: TextDigest, settings: TextDigest, opening: str) -> TurnStart:
        writer = self.chat_format.turn_writer
        return TurnStart(history, settings, opening, writer.marks.prefix if writer.is_open(opening) else "")

    def _encoded(self, continues: StoredTurn | None, new_text: str) -> Ints:
        tokenizer = self.chat_format.tokenizer
        if continues is None:
            return tokenizer.encode(new_text) if self.turns else tokenizer.encode_shared(new_text)
        new = self.chat_format.tokens_after(continues.completion.token_ids, new_text)
        return np.concatenate([continues.token_ids(), new])


def sequence_of(chain: Sequence[StoredTurn]) -> TokenSequence:
    token_ids = chain[-1].token_ids()
    loss_mask = np.zeros(len(token_ids), bool)
    for turn in chain:
        loss_mask[len(turn.prompt_ids) :][: len(turn.completion.token_ids)] = True
    forced = [len(turn.prompt_ids) + index for turn in chain for index in turn.completion.forced]
    routes = routes_of_sequence(chain[-1].routes(), len(token_ids))
    if not forced:
        return TokenSequence(token_ids, loss_mask, routed_experts=routes)
    in_turns = loss_mask.copy()
    loss_mask[forced] = False
    return TokenSequence(token_ids, loss_mask, sampled=in_turns, routed_experts=routes)
