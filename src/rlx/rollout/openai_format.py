"""Requests and answers of OpenAI's chat completions."""

import json
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from rlx.chat.codec import Codec
from rlx.chat.formats import THINK
from rlx.chat.reasoning import split_reasoning
from rlx.rollout.transcript import Turn

# Validation ends at the first wrong item, since describing millions of them takes gigabytes.
_Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
_Stop = Annotated[str, Field(min_length=1)]
_Stops = Annotated[list[_Stop], Field(fail_fast=True, max_length=1000)]  # an engine looks for each after every token


class _TextFormat(BaseModel):
    type: Literal["text"] = "text"


class ChatRequest(BaseModel):
    """Sampling settings such as temperature are not read: what is trained must be what was sampled."""

    messages: _Objects
    tools: _Objects | None = None
    tool_choice: Literal["auto", "none"] | None = None  # forcing a call would change the distribution
    response_format: _TextFormat | None = None  # and so would a grammar
    parallel_tool_calls: bool | None = None
    n: Literal[1] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stops | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    logprobs: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None  # this and the next two are vLLM's
    add_generation_prompt: bool | None = None
    echo: bool | None = None
    return_tokens_as_token_ids: bool | None = None  # NeMo Gym's training config insists on seeing the ids

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _opens_or_continues_a_turn(self) -> Self:
        if self.add_generation_prompt is not None and self.add_generation_prompt == bool(self.continue_final_message):
            raise ValueError("exactly one of add_generation_prompt and continue_final_message must be true")
        return self

    @property
    def stop_strings(self) -> list[str]:
        return self.stop or []


def completion_body(request: ChatRequest, turn: Turn, codec: Codec, model: str, completion_id: str) -> dict[str, Any]:
    reply, prompt_ids, completion = turn.reply, turn.prompt.token_ids, turn.completion
    reasoning, content = split_reasoning(reply.content, THINK)
    for string in request.stop_strings:
        content = content.removesuffix(string)
    content = content.lstrip() if reasoning else content
    if turn.prompt.prefill and not request.echo:  # the client has that part already
        given_reasoning, given_content = split_reasoning(turn.prompt.start.answer_so_far, THINK)
        content = content.removeprefix(given_content.lstrip() if reasoning else given_content)
        reasoning = reasoning.removeprefix(given_reasoning)
    message: dict[str, Any] = {"role": "assistant", "content": content or (None if reply.tool_calls else "")}
    if reasoning:
        message["reasoning_content"] = reasoning
    if reply.tool_calls:
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in reply.tool_calls[: 1 if request.parallel_tool_calls is False else None]
        ]
    token_ids, logprobs = completion.token_ids.tolist(), completion.logprobs.tolist()
    if request.return_tokens_as_token_ids:
        message |= {
            "prompt_token_ids": prompt_ids.tolist(),
            "generation_token_ids": token_ids,
            "generation_log_probs": logprobs,
        }
    choice = {
        "index": 0,
        "message": message,
        "finish_reason": "tool_calls" if reply.tool_calls else reply.finish_reason,
    }
    if request.logprobs:
        names = [
            f"token_id:{id}" if request.return_tokens_as_token_ids else codec.tokenizer.decode(id) for id in token_ids
        ]
        pairs = zip(names, logprobs, strict=True)
        choice["logprobs"] = {
            "content": [{"token": name, "logprob": value, "top_logprobs": []} for name, value in pairs]
        }
    counts = {"prompt_tokens": len(prompt_ids), "completion_tokens": len(token_ids)}
    return {
        "id": completion_id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice],
        "usage": counts | {"total_tokens": sum(counts.values())},
    }


def stream_events(request: ChatRequest, body: dict[str, Any]) -> Iterator[str]:
    """A finished answer as server-sent events. Whether text is a tool call is known only at its end."""
    [choice] = body["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if (request.stream_options or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": body["usage"]})
    head = {name: body[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"
