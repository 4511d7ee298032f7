"""Runs code on a NeMo-Skills sandbox server. What it isolates, and its caps on memory, are that server's affair."""

import logging
import uuid
from typing import Any

import aiohttp
import tenacity

from rlx.config.envs import SandboxConfig
from rlx.errors import first_line
from rlx.sandbox.base import Output

log = logging.getLogger(__name__)

_SLACK_SECONDS = 30.0
_REQUESTED_CHARACTERS = 2**22  # the server keeps only the start of each stream, so rlx asks for more and cuts it itself


class RemoteSandbox:
    """This is one session on a NeMo-Skills sandbox server, with a Python interpreter that keeps its variables."""

    def __init__(self, config: SandboxConfig, patience: float = 0.0) -> None:
        """`patience` is for a server that refuses connections, as while it is being restarted."""
        self._patience = patience
        self._config = config
        self._url = str(config.url).rstrip("/")
        self._id = str(uuid.uuid4())
        timeout = aiohttp.ClientTimeout(config.timeout + _SLACK_SECONDS)
        self._http = aiohttp.ClientSession(headers={"X-Session-ID": self._id}, timeout=timeout, raise_for_status=True)
        self._used = False

    async def python(self, code: str) -> Output:
        request = {
            "generated_code": code,
            "language": "ipython",
            "timeout": self._config.timeout,
            "max_output_characters": max(self._config.max_output, _REQUESTED_CHARACTERS),
            "traceback_verbosity": "Plain",
            "std_input": "",
        }
        used = self._used
        self._used = True
        try:
            answer = await self._execute(request)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RuntimeError(f"the sandbox at {self._url} failed: {first_line(error)}") from None
        text = _both_ends(f"{answer.get('stdout') or ''}{answer.get('stderr') or ''}", self._config.max_output)
        if used and answer.get("new_session_created"):
            text = f"[The interpreter was restarted, and its variables are gone.]\n{text}"
        return Output(text, {"completed": 0, "timeout": None}.get(answer["process_status"], 1))

    async def _execute(self, request: dict[str, Any]) -> dict[str, Any]:
        async def post() -> dict[str, Any]:
            async with self._http.post(f"{self._url}/execute", json=request) as response:
                return await response.json()

        retrying = tenacity.AsyncRetrying(
            # Nothing was sent after this error, so the code cannot run twice.
            retry=tenacity.retry_if_exception_type(aiohttp.ClientConnectorError),
            stop=tenacity.stop_after_delay(self._patience),
            wait=tenacity.wait_fixed(1),
            reraise=True,
        )
        return await retrying(post)

    async def close(self) -> None:
        try:
            if self._used:
                async with self._http.delete(f"{self._url}/sessions/{self._id}", raise_for_status=False):
                    pass
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("A session may be left on the sandbox at %s: %s", self._url, first_line(error))
        finally:
            await self._http.close()


def _both_ends(text: str, max_bytes: int) -> str:
    """Leaves out the middle of a long output, as a local sandbox does, so that a traceback at its end is kept."""
    data = text.encode(errors="replace")
    half = max_bytes // 2
    if len(data) <= 2 * half:
        return text
    note = f"\n[{len(data) - 2 * half} bytes left out]\n".encode()
    return (data[:half] + note + data[-half:]).decode(errors="replace")
