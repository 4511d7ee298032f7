"""An HTTP endpoint in front of any engine, so that an unmodified agent can be trained.

This is the transport: keys, routes and delivery. What requests and answers look like is up to `dialects`.
"""

import asyncio
import json
import logging
import re
import resource
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from rlx.chat.arguments import within_limits
from rlx.config.sections import EndpointConfig
from rlx.config.workers import WorkerPlace
from rlx.errors import RunError, UserError, first_line
from rlx.records import Address
from rlx.rollout.causes import safe_text
from rlx.rollout.conversation import Conversation
from rlx.rollout.dialects.base import ChatRequest, ChatResponse, Dialect, EpisodeContext, FieldError, RefusalError
from rlx.rollout.dialects.fields import count_items
from rlx.rollout.dialects.messages import Messages
from rlx.rollout.dialects.responses import Responses
from rlx.rollout.endpoint_http import (
    COMPLETION_ROUTES,
    METADATA_KEY,
    dialect_of,
    listen,
    new_key,
    no_episode,
    offered_keys,
    read_body,
    refusal_response,
    route_of,
)
from rlx.rollout.slots import Slots
from rlx.rollout.transcript import Prompt, Turn

if TYPE_CHECKING:  # imported on first use, since most runs have no agents
    from aiohttp import web

log = logging.getLogger(__name__)

# An episode holds two sockets in this process, and up to four in a server of Gym, which inherits the same limit.
_FILES_PER_EPISODE = 4
_KEEP_ALIVE_SECONDS = 5.0
_MOST_WARNINGS = 32
_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_OTHER_FILES = 256  # for the connections to ranks and engines, the libraries and the run's records

_TOKEN_COUNT_ROUTES: dict[str, type[Dialect]] = {"responses/input_tokens": Responses, "messages/count_tokens": Messages}
_ROUTES = [*(("POST", route) for route in COMPLETION_ROUTES | _TOKEN_COUNT_ROUTES), ("GET", "models")]


@dataclass(frozen=True)
class _Episode:
    """This is an episode that the endpoint serves, with its requests in progress."""

    conversation: Conversation
    context: EpisodeContext
    answering: "set[asyncio.Task[Turn]]" = field(default_factory=set)


def _no_route() -> RefusalError:
    routes = ", ".join(f"{method} /v1/{route}" for method, route in _ROUTES)
    return RefusalError(404, "unknown_url", f"rlx serves only {routes}.")


def _out_of_room() -> RefusalError:
    """Return the refusal at a limit, worded so that OpenAI's clients, LiteLLM and NeMo Gym end the episode."""
    message = "This model's maximum context length is used up, or the episode has had its rollout.max_turns."
    return RefusalError(400, "context_length_exceeded", message)


def _invalid(
    conversation: Conversation, reason: str, code: str = "invalid_request_error", param: str | None = None
) -> RefusalError:
    reason = safe_text(reason)  # which may quote the request
    conversation.invalid_request = reason
    return RefusalError(400, code, reason, param)


@dataclass(frozen=True)
class BehindRouter:
    """This says how a rollout worker's endpoint stands behind the run's one address."""

    place: WorkerPlace
    host: str  # at which the router reaches the worker's node
    public_origin: str | None  # the router's, unless that is on loopback and so serves only the driver's machine


class Endpoint:
    """The endpoint is the HTTP server for agents. It admits episodes, and answers their requests."""

    def __init__(self, config: EndpointConfig, model: str, behind: BehindRouter | None = None) -> None:
        self._config = replace(config, host=behind.host, port=0) if behind else config
        self._behind = behind
        self._model = model
        self._episodes: dict[str, _Episode] = {}
        self._keys: dict[Conversation, str] = {}
        self._starting = asyncio.Lock()
        self._runner: web.AppRunner | None = None
        self._origin = ""
        self._warnings: set[str] = set()
        self._slots = _slots_within_open_file_limit(behind.place if behind else WorkerPlace())

    async def base_url(self) -> str:
        return f"{await self._public_origin()}/v1"

    async def origin(self) -> str:
        """Start listening, on the first call."""
        async with self._starting:
            if not self._runner:
                self._runner, self._origin = await listen(self._config, self._handle)
        return self._origin

    async def _public_origin(self) -> str:
        origin = await self.origin()
        return (self._behind and self._behind.public_origin) or origin

    async def admit(self, conversation: Conversation) -> Address:
        origin = await self._public_origin()
        if conversation not in self._keys:
            await self._slots.acquire(conversation.watchdog.paused)
            if conversation in self._keys:  # it asked twice at once, and needs only one slot
                self._slots.release()
        key = self._keys.setdefault(conversation, new_key(self._behind.place.index if self._behind else None))
        context = EpisodeContext(self._model, conversation.transcript.chat_format.tokenizer.pretrained)
        self._episodes.setdefault(key, _Episode(conversation, context))
        return Address(f"{origin}/v1", key, self._model, f"{origin}/episodes/{key}/v1", {METADATA_KEY: key})

    def dismiss(self, conversation: Conversation) -> None:
        """The episode is over: its key is void, and what it still asks for is not sampled."""
        if key := self._keys.pop(conversation, None):
            self._slots.release()
            for task in list(self._episodes.pop(key).answering):
                task.cancel()

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _handle(self, request: "web.Request") -> "web.StreamResponse":
        from aiohttp import web

        route, key_in_url = route_of(request)
        dialect_type = dialect_of(request)
        try:
            if (request.method, route) not in _ROUTES:
                raise _no_route()
            body = await read_body(request, self._config)
            episode = self._identify(request, key_in_url, body)
            if route == "models":
                return web.json_response(dialect_type.models(self._model))
            dialect = _parse(episode, dialect_type, body)
            for name in dialect.request.unknown_fields[:_MOST_WARNINGS]:
                self._warn_once(safe_text(f"The endpoint does not know the field {name!r:.80}, and ignores it."))
            prompt = _prompt(episode.conversation, dialect.request)
            if route in _TOKEN_COUNT_ROUTES:
                return web.json_response(dialect.token_count(len(prompt.token_ids)))
            if not episode.conversation.has_room(prompt):  # while a stream can still have a status
                raise _out_of_room()
            answering = asyncio.create_task(_answer(episode.conversation, dialect.request, prompt))
            episode.answering.add(answering)
            answering.add_done_callback(episode.answering.discard)
            try:  # an engine that is taking new weights holds the request, and so do we
                return await _deliver(request, episode.conversation, dialect, prompt, answering)
            finally:
                answering.cancel()  # if the client has left
        except RefusalError as refusal:
            if refusal.status in (400, 413) and refusal.code != "context_length_exceeded":  # few agents show why
                self._warn_once(f"The endpoint refused an agent's request. {refusal.message}")
            return refusal_response(request, refusal)

    def _identify(self, request: "web.Request", key_in_url: str | None, body: Any) -> _Episode:
        keys = offered_keys(request, key_in_url, body)
        if key := next((key for key in keys if key in self._episodes), None):
            return self._episodes[key]
        if not keys and request.method == "POST":  # a late request is no cause for alarm
            self._warn_once(
                "The endpoint refused a request that names no episode. Either an agent loses its episode's key, or a "
                "judge or a simulated user points at the policy and needs a model of its own."
            )
        raise no_episode()

    def _warn_once(self, message: str) -> None:
        """Logs a warning once. Messages that differ only in numbers, such as an item's index, count as the same."""
        kind = re.sub(r"\d+", "", message)
        if kind not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(kind)
            log.warning("%s", message)


async def _answer(conversation: Conversation, chat: ChatRequest, prompt: Prompt) -> Turn:
    try:
        turn = await conversation.answer(
            prompt, may_call_tools=chat.may_call_tools, max_new_tokens=chat.max_new_tokens, stop=chat.stop
        )
    except RunError as fault:
        raise RefusalError(500, "server_error", first_line(fault)) from None
    if turn is None:  # another request of the episode took the last turn
        raise _out_of_room()
    return turn


async def _deliver(
    request: "web.Request",
    conversation: Conversation,
    dialect: Dialect,
    prompt: Prompt,
    answering: "asyncio.Task[Turn]",
) -> "web.StreamResponse":
    """Sends the answer. Each that is sent is trained on, also if an agent asks the same again, and no other is."""
    from aiohttp import web

    response = web.StreamResponse(headers=_STREAM_HEADERS if dialect.request.stream else _JSON_HEADERS)
    is_sent = False
    try:
        if dialect.request.stream:
            await response.prepare(request)
            await response.write(dialect.opening(len(prompt.token_ids)).encode())
            text = await _last_events(response, conversation, dialect, answering)
        else:
            await asyncio.wait([answering])
            text = json.dumps(dialect.body(_result(answering, conversation, dialect.request)))
            response.content_length = len(text)  # which is ASCII
            await response.prepare(request)
        # Before the write, since a client that has read a long answer may leave before that has returned.
        is_sent = bool(request.transport and not request.transport.is_closing())
        await response.write_eof(text.encode())
    except ConnectionError:
        pass  # the client has left
    finally:
        if not is_sent and answering.done() and not answering.cancelled() and not answering.exception():
            conversation.transcript.discard(answering.result())
    return response


async def _last_events(
    response: "web.StreamResponse", conversation: Conversation, dialect: Dialect, answering: "asyncio.Task[Turn]"
) -> str:
    """Return the events of the answer. Until it is there, signs of life keep clients and proxies from giving up."""
    while not answering.done():  # it ends with its episode at the latest
        await response.write(dialect.keep_alive().encode())
        await asyncio.wait([answering], timeout=_KEEP_ALIVE_SECONDS)
    try:
        return dialect.events(_result(answering, conversation, dialect.request))
    except RefusalError as refusal:
        return dialect.failure(refusal)


def _result(answering: "asyncio.Task[Turn]", conversation: Conversation, chat: ChatRequest) -> ChatResponse:
    if answering.cancelled():  # its episode has ended
        raise no_episode()
    return ChatResponse.of(answering.result(), chat, conversation.transcript.chat_format)


def _slots_within_open_file_limit(place: WorkerPlace) -> Slots:
    """Return as many slots as the limit on open files allows. The run has already raised that as far as it can.

    Workers behind a router share them, since all their requests pass through that one process.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    count = max(1, (limit - min(_OTHER_FILES, limit // 2)) // _FILES_PER_EPISODE)
    return Slots(
        max(1, place.share(count)),
        f"The hard limit of {limit} open files allows {count} agent episodes at a time, so the others wait their "
        f"turn. To play more at once, raise it (`ulimit -Hn`) by {_FILES_PER_EPISODE} for each further episode.",
    )


def _parse(episode: _Episode, dialect_type: type[Dialect], body: Any) -> Dialect:
    conversation = episode.conversation
    try:
        if not conversation.has_room_for_items(count_items(within_limits(body))):
            raise _out_of_room()
        return dialect_type(body, episode.context)
    except FieldError as error:
        raise _invalid(conversation, str(error), error.code, safe_text(error.name) or None) from None
    except ValueError as error:
        raise _invalid(conversation, str(error)) from None


def _prompt(conversation: Conversation, chat: ChatRequest) -> Prompt:
    transcript = conversation.transcript
    try:
        prompt = transcript.prompt(
            chat.messages[:-1] if chat.has_prefill else chat.messages, chat.tools, chat.variables
        )
        if chat.has_prefill:
            prompt = transcript.prefilled(prompt, chat.messages[-1])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, UserError) as error:
        reason = f"The messages or tools cannot be read: {type(error).__name__}: {first_line(error)}"
        raise _invalid(conversation, reason) from None
    conversation.invalid_request = None
    return prompt
