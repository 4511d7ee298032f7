"""Writes an assistant's turn as its family would, and finds one in a rendered conversation."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rlx.chat import probes
from rlx.chat.adapt import TemplateCapabilities, adapted, hermes_call
from rlx.chat.endings import TurnEndings
from rlx.chat.messages import functions_of
from rlx.chat.reasoning import reasoning_and_answer
from rlx.chat.template import ChatTemplate, Variables
from rlx.errors import UserError
from rlx.records import Message, Tool

_LONGEST_OPENING = 100  # characters
_CURSOR = "rlxcursor"  # marks the end of a prefill, which also keeps a template from trimming it


@dataclass(frozen=True)
class TemplateInput:
    """This is all that a template is given for a prompt. The messages and the tools are in their plain form."""

    messages: list[Message]
    tools: Sequence[Tool] = ()
    variables: Variables = None

    def of(self, messages: list[Message]) -> "TemplateInput":
        """Return the same tools and variables with other messages."""
        return replace(self, messages=messages)


@dataclass(frozen=True)
class PromptText:
    """This is a rendered prompt, split where the assistant's turn begins."""

    history: str
    opening: str  # the block of reasoning that the template begins the turn with: open, or closed and empty

    @property
    def text(self) -> str:
        return self.history + self.opening


@dataclass(frozen=True)
class ShownTurn:
    """This says where a turn ends in a rendered conversation, and what the template has kept of it."""

    end: int
    mark: str  # what stands at its end; empty at the end of the text
    has_reasoning: bool
    has_answer: bool
    has_calls: bool

    @property
    def is_complete(self) -> bool:
        return self.has_reasoning and self.has_answer and self.has_calls


@dataclass(frozen=True)
class WrittenTurn:
    """This is the text of a turn as the model would write it, with any opening that its prompt holds."""

    text: str
    end: str  # its end token, after any end text
    found: ShownTurn  # in the template's own rendering


class TurnWriter:
    """A turn writer renders plain conversations through one template, and knows where their turns begin and end."""

    def __init__(self, template: ChatTemplate, capabilities: TemplateCapabilities, endings: TurnEndings) -> None:
        self.template = template
        self.capabilities = capabilities
        self.endings = endings
        self.marks = capabilities.marks
        opening, closing = re.escape(self.marks.opening), re.escape(self.marks.closing)
        empty_block = rf"(?:{opening}\s*(?:{closing}\s*)?|{closing}\s*)"
        self._empty_block_at_end = re.compile(rf"{empty_block}\Z")
        self._empty_block_at_start = re.compile(rf"\A\s*{empty_block}")
        self.second_block = re.compile(rf"\s*{empty_block}{opening}")  # the template's own, and then the message's

    def render(self, context: TemplateInput, *, add_generation_prompt: bool) -> str:
        messages, tools = adapted(context.messages, context.tools, self.capabilities)
        return self.template.render(messages, tools, context.variables, add_generation_prompt=add_generation_prompt)

    def prompt(self, context: TemplateInput) -> PromptText:
        text = self.render(context, add_generation_prompt=True)
        opening = self._empty_block_at_end.search(text, max(len(text) - _LONGEST_OPENING, 0))
        return PromptText(text[: opening.start()], opening[0]) if opening else PromptText(text, "")

    def is_open(self, opening: str) -> bool:
        """Return whether the model begins its turn inside a block of reasoning."""
        return bool(opening) and self.marks.closing not in opening

    def as_reply(self, text: str) -> str:
        """Return a turn's text without the empty reasoning block or the spacing that the template begins it with."""
        block = self._empty_block_at_start.match(text)
        return (text[block.end() :] if block and not self.is_open(block[0]) else text).lstrip()

    def find(self, text: str, start: int, message: Message) -> ShownTurn:
        """Return the turn that begins at `start`. End marks that the message itself holds do not end it."""
        reasoning, answer = (part.strip() for part in reasoning_and_answer(message, self.marks))
        functions = functions_of(message)
        calls = [
            function["name"] if self.capabilities.writes_calls else hermes_call(function) for function in functions
        ]
        if self.endings.is_marked:
            pattern = self.endings.pattern
            strings = [part for part in (reasoning, answer) if pattern.search(part) and text.find(part, start) >= 0]
            strings += [json.dumps(function["arguments"], ensure_ascii=False) for function in functions]
            marks = pattern.finditer(text, start)
            for _ in range(sum(len(pattern.findall(part)) for part in strings)):
                next(marks, None)
            match = next(marks, None)
            end, mark = (match.start(), match[0]) if match else (len(text), "")
        else:
            end, mark = start, ""
            for part in (reasoning, self.marks.closing if reasoning else "", answer, *calls):
                end = max(text.find(part, end) + len(part), end)
        turn = text[start:end]
        thought = turn.rpartition(self.marks.closing)[0] or (turn if self.marks.opening in turn else "")
        has_calls = all(turn.count(call) >= calls.count(call) for call in calls)
        return ShownTurn(end, mark, reasoning in thought, answer in turn, has_calls)

    def find_earlier(self, text: str, start: int, message: Message, next_role: str) -> ShownTurn | None:
        """Finds a turn that others follow. None unless the template shows all of it, with an end of its own."""
        found = self.find(text, start, message)
        endings = self.endings
        if not endings.is_marked:
            return found if found.is_complete else None
        # A template may write no end after a turn of reasoning alone. The end that was found is then a later one.
        header = endings.user_header
        if header and text.count(header, start, found.end) > str(message).count(repr(header)[1:-1]):
            return None
        if found.mark == endings.next_user or found.mark in endings.next_turn_tokens:
            # The mark belongs to a later message, which must be the very next one.
            is_users = found.mark == endings.next_user and self.capabilities.writes_results
            is_next = next_role in (("user",) if is_users else ("user", "tool"))
        else:
            is_next = next_role != "assistant"  # some templates run two such turns together
        has_lost_its_token = endings.ends_with_token and found.mark not in endings.tokens
        return found if found.is_complete and found.mark and is_next and not has_lost_its_token else None

    def write(self, context: TemplateInput, prompt: PromptText, message: Message) -> WrittenTurn:
        """Return the turn as the template writes it, with the reasoning and the marks that the model would sample
        there.

        Templates drop reasoning, and open a block in the prompt that they do not close in an answer.
        """
        marks = self.marks
        opening = prompt.opening
        reasoning, answer = reasoning_and_answer(message, marks)
        text, found = self._as_last(context, prompt, message)
        if not found.has_reasoning or self.second_block.match(text):
            bare = {name: value for name, value in message.items() if name != "reasoning_content"}
            text, found = self._as_last(context, prompt, bare | {"content": answer})
            rest = self._empty_block_at_start.sub("", text)
            spacing = " " if rest.startswith(" ") and not opening else ""  # as after "Assistant:"
            text = spacing + self._block(reasoning.strip(), opening) + rest.removeprefix(spacing)
        elif marks.closing not in text and opening and not reasoning:
            text = (self._block("", opening) if self.is_open(opening) else opening) + self._empty_block_at_start.sub(
                "", text
            )
        elif self.is_open(opening) and marks.opening not in text:
            text = opening + text
        if found.mark in self.endings.tokens:
            return WrittenTurn(text, found.mark, found)
        end_token = self.endings.after_call if "tool_calls" in message else self.endings.after_answer
        return WrittenTurn(text, found.mark + end_token, found)

    def prefill(self, context: TemplateInput, message: Message) -> str:
        """Return the start of a turn, up to where this message ends.

        If it has only reasoning so far, that stays open.
        """
        field = "content" if message["content"] else "reasoning_content"
        text = self.write(context, self.prompt(context), message | {field: message[field] + _CURSOR}).text
        if _CURSOR not in text:
            raise UserError("The chat template leaves the text of a last message out, so it cannot be continued.")
        return text.rpartition(_CURSOR)[0]

    def _block(self, reasoning: str, opening: str) -> str:
        """Return a block of reasoning. It has line breaks unless the template's own opening has none."""
        marks = self.marks
        if opening and "\n" not in opening:
            return marks.opening + reasoning + marks.closing
        return (opening if self.is_open(opening) else marks.prefix) + reasoning + marks.suffix

    def _as_last(self, context: TemplateInput, prompt: PromptText, message: Message) -> tuple[str, ShownTurn]:
        """Return what the template writes for the message at the end of the conversation, up to its end mark."""
        if not self.template.exists or not self.capabilities.shows_answers:
            text = adapted([message], (), self.capabilities)[0][0]["content"]
            return text, self.find(text, 0, message)
        text = self.render(context.of([*context.messages, message]), add_generation_prompt=False)
        start = len(prompt.history)
        if not text.startswith(prompt.history):  # as when it moves the system prompt to a last message of the user
            history = self.prompt(context.of([probes.USER])).history
            text = self.render(context.of([probes.USER, message]), add_generation_prompt=False)
            start = shared_start(history, text)
        found = self.find(text, start, message)
        turn = text[start : found.end]
        if not found.mark:
            turn = turn.rstrip("\n")
        return turn, found


def shared_start(prompt: str, text: str) -> int:
    """Return how much of a prompt the text begins with, not counting the start of a tag in which the two differ."""
    if text.startswith(prompt):
        return len(prompt)
    length = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompt, text, strict=False)))
    return len(re.sub(r"[<\[][^\s<>\[\]]*\Z", "", prompt[:length]))
