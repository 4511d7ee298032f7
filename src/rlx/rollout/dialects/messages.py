"""Anthropic's Messages: `POST /v1/messages`."""

import itertools
import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from rlx.records import Message, Tool
from rlx.rollout.dialects.base import (
    ChatRequest,
    ChatResponse,
    Dialect,
    EpisodeContext,
    FieldError,
    Json,
    RefusalError,
    named_event,
    new_id,
)
from rlx.rollout.dialects.fields import (
    BY_TYPE,
    FORCED_CALL,
    FORCED_FORMAT,
    Items,
    Stops,
    only,
    text_as,
    unknown_fields,
    validated,
)
from rlx.rollout.dialects.history import (
    assistant_message,
    chat_call,
    chat_tool,
    for_any_template,
    pack_reasoning,
    unpack_reasoning,
)

# These concern billing, caching and routing, and not what the answer says.
_IGNORED = {
    *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "billing_policy", "diagnostics"),
    *("fallbacks", "fallback_credit_token", "server_timeout_minutes"),
}
# Claude Code's first system block. It is meant for the service, and would give each task another first line.
_BILLING_HEADER = "x-anthropic-billing-header:"
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
_ERROR_TYPES = {403: "permission_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_NO_EDITS = "rlx does not edit or compact a history. Send the messages that the model should see"
_NOT_HOSTED = "rlx runs no tools. Give the tool a name and an input_schema, and run it in the agent"


class _Text(BaseModel):
    """This is a block of text."""

    type: Literal["text"]
    text: str


class _ToolReference(BaseModel):
    """This block is the result of an agent's search for tools. The model sees all tools anyway, deferred ones too."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class _Thinking(BaseModel):
    """This is a block of reasoning, which may be packed into its signature."""

    type: Literal["thinking"]
    thinking: str
    signature: str | None = None


class _ToolUse(BaseModel):
    """This block is a tool call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(BaseModel):
    """This block is the result of a tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[Annotated[_Text | _ToolReference, BY_TYPE]] | None, text_as("text")] = None
    is_error: bool | None = None


class _UserMessage(BaseModel):
    """This is a message of the user or of the system."""

    role: Literal["user", "system"]
    content: Annotated[Items[Annotated[_Text | _ToolResult, BY_TYPE]], text_as("text")]


class _AssistantMessage(BaseModel):
    """This is an earlier answer, or a prefill."""

    role: Literal["assistant"]
    content: Annotated[Items[Annotated[_Text | _Thinking | _ToolUse, BY_TYPE]], text_as("text")]


class _Tool(BaseModel):
    """This is a tool that the agent offers."""

    type: Annotated[str | None, only("custom", because=_NOT_HOSTED)] = None
    name: str
    description: str | None = None
    input_schema: Json
    input_examples: Items[Json] | None = None


class _ToolChoice(BaseModel):
    """This is the request's field `tool_choice`."""

    type: Annotated[str, only("auto", "none", because=FORCED_CALL)] = "auto"
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(BaseModel):
    """This is the request's field `thinking`."""

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"
    budget_tokens: int | None = None
    display: str | None = None


class _OutputConfig(BaseModel):
    """This is the request's field `output_config`."""

    effort: str | None = None
    format: Annotated[Any, only(because=FORCED_FORMAT)] = None
    task_budget: Annotated[Any, only(because="rlx limits an episode by rollout.max_turns and its context")] = None


class _Body(BaseModel):
    """This is the JSON body of a request."""

    messages: Items[Annotated[_UserMessage | _AssistantMessage, Field(discriminator="role")]]
    system: Annotated[Items[Annotated[_Text, BY_TYPE]] | None, text_as("text")] = None
    tools: Items[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops | None = None
    stream: bool | None = None
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig | None = None
    chat_template_kwargs: Json | None = None
    output_format: Annotated[Any, only(because=FORCED_FORMAT)] = None
    context_management: Annotated[Any, only({"edits": []}, _KEEP_ALL_THINKING, because=_NO_EDITS)] = None
    compaction: Annotated[Any, only(because=_NO_EDITS)] = None
    container: Annotated[Any, only(because=_NOT_HOSTED)] = None
    mcp_servers: Annotated[Any, only(because=_NOT_HOSTED)] = None
    thread: Annotated[
        Any, only(because="rlx keeps no threads. Send the whole history, as Anthropic's tool runner then does")
    ] = None
    resumption: Annotated[Any, only(because="rlx cannot resume an answer. Send its start as a prefill")] = None


class Messages(Dialect):
    """This dialect is Anthropic's Messages API."""

    def __init__(self, body: Any, context: EpisodeContext) -> None:
        fields = validated(_Body, body)
        choice = fields.tool_choice or _ToolChoice()
        thinking = fields.thinking or _ThinkingConfig()
        self._head = {"id": new_id("msg"), "type": "message", "role": "assistant", "model": context.model}
        self._omits_thinking = thinking.display == "omitted"
        variables = {
            # Adaptive thinking leaves the choice to the model, and so to the run's settings.
            "enable_thinking": {"enabled": True, "disabled": False}.get(thinking.type),
            "thinking_budget": thinking.budget_tokens,
            "reasoning_effort": fields.output_config and fields.output_config.effort,
        }
        variables = {name: value for name, value in variables.items() if value is not None}
        messages = for_any_template(list(_chat_messages(fields)))
        self.request = ChatRequest(
            messages,
            list(map(_chat_tool, fields.tools or ())),
            variables | (fields.chat_template_kwargs or {}),
            max_new_tokens=fields.max_tokens,
            stop=fields.stop_sequences or (),
            may_call_tools=choice.type != "none",
            parallel_calls=not choice.disable_parallel_tool_use,
            has_prefill=bool(messages) and messages[-1]["role"] == "assistant",
            stream=bool(fields.stream),
            unknown_fields=unknown_fields(body, _Body, _IGNORED),
        )

    def body(self, answer: ChatResponse) -> Json:
        blocks: list[Json] = []
        if answer.reasoning:  # also if it was not asked for, since the episode would branch without it
            shown, hidden = ("", answer.reasoning) if self._omits_thinking else (answer.reasoning, "")
            blocks.append({"type": "thinking", "thinking": shown, "signature": pack_reasoning(hidden)})
        if answer.text or not answer.tool_calls:
            blocks.append({"type": "text", "text": answer.text})
        for call in answer.tool_calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
        if answer.tool_calls:
            reason = "tool_use"
        elif answer.stop_string:
            reason = "stop_sequence"
        else:
            reason = "max_tokens" if answer.finish_reason == "length" else "end_turn"
        return self._head | {
            "content": blocks,
            "stop_reason": reason,
            "stop_sequence": answer.stop_string if reason == "stop_sequence" else None,
            "usage": _usage(len(answer.prompt_ids), len(answer.completion.token_ids)),
        }

    def opening(self, prompt_tokens: int) -> str:
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(prompt_tokens, 0)}
        return named_event({"type": "message_start", "message": self._head | message})

    def keep_alive(self) -> str:
        return named_event({"type": "ping"})

    def events(self, answer: ChatResponse) -> str:
        body = self.body(answer)
        events = []
        for index, block in enumerate(body["content"]):
            empty, deltas = _as_deltas(block)
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        ending = {name: body[name] for name in ("stop_reason", "stop_sequence")}
        events += [{"type": "message_delta", "delta": ending, "usage": body["usage"]}, {"type": "message_stop"}]
        return "".join(map(named_event, events))

    def failure(self, refusal: RefusalError) -> str:
        return named_event(self.error(refusal))

    @staticmethod
    def error(refusal: RefusalError) -> Json:
        message = refusal.message
        if refusal.code == "context_length_exceeded":  # Anthropic has no code for it, so clients look for these words
            message = f"prompt is too long: {message}"
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        error: Json = {"type": kind, "message": message}
        if refusal.param == "thread":  # at this code, the client's tool runner goes on without a thread
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    @staticmethod
    def models(name: str) -> Json:
        model = {"type": "model", "id": name, "display_name": name, "lifecycle": "active"}
        data = [model | {"created_at": "1970-01-01T00:00:00Z"}]
        return {"data": data, "has_more": False, "first_id": name, "last_id": name}

    @staticmethod
    def token_count(count: int) -> Json:
        return {"input_tokens": count}


def _chat_messages(fields: _Body) -> Iterator[Message]:
    if system := "\n".join(block.text for block in fields.system or () if not block.text.startswith(_BILLING_HEADER)):
        yield {"role": "system", "content": system}
    # As at Anthropic, messages of one role in a row are one turn.
    for role, in_a_row in itertools.groupby(fields.messages, key=lambda message: message.role):
        messages = list(in_a_row)
        blocks = [block for message in messages for block in message.content]
        if role == "assistant":
            yield assistant_message(
                [_reasoning(block) for block in blocks if isinstance(block, _Thinking)],
                [block.text for block in blocks if isinstance(block, _Text)],
                [chat_call(block.id, block.name, block.input) for block in blocks if isinstance(block, _ToolUse)],
            )
            continue
        # Results come first, because templates expect them straight after their calls.
        yield from (_result(block) for block in blocks if isinstance(block, _ToolResult))
        for message in messages:
            if texts := [block.text for block in message.content if isinstance(block, _Text)]:
                yield {"role": role, "content": "\n".join(texts)}
        if not blocks and role == "user":
            yield {"role": role, "content": ""}


def _reasoning(block: _Thinking) -> str:
    if block.thinking or not block.signature:
        return block.thinking
    if (reasoning := unpack_reasoning(block.signature)) is None:
        raise FieldError("messages", "a thinking block has only a signature, which rlx did not write. Leave it out")
    return reasoning


def _result(block: _ToolResult) -> Message:
    text = "\n".join(part.text for part in block.content or ())
    if block.is_error and not text.startswith("Error"):  # no template has a field for the flag
        text = f"Error: {text}"
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}


def _chat_tool(tool: _Tool) -> Tool:
    examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in tool.input_examples or ()]
    return chat_tool(
        tool.name, "\n".join([tool.description, *examples] if tool.description else examples), tool.input_schema
    )


def _usage(input_tokens: int, output_tokens: int) -> Json:
    """Return the counts of tokens.

    None is cached, since clients add those to `input_tokens`, which is the full prompt.
    """
    cached = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": input_tokens, "output_tokens": output_tokens} | cached


def _as_deltas(block: Json) -> tuple[Json, list[Json]]:
    """Return the fields that a block starts without, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = ["thinking", "signature"] if block["type"] == "thinking" else ["text"]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
