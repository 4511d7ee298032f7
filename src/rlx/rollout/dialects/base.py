"""What all dialects share: one form of request, one of answer, one of refusal, and the duties of a dialect."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rlx.chat.format import ChatFormat
from rlx.records import Completion, FinishReason, Ints, Message, Tool, ToolCall
from rlx.rollout.dialects.store import ResponseStore
from rlx.rollout.transcript import Turn

Json = dict[str, Any]


@dataclass(frozen=True)
class ChatRequest:
    """This is an agent's request in any dialect. It has no sampling settings, since those are the run's."""

    messages: list[Message]  # as in OpenAI's chat completions, with any reasoning as `reasoning_content`
    tools: list[Tool]
    variables: Mapping[str, Any] | None = None  # for the chat template
    max_new_tokens: int | None = None
    stop: Sequence[str] = ()
    may_call_tools: bool = True
    parallel_calls: bool = True
    has_prefill: bool = False  # the last message is the start of the answer
    echo_prefill: bool = False
    stream: bool = False
    unknown_fields: Sequence[str] = ()  # not refused, since clients gain harmless fields with every release


@dataclass(frozen=True)
class ChatResponse:
    """This is what the agent gets of a turn, before a dialect writes it out."""

    reasoning: str
    text: str
    tool_calls: tuple[ToolCall, ...]
    finish_reason: FinishReason
    stop_string: str | None  # the one of the request's that ended the answer; the text is without it
    prompt_ids: Ints
    completion: Completion

    @classmethod
    def of(cls, turn: Turn, request: ChatRequest, chat_format: ChatFormat) -> Self:
        reply = turn.reply
        reasoning, text = reply.reasoning, reply.answer
        if turn.prompt.prefill and not request.echo_prefill:
            reasoning, text = _without_prefill(turn, chat_format)
        stop_string = max(filter(reply.text.endswith, request.stop), key=len, default=None)
        if stop_string and text:
            text = text.removesuffix(stop_string)
        elif stop_string and not reply.tool_calls:  # it came inside the reasoning
            reasoning = reasoning.removesuffix(stop_string)
        calls = reply.tool_calls if request.parallel_calls else reply.tool_calls[:1]
        return cls(reasoning, text, calls, reply.finish_reason, stop_string, turn.prompt.token_ids, turn.completion)


def _without_prefill(turn: Turn, chat_format: ChatFormat) -> tuple[str, str]:
    """Return the reasoning and the text of a reply, less the start that the client wrote itself."""
    reply = turn.reply
    prefill = turn.prompt.prefill
    given = chat_format.parse(prefill, ())
    final_space = prefill[len(prefill.rstrip()) :]  # which the given reasoning is without
    return (
        reply.reasoning.removeprefix(given.reasoning).removeprefix(final_space),
        reply.answer.removeprefix(given.answer),
    )


class RefusalError(Exception):
    """The request gets no answer. The code is OpenAI's, and each dialect translates it."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param


class FieldError(ValueError):
    """A field of a request is malformed, or asks for something that rlx cannot do."""

    def __init__(self, name: str, problem: str, code: str = "invalid_request_error") -> None:
        super().__init__(f"{name or 'The body, as JSON'}: {problem}.")
        self.name, self.code = name, code


@dataclass(frozen=True)
class EpisodeContext:
    """This is what a dialect knows of the episode."""

    model: str
    tokenizer: Any
    store: ResponseStore = field(default_factory=ResponseStore)


class Dialect(ABC):
    """A dialect is one HTTP API, such as chat completions. An instance reads one request, and writes its response.

    A stream is `opening`, then `keep_alive` until the answer is complete, and then `events` or `failure`. Nothing of
    the answer comes sooner, because only its end shows whether text is a tool call.
    """

    request: ChatRequest

    @abstractmethod
    def __init__(self, body: Any, context: EpisodeContext) -> None:
        """Reads the body into `request`, or raises FieldError."""

    @abstractmethod
    def body(self, answer: ChatResponse) -> Json: ...

    def opening(self, prompt_tokens: int) -> str:
        return ""

    @abstractmethod
    def keep_alive(self) -> str: ...

    @abstractmethod
    def events(self, answer: ChatResponse) -> str: ...

    @abstractmethod
    def failure(self, refusal: RefusalError) -> str: ...

    @staticmethod
    def error(refusal: RefusalError) -> Json:
        """Return the body of a refusal. This and the next two are in OpenAI's form, unless a dialect has its own."""
        code = refusal.code
        return {"error": {"message": refusal.message, "type": code, "code": code, "param": refusal.param}}

    @staticmethod
    def models(name: str) -> Json:
        return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "rlx"}]}

    @staticmethod
    def token_count(count: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": count}


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def named_event(data: Json) -> str:
    """Return a server-sent event that is named after its type."""
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"
