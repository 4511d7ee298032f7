"""The one address in front of the rollout workers' endpoints, for Gym and for agents with a fixed base URL.

It runs in a child of the driver. An episode's key says which worker plays it, and the request is passed on unchanged.
"""

import aiohttp
from aiohttp import web

from rlx.config.sections import EndpointConfig
from rlx.errors import first_line
from rlx.rollout.dialects.base import RefusalError
from rlx.rollout.endpoint_http import listen, no_episode, offered_keys, read_body, refusal_response, route_of, worker_of

_OF_ONE_CONNECTION = {"connection", "content-encoding", "content-length", "expect", "host", "keep-alive"}
_OF_ONE_CONNECTION |= {"transfer-encoding"}


class EndpointRouter:
    """The router is a reverse proxy."""

    def __init__(self, config: EndpointConfig) -> None:
        self._config = config
        self._workers: dict[int, aiohttp.ClientSession] = {}

    async def start(self) -> str:
        """Return its origin."""
        self._runner, origin = await listen(self._config, self._handle)
        return origin

    def ping(self) -> None:
        """An answer shows that its event loop still turns."""

    async def set_worker(self, index: int, origin: str) -> None:
        """Requests that still wait for an earlier worker of this index are refused."""
        earlier = self._workers.get(index)
        self._workers[index] = aiohttp.ClientSession(
            origin,
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),  # episodes have their own
        )
        if earlier:
            await earlier.close()

    async def close(self) -> None:
        await self._runner.cleanup()
        for worker in self._workers.values():
            await worker.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        try:
            keys = offered_keys(request, route_of(request)[1], await read_body(request, self._config))
            named = (self._workers[index] for index in map(worker_of, keys) if index in self._workers)
            # Without a key, any worker gives the refusal that fits.
            if worker := next(named, None) or next(iter(self._workers.values()), None):
                try:
                    return await _pass_on(request, worker)
                except aiohttp.ClientError as error:
                    if not worker.closed:  # the episode may live, and clients try such an error again
                        message = f"The episode's worker is out of reach: {first_line(error)}"
                        raise RefusalError(503, "server_error", message) from None
            raise no_episode()
        except RefusalError as refusal:
            return refusal_response(request, refusal)


async def _pass_on(request: web.Request, worker: aiohttp.ClientSession) -> web.StreamResponse:
    headers = {name: value for name, value in request.headers.items() if name.lower() not in _OF_ONE_CONNECTION}
    async with worker.request(request.method, request.rel_url, headers=headers, data=await request.read()) as answer:
        headers = {name: value for name, value in answer.headers.items() if name.lower() not in _OF_ONE_CONNECTION}
        if answer.content_length is not None:
            return web.Response(body=await answer.read(), status=answer.status, headers=headers)
        response = web.StreamResponse(status=answer.status, headers=headers)
        try:
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        except (aiohttp.ClientError, ConnectionError):
            if request.transport:  # so that the client cannot take half a stream for a whole one
                request.transport.abort()
        return response
