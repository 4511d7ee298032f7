"""OpenAI's Responses: `POST /v1/responses`."""

import itertools
import json
import time
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from rlx.records import ToolCall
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
    FORCED_CALL,
    FORCED_FORMAT,
    Items,
    effort_variables,
    only,
    unknown_fields,
    validated,
)
from rlx.rollout.dialects.history import for_any_template, pack_reasoning
from rlx.rollout.dialects.response_items import (
    AdditionalTools,
    AnyItem,
    AnyTool,
    Item,
    Reasoning,
    Reference,
    chat_messages,
    offered_tools,
)

# These concern billing, caching, routing and hosted tools, and not what the answer says.
_IGNORED = {
    *("user", "safety_identifier", "client_metadata", "service_tier", "storage_routing", "access_programs"),
    *("prompt_cache_key", "prompt_cache_retention", "stream_options", "max_tool_calls", "background_options", "image"),
}
_ENCRYPTED, _LOGPROBS = "reasoning.encrypted_content", "message.output_text.logprobs"
_NO_EDITS = "rlx does not edit or compact a history. Send the items that the model should see"
_NO_LOGPROBS = "rlx gives log-probabilities only with chat completions"
_NOT_STORED = "this episode has stored no {} {!r:.80}. Ids last for one episode, and need store to be true"
_ITEM: TypeAdapter[Item] = TypeAdapter(AnyItem)


class _ReasoningConfig(BaseModel):
    """This is the request's field `reasoning`."""

    effort: str | None = None
    summary: str | None = None
    generate_summary: str | None = None
    context: Annotated[str | None, only("auto", "all_turns", because=_NO_EDITS)] = None
    mode: Annotated[str | None, only("standard", because="rlx has only the standard mode")] = None


class _TextConfig(BaseModel):
    """This is the request's field `text`."""

    format: Annotated[Any, only({"type": "text"}, because=FORCED_FORMAT)] = None


class _CacheOptions(BaseModel):
    """This is the request's field `prompt_cache_options`."""

    prewarm: Annotated[Any, only(because="rlx answers every request, and trains on the answer")] = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _Body(BaseModel):
    """This is the JSON body of a request."""

    input: Annotated[Items[AnyItem] | None, BeforeValidator(_as_items)] = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: Items[AnyTool] | None = None
    tool_choice: Annotated[Any, only("auto", "none", because=FORCED_CALL)] = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None
    reasoning: _ReasoningConfig | None = None
    include: Items[str] | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None
    text: _TextConfig | None = None
    prompt_cache_options: _CacheOptions | None = None
    top_logprobs: Annotated[Any, only(because=_NO_LOGPROBS)] = None
    truncation: Annotated[Any, only("disabled", because=_NO_EDITS)] = None
    context_management: Annotated[Any, only(because=_NO_EDITS)] = None
    background: Annotated[Any, only(because="rlx answers only a client that waits. Use stream")] = None
    conversation: Annotated[Any, only(because="rlx keeps no conversations. Use previous_response_id")] = None
    prompt: Annotated[Any, only(because="rlx keeps no prompts. Send the text as instructions")] = None
    moderation: Annotated[Any, only(because="rlx has no moderation model")] = None


class Responses(Dialect):
    """This dialect is OpenAI's Responses API."""

    def __init__(self, body: Any, context: EpisodeContext) -> None:
        fields = validated(_Body, body)
        self._fields = fields
        if _LOGPROBS in (fields.include or ()):
            raise FieldError("include", f"{_LOGPROBS} cannot be included. {_NO_LOGPROBS}")
        self._context = context
        self._reasoning = fields.reasoning or _ReasoningConfig()
        self._items = [*self._earlier_items(), *self._new_items()]
        added = [tool for item in self._items if isinstance(item, AdditionalTools) for tool in item.tools]
        self._tools = offered_tools([*(fields.tools or ()), *added])
        system = [{"role": "system", "content": fields.instructions}] if fields.instructions else []
        self.request = ChatRequest(
            for_any_template([*system, *chat_messages(self._items, context.store.response_of_call)]),
            [tool.for_model for tool in self._tools.values()],
            effort_variables(self._reasoning.effort) | (fields.chat_template_kwargs or {}),
            max_new_tokens=fields.max_output_tokens,
            may_call_tools=fields.tool_choice != "none",
            parallel_calls=fields.parallel_tool_calls is not False,
            stream=bool(fields.stream),
            unknown_fields=unknown_fields(body, _Body, _IGNORED),
        )
        self._sequence_numbers = itertools.count()
        self._in_progress: Json = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "tools": body.get("tools") or [],
            "tool_choice": fields.tool_choice or "auto",
            "parallel_tool_calls": self.request.parallel_calls,
            "store": fields.store is not False,
            "metadata": fields.metadata or {},
            **{name: body.get(name) for name in ("instructions", "previous_response_id", "max_output_tokens")},
        }

    def _earlier_items(self) -> list[Item]:
        if not (response_id := self._fields.previous_response_id):
            return []
        if (history := self._context.store.history(response_id)) is None:
            problem = _NOT_STORED.format("response", response_id)
            raise FieldError("previous_response_id", problem, code="previous_response_not_found")
        return list(map(_ITEM.validate_python, history))

    def _new_items(self) -> Iterator[Item]:
        """Yield the request's input, with the stored items in place of references to them."""
        recalled = set()
        for index, item in enumerate(self._fields.input or ()):
            # Agents that rely on the store send their reasoning back as an id alone.
            if not (isinstance(item, Reference) or (isinstance(item, Reasoning) and item.is_bare)):
                yield item
            elif item.id in recalled:  # or a small request could stand for a huge one
                raise FieldError(f"input.{index}.id", f"the item {item.id!r:.80} is there twice")
            elif stored := self._context.store.output(item.id or ""):
                recalled.add(item.id)
                yield _ITEM.validate_python(stored)
            elif isinstance(item, Reference):
                raise FieldError(f"input.{index}.id", _NOT_STORED.format("item", item.id))

    def body(self, answer: ChatResponse) -> Json:
        is_cut_off = answer.finish_reason == "length"
        status = "incomplete" if is_cut_off else "completed"
        output = [self._reasoning_item(answer.reasoning)] if answer.reasoning else []
        if answer.text or not answer.tool_calls:
            part = {"type": "output_text", "text": answer.text, "annotations": [], "logprobs": []}
            message = {"type": "message", "id": new_id("msg"), "role": "assistant", "status": status}
            output.append(message | {"content": [part]})
        output += map(self._call_item, answer.tool_calls)

        store = self._context.store
        response_id = self._in_progress["id"]
        store.response_of_call |= {call.id: response_id for call in answer.tool_calls}
        if self._in_progress["store"]:
            # In the form that an input has, so that the agent's echo of an output is not stored again.
            outputs = {item["id"]: _ITEM.validate_python(item).model_dump(exclude_none=True) for item in output}
            store.add(response_id, (item.model_dump(exclude_none=True) for item in self._items), outputs)
        return self._in_progress | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "output": output,
            "usage": self._usage(answer),
        }

    def _reasoning_item(self, reasoning: str) -> Json:
        """Return the item for the reasoning.

        Its summary is all of the reasoning, since some clients keep nothing else.
        """
        wants_summary = self._reasoning.summary or self._reasoning.generate_summary
        item = {
            "type": "reasoning",
            "id": new_id("rs"),
            "content": [{"type": "reasoning_text", "text": reasoning}],
            "summary": [{"type": "summary_text", "text": reasoning}] if wants_summary else [],
        }
        if _ENCRYPTED in (self._fields.include or ()):
            item["encrypted_content"] = pack_reasoning(reasoning)
        return item

    def _call_item(self, call: ToolCall) -> Json:
        """A call that fits no custom tool goes out as the model wrote it, for the agent to object to."""
        tool = self._tools.get(call.name)
        item = {"call_id": call.id, "name": tool.name if tool else call.name, "status": "completed"}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if tool and tool.is_custom and list(call.arguments) == ["input"] and isinstance(call.arguments["input"], str):
            return {"type": "custom_tool_call", "id": new_id("ctc"), "input": call.arguments["input"]} | item
        return {"type": "function_call", "id": new_id("fc"), "arguments": json.dumps(call.arguments)} | item

    def _usage(self, answer: ChatResponse) -> Json:
        input_tokens, output_tokens = len(answer.prompt_ids), len(answer.completion.token_ids)
        reasoning_tokens = len(self._context.tokenizer.encode(answer.reasoning, add_special_tokens=False))
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, output_tokens)},
            "total_tokens": input_tokens + output_tokens,
        }

    def opening(self, prompt_tokens: int) -> str:
        return self._event("response.created", response=self._in_progress)

    def keep_alive(self) -> str:
        """The sign of life is an event, since a client's limit on silence may not count comment lines."""
        return self._event("response.in_progress", response=self._in_progress)

    def events(self, answer: ChatResponse) -> str:
        response = self.body(answer)
        events = []
        for index, item in enumerate(response["output"]):
            empty = {name: type(item[name])() for name in ("content", "summary", "arguments", "input") if name in item}
            started = item | empty | {"status": "in_progress"}
            events.append(self._event("response.output_item.added", output_index=index, item=started))
            for kind, fields in _item_events(item):
                events.append(self._event(f"response.{kind}", item_id=item["id"], output_index=index, **fields))
            events.append(self._event("response.output_item.done", output_index=index, item=item))
        return "".join(events) + self._event(f"response.{response['status']}", response=response)

    def failure(self, refusal: RefusalError) -> str:
        """Two events for the failure: OpenAI's client raises at the first, and Codex reads the second."""
        error = self.error(refusal)["error"]
        # Codex tries again after any code that it does not know.
        code = "invalid_prompt" if refusal.code == "episode_not_found" else refusal.code
        failed = self._in_progress | {"status": "failed", "error": {"code": code, "message": refusal.message}}
        details = {name: error[name] for name in ("code", "message", "param")}
        return self._event("error", error=error, **details) + self._event("response.failed", response=failed)

    @staticmethod
    def error(refusal: RefusalError) -> Json:
        kind = "server_error" if refusal.status == 500 else "invalid_request_error"
        return {"error": Dialect.error(refusal)["error"] | {"type": kind}}

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event({"type": kind, "sequence_number": next(self._sequence_numbers), **fields})


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    """Yield the events that fill an output item: one delta for each of its texts."""
    if item["type"] == "function_call":
        yield "function_call_arguments.delta", {"delta": item["arguments"]}
        yield "function_call_arguments.done", {"arguments": item["arguments"], "name": item["name"]}
    elif item["type"] == "custom_tool_call":
        yield "custom_tool_call_input.delta", {"delta": item["input"]}
        yield "custom_tool_call_input.done", {"input": item["input"]}
    for part in item.get("content", ()):
        yield from _part_events(part, "content_part", part["type"], {"content_index": 0})
    for part in item.get("summary", ()):
        yield from _part_events(part, "reasoning_summary_part", "reasoning_summary_text", {"summary_index": 0})


def _part_events(part: Json, part_event: str, text_event: str, index_field: Json) -> Iterator[tuple[str, Json]]:
    logprobs = {"logprobs": part["logprobs"]} if "logprobs" in part else {}
    yield f"{part_event}.added", index_field | {"part": part | {"text": ""}}
    yield f"{text_event}.delta", index_field | {"delta": part["text"]} | logprobs
    yield f"{text_event}.done", index_field | {"text": part["text"]} | logprobs
    yield f"{part_event}.done", index_field | {"part": part}
