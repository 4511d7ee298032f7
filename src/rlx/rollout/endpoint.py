"""An HTTP endpoint in front of any engine, so that an unmodified agent can be trained.

This is the transport: keys, routes and delivery. What requests and answers look like is up to `dialects`.

Each episode has a random key, which both admits a request and says whose it is. It may travel as the API key, in the
URL, or in the request's metadata. There is no other key, so nothing outlives its episode.
"""

import asyncio
import json
import logging
import re
import resource
import secrets
import socket
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlx.chat.arguments import within_limits
from rlx.config.sections import EndpointConfig
from rlx.errors import RunError, UserError, first_line
from rlx.records import Address
from rlx.rollout.causes import safe_text
from rlx.rollout.conversation import Conversation
from rlx.rollout.dialects.base import ChatRequest, ChatResponse, Dialect, EpisodeContext, FieldError, RefusalError
from rlx.rollout.dialects.chat_completions import ChatCompletions
from rlx.rollout.dialects.fields import count_items
from rlx.rollout.dialects.messages import Messages
from rlx.rollout.dialects.responses import Responses
from rlx.rollout.slots import Slots
from rlx.rollout.transcript import Prompt, Turn

if TYPE_CHECKING:  # imported on first use, since most runs have no agents
    from aiohttp import web

log = logging.getLogger(__name__)

_KEY_PREFIX = "rlx-"
_METADATA_KEY = "rlx_episode"
# An episode holds two sockets in this process, and up to four in a server of Gym, which inherits the same limit.
_FILES_PER_EPISODE = 4
_KEEP_ALIVE_SECONDS = 5.0
_MOST_WARNINGS = 32
_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_OTHER_FILES = 256  # for the connections to ranks and engines, the libraries and the run's records
# OpenAI's and Anthropic's clients obey this, and would otherwise try a 500 again although it ends the run.
_REFUSAL_HEADERS = {"x-should-retry": "false"}

# Anthropic's clients add /v1 to their base URL, so it is there twice if they were given one that is meant for OpenAI's.
_PATH = re.compile(r"(?:/episodes/(?P<key>[^/]+))?(?:/v1){1,2}/(?P<route>.*)")
_COMPLETION_ROUTES: dict[str, type[Dialect]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
}
_TOKEN_COUNT_ROUTES: dict[str, type[Dialect]] = {"responses/input_tokens": Responses, "messages/count_tokens": Messages}
_ROUTES = [*(("POST", route) for route in _COMPLETION_ROUTES | _TOKEN_COUNT_ROUTES), ("GET", "models")]


@dataclass(frozen=True)
class _Episode:
    """This is an episode that the endpoint serves, with its requests in progress."""

    conversation: Conversation
    context: EpisodeContext
    answering: "set[asyncio.Task[Turn]]" = field(default_factory=set)


def _no_episode() -> RefusalError:
    """Return the refusal of an unknown key.

    It is never a 401, nor OpenAI's wording for a bad key: at those, NeMo Gym turns off the client of all its episodes.
    """
    where = f"as the bearer token, in the URL, or in metadata.{_METADATA_KEY}"
    return RefusalError(403, "episode_not_found", f"Send the key of an episode in progress, {where}.")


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


class Endpoint:
    """The endpoint is the run's HTTP server for agents. It admits episodes, and answers their requests."""

    def __init__(self, config: EndpointConfig, model: str) -> None:
        self._config = config
        self._model = model
        self._episodes: dict[str, _Episode] = {}
        self._keys: dict[Conversation, str] = {}
        self._starting = asyncio.Lock()
        self._runner: web.AppRunner | None = None
        self._origin = ""
        self._warnings: set[str] = set()
        self._slots = _slots_within_open_file_limit()

    async def base_url(self) -> str:
        """Starts listening, on the first call."""
        async with self._starting:
            self._origin = self._origin or await self._listen()
        return f"{self._origin}/v1"

    async def admit(self, conversation: Conversation) -> Address:
        base_url = await self.base_url()
        if conversation not in self._keys:
            await self._slots.acquire(conversation.watchdog.paused)
            if conversation in self._keys:  # it asked twice at once, and needs only one slot
                self._slots.release()
        key = self._keys.setdefault(conversation, f"{_KEY_PREFIX}{secrets.token_hex(16)}")
        context = EpisodeContext(self._model, conversation.transcript.chat_format.tokenizer.pretrained)
        self._episodes.setdefault(key, _Episode(conversation, context))
        return Address(base_url, key, self._model, f"{self._origin}/episodes/{key}/v1", {_METADATA_KEY: key})

    def dismiss(self, conversation: Conversation) -> None:
        """The episode is over: its key is void, and what it still asks for is not sampled."""
        if key := self._keys.pop(conversation, None):
            self._slots.release()
            for task in list(self._episodes.pop(key).answering):
                task.cancel()

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _listen(self) -> str:
        from aiohttp import web

        host, port = self._config.host, self._config.port
        app = web.Application(client_max_size=self._config.max_request_mb * 2**20)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port, backlog=4096).start()
        except OSError as error:
            raise UserError(
                f"Cannot listen on {host}:{port}: {error}. Change endpoint.host or endpoint.port."
            ) from None
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        elif ":" in host:  # IPv6
            host = f"[{host}]"
        return f"http://{host}:{self._runner.addresses[0][1]}"

    async def _handle(self, request: "web.Request") -> "web.StreamResponse":
        from aiohttp import web

        path = _PATH.fullmatch(request.path)
        route, key_in_url = (path["route"], path["key"]) if path else ("", None)
        dialect_type = _dialect_of(request, route)
        try:
            if (request.method, route) not in _ROUTES:
                raise _no_route()
            body = await self._read(request)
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
            return web.json_response(dialect_type.error(refusal), status=refusal.status, headers=_REFUSAL_HEADERS)

    async def _read(self, request: "web.Request") -> Any:
        """Return the request's body. It is None if it is not JSON, which is refused once the sender is known."""
        from aiohttp import web

        try:
            return json.loads(await request.read()) if request.method == "POST" else {}
        except web.HTTPRequestEntityTooLarge:
            limit = f"endpoint.max_request_mb={self._config.max_request_mb}"
            raise RefusalError(413, "request_too_large", f"The request is larger than {limit}.") from None
        except (ValueError, RecursionError):
            return None

    def _identify(self, request: "web.Request", key_in_url: str | None, body: Any) -> _Episode:
        metadata = body.get("metadata") if isinstance(body, dict) else None
        offered = (
            metadata.get(_METADATA_KEY) if isinstance(metadata, dict) else None,
            key_in_url,
            request.headers.get("Authorization", "").rpartition(" ")[2],
            request.headers.get("x-api-key"),
        )
        keys = [key for key in offered if isinstance(key, str) and key.startswith(_KEY_PREFIX)]
        if key := next((key for key in keys if key in self._episodes), None):
            return self._episodes[key]
        if not keys and request.method == "POST":  # a late request is no cause for alarm
            self._warn_once(
                "The endpoint refused a request that names no episode. Either an agent loses its episode's key, or a "
                "judge or a simulated user points at the policy and needs a model of its own."
            )
        raise _no_episode()

    def _warn_once(self, message: str) -> None:
        """Logs a warning once. Messages that differ only in numbers, such as an item's index, count as the same."""
        kind = re.sub(r"\d+", "", message)
        if kind not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(kind)
            log.warning("%s", message)


def _dialect_of(request: "web.Request", route: str) -> type[Dialect]:
    """Return the dialect of a route. One that belongs to no dialect is answered in that of its client."""
    if dialect := _COMPLETION_ROUTES.get(route) or _COMPLETION_ROUTES.get(route.partition("/")[0]):
        return dialect
    return Messages if "anthropic-version" in request.headers else ChatCompletions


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
        raise _no_episode()
    return ChatResponse.of(answering.result(), chat, conversation.transcript.chat_format)


def _slots_within_open_file_limit() -> Slots:
    """Return as many slots as the limit on open files allows. The run has already raised that as far as it can."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    count = max(1, (limit - min(_OTHER_FILES, limit // 2)) // _FILES_PER_EPISODE)
    return Slots(
        count,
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
