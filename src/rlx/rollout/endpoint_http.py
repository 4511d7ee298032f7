"""What the endpoint and the router in front of it share: listening, routes, an episode's key, and refusals.

Each episode has a random key, which both admits a request and says whose it is. It may travel as the API key, in the
URL, or in the request's metadata. There is no other key, so nothing outlives its episode.
"""

import json
import re
import secrets
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TYPE_CHECKING, Any

from rlx.config.sections import EndpointConfig
from rlx.errors import UserError
from rlx.rollout.dialects.base import Dialect, RefusalError
from rlx.rollout.dialects.chat_completions import ChatCompletions
from rlx.rollout.dialects.messages import Messages
from rlx.rollout.dialects.responses import Responses

if TYPE_CHECKING:  # imported on first use, since most runs have no agents
    from aiohttp import web

METADATA_KEY = "rlx_episode"
COMPLETION_ROUTES: dict[str, type[Dialect]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
}

_KEY_PREFIX = "rlx-"
_KEY = re.compile(rf"{_KEY_PREFIX}[0-9a-f]{{32}}(?P<worker>\d{{1,4}})")
# Anthropic's clients add /v1 to their base URL, so it is there twice if they were given one that is meant for OpenAI's.
_PATH = re.compile(r"(?:/episodes/(?P<key>[^/]+))?(?:/v1){1,2}/(?P<route>.*)")
# OpenAI's and Anthropic's clients obey this, and would otherwise try a 500 again although it ends the run.
_REFUSAL_HEADERS = {"x-should-retry": "false"}


def new_key(worker: int | None) -> str:
    """Behind a router, the key ends in the index of its rollout worker."""
    return f"{_KEY_PREFIX}{secrets.token_hex(16)}{'' if worker is None else worker}"


def worker_of(key: str) -> int | None:
    return int(match["worker"]) if (match := _KEY.fullmatch(key)) else None


async def listen(
    config: EndpointConfig, handler: "Callable[[web.Request], Awaitable[web.StreamResponse]]"
) -> "tuple[web.AppRunner, str]":
    """Return the server and its origin."""
    from aiohttp import web

    host, port = config.host, config.port
    app = web.Application(client_max_size=config.max_request_mb * 2**20)
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port, backlog=4096).start()
    except OSError as error:
        await runner.cleanup()
        raise UserError(f"Cannot listen on {host}:{port}: {error}. Change endpoint.host or endpoint.port.") from None
    if host in ("0.0.0.0", "::"):
        host = socket.gethostname()
    elif ":" in host:  # IPv6
        host = f"[{host}]"
    return runner, f"http://{host}:{runner.addresses[0][1]}"


def route_of(request: "web.Request") -> tuple[str, str | None]:
    """Return the route, and the key if the URL holds one."""
    path = _PATH.fullmatch(request.path)
    return (path["route"], path["key"]) if path else ("", None)


def dialect_of(request: "web.Request") -> type[Dialect]:
    """Return the dialect of a request's route. One that belongs to no dialect is answered in that of its client."""
    route, _ = route_of(request)
    if dialect := COMPLETION_ROUTES.get(route) or COMPLETION_ROUTES.get(route.partition("/")[0]):
        return dialect
    return Messages if "anthropic-version" in request.headers else ChatCompletions


async def read_body(request: "web.Request", config: EndpointConfig) -> Any:
    """Return the request's body. It is None if it is not JSON, which is refused once the sender is known."""
    from aiohttp import web

    try:
        return json.loads(await request.read()) if request.method == "POST" else {}
    except web.HTTPRequestEntityTooLarge:
        limit = f"endpoint.max_request_mb={config.max_request_mb}"
        raise RefusalError(413, "request_too_large", f"The request is larger than {limit}.") from None
    except (ValueError, RecursionError):
        return None


def offered_keys(request: "web.Request", key_in_url: str | None, body: Any) -> list[str]:
    metadata = body.get("metadata") if isinstance(body, dict) else None
    offered = (
        metadata.get(METADATA_KEY) if isinstance(metadata, dict) else None,
        key_in_url,
        request.headers.get("Authorization", "").rpartition(" ")[2],
        request.headers.get("x-api-key"),
    )
    return [key for key in offered if isinstance(key, str) and key.startswith(_KEY_PREFIX)]


def no_episode() -> RefusalError:
    """Return the refusal of an unknown key.

    It is never a 401, nor OpenAI's wording for a bad key: at those, NeMo Gym turns off the client of all its episodes.
    """
    where = f"as the bearer token, in the URL, or in metadata.{METADATA_KEY}"
    return RefusalError(403, "episode_not_found", f"Send the key of an episode in progress, {where}.")


def refusal_response(request: "web.Request", refusal: RefusalError) -> "web.Response":
    from aiohttp import web

    headers = {} if refusal.status == HTTPStatus.SERVICE_UNAVAILABLE else _REFUSAL_HEADERS
    return web.json_response(dialect_of(request).error(refusal), status=refusal.status, headers=headers)
