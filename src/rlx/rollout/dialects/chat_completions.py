"""OpenAI's chat completions: `POST /v1/chat/completions`."""

import json
import secrets
import time
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from rlx.rollout.dialects.base import ChatRequest, ChatResponse, Dialect, EpisodeContext, Json, RefusalError
from rlx.rollout.dialects.fields import (
    FORCED_CALL,
    FORCED_FORMAT,
    Items,
    Stops,
    effort_variables,
    only,
    unknown_fields,
    validated,
)
from rlx.rollout.dialects.history import chat_call

_DONE = "data: [DONE]\n\n"
# These concern billing, caching and storage, and not what the answer says.
_IGNORED = {
    "metadata",
    "user",
    "safety_identifier",
    "service_tier",
    "store",
    "prompt_cache_key",
    "prompt_cache_retention",
}


class _Body(BaseModel):
    """This is the JSON body of a request."""

    messages: Items[Json]
    tools: Items[Json] | None = None
    tool_choice: Annotated[Any, only("auto", "none", because=FORCED_CALL)] = None
    response_format: Annotated[Any, only({"type": "text"}, because=FORCED_FORMAT)] = None
    reasoning_effort: str | None = None
    parallel_tool_calls: bool | None = None
    n: Literal[1] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Stops | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    logprobs: bool | None = None
    chat_template_kwargs: Json | None = None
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


class ChatCompletions(Dialect):
    """This dialect is OpenAI's Chat Completions API, with some of vLLM's additions."""

    def __init__(self, body: Any, context: EpisodeContext) -> None:
        fields = validated(_Body, body)
        self._fields = fields
        self._context = context
        self.request = ChatRequest(
            fields.messages,
            fields.tools or [],
            effort_variables(fields.reasoning_effort) | (fields.chat_template_kwargs or {}),
            max_new_tokens=fields.max_completion_tokens or fields.max_tokens,
            stop=fields.stop or (),
            may_call_tools=fields.tool_choice != "none",
            parallel_calls=fields.parallel_tool_calls is not False,
            has_prefill=bool(fields.continue_final_message),
            echo_prefill=bool(fields.echo),
            stream=bool(fields.stream),
            unknown_fields=[name for name in unknown_fields(body, _Body, _IGNORED) if body[name]],
        )

    def body(self, answer: ChatResponse) -> Json:
        message: Json = {"role": "assistant", "content": answer.text or (None if answer.tool_calls else "")}
        if answer.reasoning:
            message["reasoning_content"] = answer.reasoning
        if answer.tool_calls:
            calls = answer.tool_calls
            message["tool_calls"] = [chat_call(call.id, call.name, json.dumps(call.arguments)) for call in calls]
        token_ids, logprobs = answer.completion.token_ids.tolist(), answer.completion.logprob_of_each_token()
        if as_ids := self._fields.return_tokens_as_token_ids:
            message |= {
                "prompt_token_ids": answer.prompt_ids.tolist(),
                "generation_token_ids": token_ids,
                "generation_log_probs": logprobs,
            }
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if answer.tool_calls else answer.finish_reason,
        }
        if self._fields.logprobs:
            names = [f"token_id:{id}" if as_ids else self._context.tokenizer.decode(id) for id in token_ids]
            pairs = zip(names, logprobs, strict=True)
            choice["logprobs"] = {
                "content": [{"token": name, "logprob": value, "top_logprobs": []} for name, value in pairs]
            }
        counts = {"prompt_tokens": len(answer.prompt_ids), "completion_tokens": len(token_ids)}
        return {
            "id": f"chatcmpl-{secrets.token_hex(8)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self._context.model,
            "choices": [choice],
            "usage": counts | {"total_tokens": sum(counts.values())},
        }

    def keep_alive(self) -> str:
        return ": waiting\n\n"

    def events(self, answer: ChatResponse) -> str:
        body = self.body(answer)
        [choice] = body["choices"]
        delta = choice["message"]
        if "tool_calls" in delta:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
        chunks: list[Json] = [
            {"choices": [{"index": 0, "delta": delta, "logprobs": choice.get("logprobs"), "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
        ]
        if (self._fields.stream_options or {}).get("include_usage"):
            chunks.append({"choices": [], "usage": body["usage"]})
        head = {name: body[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        return "".join(f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks) + _DONE

    def failure(self, refusal: RefusalError) -> str:
        return f"data: {json.dumps(self.error(refusal))}\n\n{_DONE}"

    @staticmethod
    def error(refusal: RefusalError) -> Json:
        message = refusal.message
        if refusal.code == "invalid_request_error":  # by either of these, NeMo Gym would take it for a full context
            message = message.replace("max_tokens", "the token limit").replace("context length", "context size")
        return Dialect.error(RefusalError(refusal.status, refusal.code, message))
