"""An OpenAI-compatible endpoint in front of any engine, so that an unmodified agent can be trained.

Each episode has a random key, which both admits a request and says whose it is. It may travel as the API key, in the
URL, or in the request's metadata. There is no other key, so nothing outlives its episode.
"""

import asyncio
import json
import logging
import resource
import secrets
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from rlx.chat.arguments import within_limits
from rlx.config.sections import EndpointConfig
from rlx.errors import RunError, UserError, first_line
from rlx.records import Address
from rlx.rollout.causes import safe_text
from rlx.rollout.conversation import Conversation
from rlx.rollout.openai_format import ChatRequest, completion_body, stream_events
from rlx.rollout.slots import Slots
from rlx.rollout.transcript import Prompt, Turn

if TYPE_CHECKING:  # imported on first use, since most runs have no agents
    from aiohttp import web

log = logging.getLogger(__name__)

_KEY_PREFIX = "rlx-"
_METADATA_KEY = "rlx_episode"
# The wording by which OpenAI's clients, LiteLLM and NeMo Gym know to end an episode instead of trying again.
_OUT_OF_ROOM = "This model's maximum context length is used up, or the episode has had its rollout.max_turns."
# An episode holds two sockets in this process, and up to four in a server of Gym, which inherits the same limit.
_FILES_PER_EPISODE = 4
_KEEP_ALIVE_SECONDS = 5.0
_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
_OTHER_FILES = 256  # for the links to ranks and engines, the libraries and the run's records


class _RefusalError(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        self.status, self.body = status, {"error": {"message": message, "type": code, "code": code, "param": None}}


def _no_episode() -> _RefusalError:
    """Never 401, nor OpenAI's words for a bad key: on those, NeMo Gym switches off the client of all its episodes."""
    where = f"as the bearer token, in the URL, or in metadata.{_METADATA_KEY}"
    return _RefusalError(403, "episode_not_found", f"Send the key of an episode in progress, {where}.")


def _invalid(conversation: Conversation, reason: str) -> _RefusalError:
    conversation.invalid_request = reason = safe_text(reason)  # which may quote the request
    # By either of these, NeMo Gym would take the refusal for a full context.
    message = reason.replace("max_tokens", "the token limit").replace("context length", "context size")
    return _RefusalError(400, "invalid_request_error", message)


class Endpoint:
    def __init__(self, config: EndpointConfig, model: str) -> None:
        self._config, self._model = config, model
        self._episodes: dict[str, Conversation] = {}
        self._keys: dict[Conversation, str] = {}
        self._answering: dict[str, set[asyncio.Task[Any]]] = {}
        self._starting = asyncio.Lock()
        self._runner: web.AppRunner | None = None
        self._origin = ""
        self._has_warned = False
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
        self._episodes[key] = conversation
        return Address(base_url, key, self._model, f"{self._origin}/episodes/{key}/v1", {_METADATA_KEY: key})

    def dismiss(self, conversation: Conversation) -> None:
        """The episode is over: its key is void, and what it still asks for is not sampled."""
        if key := self._keys.pop(conversation, None):
            del self._episodes[key]
            self._slots.release()
            for task in list(self._answering.pop(key, ())):
                task.cancel()

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()

    async def _listen(self) -> str:
        from aiohttp import web

        host, port = self._config.host, self._config.port
        app = web.Application(client_max_size=self._config.max_request_mb * 2**20)
        for prefix in ("", "/episodes/{key}"):
            app.router.add_post(f"{prefix}/v1/chat/completions", self._handle)
            app.router.add_get(f"{prefix}/v1/models", self._handle)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port, backlog=4096).start()
        except OSError as error:
            raise UserError(
                f"Cannot listen on {host}:{port}: {error}. Change endpoint.host or endpoint.port."
            ) from None
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        return f"http://{name}:{self._runner.addresses[0][1]}"

    async def _handle(self, request: "web.Request") -> "web.StreamResponse":
        from aiohttp import web

        try:
            body = await self._read(request)
            key = self._identify(request, body)
            if request.method != "POST":
                model = {"id": self._model, "object": "model", "created": 0, "owned_by": "rlx"}
                return web.json_response({"object": "list", "data": [model]})
            conversation = self._episodes[key]
            chat = _parse(conversation, body)
            if not conversation.has_room_for_items(len(chat.messages) + len(chat.tools or ())):
                raise _RefusalError(400, "context_length_exceeded", _OUT_OF_ROOM)
            prompt = _prompt(conversation, chat)
            if not conversation.has_room(prompt):  # while a stream can still have a status
                raise _RefusalError(400, "context_length_exceeded", _OUT_OF_ROOM)
            answering = asyncio.create_task(self._answer(conversation, chat, prompt))
            self._answering.setdefault(key, set()).add(answering)
            answering.add_done_callback(self._answering[key].discard)
            try:  # an engine that is taking new weights holds the request, and so do we
                return await self._deliver(request, conversation, chat, answering)
            finally:
                answering.cancel()  # if the client has left
        except _RefusalError as refusal:
            return web.json_response(refusal.body, status=refusal.status)

    async def _deliver(
        self, request: "web.Request", conversation: Conversation, chat: ChatRequest, answering: "asyncio.Task[Turn]"
    ) -> "web.StreamResponse":
        """Each answer that is sent is trained on, also where an agent asks the same thing again, and no other is."""
        from aiohttp import web

        def body() -> dict[str, Any]:
            if answering.cancelled():  # its episode has ended
                raise _no_episode()
            completion_id = f"chatcmpl-{secrets.token_hex(8)}"
            return completion_body(
                chat, answering.result(), conversation.transcript.chat_format.codec, self._model, completion_id
            )

        response, is_sent = web.StreamResponse(headers=_STREAM_HEADERS if chat.stream else _JSON_HEADERS), False
        try:
            if chat.stream:
                text = await _stream(request, response, chat, answering, body)
            else:
                await asyncio.wait([answering])
                response.content_length = len(text := json.dumps(body()))  # which is ASCII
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

    async def _read(self, request: "web.Request") -> Any:
        """None for what is not JSON, which is refused once the sender is known."""
        from aiohttp import web

        try:
            return json.loads(await request.read()) if request.method == "POST" else {}
        except web.HTTPRequestEntityTooLarge:
            limit = f"endpoint.max_request_mb={self._config.max_request_mb}"
            raise _RefusalError(413, "request_too_large", f"The request is larger than {limit}.") from None
        except (ValueError, RecursionError):
            return None

    def _identify(self, request: "web.Request", body: Any) -> str:
        metadata = body.get("metadata") if isinstance(body, dict) else None
        offered = (
            metadata.get(_METADATA_KEY) if isinstance(metadata, dict) else None,
            request.match_info.get("key"),
            request.headers.get("Authorization", "").rpartition(" ")[2],
        )
        keys = [key for key in offered if isinstance(key, str) and key.startswith(_KEY_PREFIX)]
        if key := next((key for key in keys if key in self._episodes), None):
            return key
        if not keys and request.method == "POST" and not self._has_warned:  # a late request is no cause for alarm
            self._has_warned = True
            log.warning(
                "The endpoint refused a request that names no episode. Either an agent loses its episode's key, or a "
                "judge or a simulated user points at the policy and needs a model of its own."
            )
        raise _no_episode()

    async def _answer(self, conversation: Conversation, chat: ChatRequest, prompt: Prompt) -> Turn:
        try:
            turn = await conversation.answer(
                prompt,
                [] if chat.tool_choice == "none" else chat.tools or [],
                max_new_tokens=chat.max_completion_tokens or chat.max_tokens,
                stop=chat.stop_strings,
            )
        except RunError as fault:
            raise _RefusalError(500, "server_error", first_line(fault)) from None
        if turn is None:  # another request of the episode took the last turn
            raise _RefusalError(400, "context_length_exceeded", _OUT_OF_ROOM)
        return turn


async def _stream(
    request: "web.Request",
    response: "web.StreamResponse",
    chat: ChatRequest,
    answering: "asyncio.Task[Turn]",
    body: Callable[[], dict[str, Any]],
) -> str:
    """The events of the answer. Until it is there, comment lines keep clients and proxies from giving up."""
    await response.prepare(request)
    while not answering.done():  # it ends with its episode at the latest
        await response.write(b": waiting\n\n")
        await asyncio.wait([answering], timeout=_KEEP_ALIVE_SECONDS)
    try:
        return "".join(stream_events(chat, body()))
    except _RefusalError as refusal:
        return f"data: {json.dumps(refusal.body)}\n\ndata: [DONE]\n\n"


def _slots_within_open_file_limit() -> Slots:
    """The run has raised the soft limit as far as the hard one allows."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    count = max(1, (limit - min(_OTHER_FILES, limit // 2)) // _FILES_PER_EPISODE)
    return Slots(
        count,
        f"The hard limit of {limit} open files allows {count} agent episodes at a time, so the others wait their "
        f"turn. To play more at once, raise it (`ulimit -Hn`) by {_FILES_PER_EPISODE} for each further episode.",
    )


def _parse(conversation: Conversation, body: Any) -> ChatRequest:
    try:
        return ChatRequest.model_validate(within_limits(body))
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"])) or "The body, as JSON"
        raise _invalid(conversation, f"{name}: {problem['msg']}.") from None
    except ValueError as error:
        raise _invalid(conversation, str(error)) from None


def _prompt(conversation: Conversation, chat: ChatRequest) -> Prompt:
    transcript, continues = conversation.transcript, chat.continue_final_message
    try:
        messages = chat.messages[:-1] if continues else chat.messages
        prompt = transcript.prompt(messages, chat.tools or [], chat.chat_template_kwargs)
        if continues:
            prompt = transcript.prefilled(prompt, chat.messages[-1])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, UserError) as error:
        reason = f"The messages or tools cannot be read: {type(error).__name__}: {first_line(error)}"
        raise _invalid(conversation, reason) from None
    conversation.invalid_request = None
    return prompt
