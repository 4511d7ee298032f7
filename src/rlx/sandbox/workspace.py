"""A sandbox that rlx runs itself, with a shell and files besides Python, on whichever machine its server is."""

import base64
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from rlx.config.envs import SandboxConfig
from rlx.sandbox.base import Output, SandboxLostError

SLACK_SECONDS = 30.0  # for the server's own work, on a busy machine


class Server(Protocol):
    async def call(self, method: str, arguments: list[Any], seconds: float) -> Any: ...

    async def close(self) -> None: ...


class Workspace:
    def __init__(self, config: SandboxConfig, server: Server) -> None:
        self._config, self._server = config, server

    async def python(self, code: str) -> Output:
        return await self._run("python", code, self._config.timeout)

    async def shell(self, command: str, timeout: float | None = None) -> Output:
        """Each command has a new shell, in the working folder."""
        return await self._run("shell", command, timeout or self._config.timeout)

    async def unpack(self, tar: bytes) -> None:
        await self._call("unpack", base64.b64encode(tar).decode())

    async def write(self, files: Mapping[str, bytes | None]) -> None:
        """None removes a file."""
        encoded = {path: None if data is None else base64.b64encode(data).decode() for path, data in files.items()}
        await self._call("write", encoded)

    async def mark(self) -> None:
        await self._call("mark")

    async def changes(self) -> dict[str, bytes | None]:
        """What `write` takes to repeat, elsewhere, all that happened to the working folder since `mark`."""
        changes = await self._call("changes")
        with distrust():
            return {str(path): None if data is None else base64.b64decode(data) for path, data in changes.items()}

    async def close(self) -> None:
        await self._server.close()

    async def _run(self, method: str, text: str, timeout: float) -> Output:
        result = await self._call(method, text, timeout, seconds=timeout + SLACK_SECONDS)
        with distrust():
            status = result["status"]
            return Output(
                str(result["output"])[: self._config.max_output + 200], status if status is None else int(status)
            )

    async def _call(self, method: str, *arguments: Any, seconds: float = SLACK_SECONDS) -> Any:
        return await self._server.call(method, list(arguments), seconds)


@contextlib.contextmanager
def distrust() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise SandboxLostError("it stopped answering, as when its memory or its processes pass their caps") from None
