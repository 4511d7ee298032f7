"""Renders only the end of a long conversation, where the template writes that end the same without its middle."""

import functools
import json

from rlx.chat import probes
from rlx.chat.turns import PromptText, TemplateInput, TurnWriter
from rlx.errors import UserError
from rlx.records import Message


class IncrementalRenderer:
    """This renderer gives the new end of a long conversation by rendering only a window of it.

    The window is the messages before the first answer, and those from the answer before the latest one on.
    """

    def __init__(self, writer: TurnWriter) -> None:
        self._writer = writer
        self._is_window_enough = functools.lru_cache(maxsize=64)(self._probe)

    def tail(self, context: TemplateInput, index: int) -> PromptText | None:
        """Return the prompt from the assistant's turn at `index` on.

        It is None if only a full rendering can give it.
        """
        messages = context.messages
        closing = self._writer.marks.closing
        new_roles = {message["role"] for message in messages[index + 1 :]}
        has_reasoning = any(
            "reasoning_content" in message or closing in message["content"] or "</think>" in message["content"]
            for message in messages
            if message["role"] == "assistant"
        )
        variables = json.dumps(context.variables or {}, default=str)
        if not new_roles <= {"user", "tool"}:
            return None
        if not all(self._is_window_enough(role, has_reasoning, bool(context.tools), variables) for role in new_roles):
            return None
        return self._tail(context, index)

    def _tail(self, context: TemplateInput, index: int) -> PromptText | None:
        messages = context.messages
        earlier = [position for position, message in enumerate(messages[:index]) if message["role"] == "assistant"]
        if any(message["role"] == "system" for message in messages[min(earlier, default=index) : index]):
            return None  # a template may put these anywhere
        before = messages[: earlier[0]] + messages[earlier[-1] : index] if earlier else messages[:index]
        return self._after(context.of(before), messages[index:])

    def _after(self, context: TemplateInput, new: list[Message]) -> PromptText | None:
        """Return what the new messages add to a prompt. It is None if they change it."""
        history = self._writer.prompt(context).history
        prompt = self._writer.prompt(context.of(context.messages + new))
        return (
            PromptText(prompt.history[len(history) :], prompt.opening) if prompt.history.startswith(history) else None
        )

    def _probe(self, role: str, has_reasoning: bool, has_tools: bool, variables: str) -> bool:
        """Return whether a message of this role leaves the history alone, and is written the same in a window."""
        messages = [{"role": "system", "content": probes.SYSTEM}, probes.USER]
        reasoning = probes.REASONING if has_reasoning else ""
        context = TemplateInput([], [probes.TOOL] if has_tools else [], json.loads(variables))
        next_roles = ["tool", "user", "tool", "tool", "user", "user"] if has_tools else ["user"] * 4
        for next_role in next_roles:
            if next_role == "tool":
                call = probes.assistant("", {"text": probes.VALUE}, reasoning=reasoning)
                new = [call, *probes.results(call)]
            else:
                new = [probes.assistant(probes.ANSWER, reasoning=reasoning), probes.USER]
            try:
                in_full = self._after(context.of(messages), new)
                if next_role == role and (
                    not in_full or in_full != self._tail(context.of(messages + new), len(messages))
                ):
                    return False
            except UserError:  # the template refuses such a conversation, so nothing is known
                return False
            messages = messages + new
        return role in next_roles
